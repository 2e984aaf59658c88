"""Methods. Each is a module that checks the input's shape, states its needs, and runs the stages it uses."""

from typing import Protocol

from eigenfold_core.settings import EUCLIDEAN_METRICS, ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.methods import isomap, locally_linear, pca, pictures, scaling, spectral
from eigenfold_workers.methods.base import Fitted, Job, Needs


class Method(Protocol):
    """`n_features` is the width of the prepared rows."""

    def needs(self, n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
        """Raises InputError if the method cannot fit an input of this shape."""

    def landmarks(self, n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int | None:
        """How many rows the projector will keep. Raises ResourceError if they cannot be held."""

    def fit(self, job: Job) -> Fitted: ...


_METHODS: dict[str, Method] = {
    "diffusion": spectral,
    "laplacian": spectral,
    "isomap": isomap,
    "lle": locally_linear,
    "ltsa": locally_linear,
    "pca": pca,
    "mds": scaling,
    "kernel-pca": scaling,
    "tsne": pictures,
    "umap": pictures,
}


def method_for(settings: ModelSettings) -> Method:
    is_linear = settings.method == "mds" and settings.metric in EUCLIDEAN_METRICS  # that is PCA, exactly
    return pca if is_linear else _METHODS[settings.method]
