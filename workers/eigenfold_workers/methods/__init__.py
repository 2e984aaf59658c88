"""Methods. Each is a module that checks the input's shape, states its needs, and runs the stages it uses."""

from typing import Protocol

from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.methods import pca, spectral
from eigenfold_workers.methods.base import Fitted, Job, Needs


class Method(Protocol):
    def needs(self, n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
        """Raises InputError if the method cannot fit an input of this shape."""

    def landmarks(self, n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int | None:
        """How many rows the projector will keep. Raises ResourceError if they cannot be held."""

    def fit(self, job: Job) -> Fitted: ...


METHODS: dict[str, Method] = {"diffusion": spectral, "laplacian": spectral, "pca": pca}
