"""fit, refit, diagnose, plan and load."""

import os
import warnings
from typing import TYPE_CHECKING, Any

from eigenfold.arguments import IN_MEMORY, fit_settings, plan_settings, refit_arguments
from eigenfold.model import Model
from eigenfold_core.location import Folder, PathLike
from eigenfold_core.settings import DiagnoseSettings
from eigenfold_core.store import Store

if TYPE_CHECKING:
    from eigenfold_workers.diagnosis.findings import Diagnosis
    from eigenfold_workers.gate import Outcome
    from eigenfold_workers.planning import Plan


class HeldBackWarning(UserWarning):
    """A version was stored, but the store still serves the one before."""


def fit(data: Any, store: PathLike | None = None, **settings: Any) -> Model:
    """Embed the rows of an array, a table or AnnData, in memory or at a path or URL.

    The model becomes a version of `store`; without one it lives in a temporary folder. Where the
    store already serves a version, the new one is aligned to it, or else held back with a warning.
    The keywords are the fields of `eigenfold_core.settings.Settings`, such as `method`,
    `n_components`, `n_neighbors` and `memory`. `weights` may also be an array.
    """
    weights = _take_weights(settings)
    checked = fit_settings(data, settings)
    from eigenfold_workers.fitting import run_fit

    return _model_of(run_fit(data, Store(Folder.temporary() if store is None else store), checked, weights))


def diagnose(data: Any, **settings: Any) -> "Diagnosis":
    """The dimension of the rows, the faults of their graph, and suggested keywords for `fit`."""
    checked = DiagnoseSettings.parse(settings)
    from eigenfold_workers.diagnosis import examine

    return examine.diagnose(data, checked)


def refit(store: PathLike, data: Any = None, **settings: Any) -> Model:
    """Fit today's rows with the current version's settings, keeping the coordinates where they are.

    `data` defaults to the current version's input. The keywords are those of `fit` that do not
    change the model, such as `memory` and `max_drift`.
    """
    from eigenfold_workers.fitting import run_fit

    weights = _take_weights(settings)
    return _model_of(run_fit(*refit_arguments(Store(store), data, settings), weights))


def plan(data: Any, store: PathLike | None = None, **settings: Any) -> "Plan":
    """The memory, disk and rough time that `fit` would need. It raises where `fit` would refuse."""
    _take_weights(settings)
    checked = plan_settings(settings)
    from eigenfold_workers.fitting import plan_fit

    return plan_fit(data, Store(Folder.temporary() if store is None else store), checked)


def load(store: PathLike, version: str | None = None, verify: bool = True) -> Model:
    """Open the named version of a store, by default the current one.

    All of it is checked against its checksums now or, with `verify=False`, each part when it is read.
    """
    opened = Store(store).open(version)
    if verify:
        opened.verify()
    return Model(opened)


def _take_weights(settings: dict[str, Any]) -> Any:
    """Weights that are values, and not a name. The settings then only say that there are some."""
    weights = settings.get("weights")
    if isinstance(weights, os.PathLike):
        settings["weights"] = os.fspath(weights)
    elif weights is not None and not isinstance(weights, str):
        settings["weights"] = IN_MEMORY
        return weights
    return None


def _model_of(outcome: "Outcome") -> Model:
    if outcome.held_back:
        warnings.warn(outcome.why_held_back, HeldBackWarning, stacklevel=3)
    return Model(outcome.version)
