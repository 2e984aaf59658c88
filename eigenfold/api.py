"""fit, refit, diagnose, plan and load."""

import os
import warnings
from typing import TYPE_CHECKING, Any

from eigenfold.model import Model
from eigenfold_core.errors import InputError
from eigenfold_core.location import Folder, PathLike
from eigenfold_core.settings import LOCALLY_LINEAR, PICTURES, DiagnoseSettings, Settings
from eigenfold_core.store import Store

if TYPE_CHECKING:
    from eigenfold_workers.diagnosis.findings import Diagnosis
    from eigenfold_workers.gate import Outcome
    from eigenfold_workers.planning import Plan

_IN_MEMORY = "(in memory)"  # what a version's settings say of weights that have no name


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
    checked = settled(data, settings)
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
    checked = settled(data, settings)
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


def refit_arguments(store: Store, data: Any, settings: dict[str, Any]) -> tuple[Any, Store, Settings]:
    """The fit that a re-fit is."""
    manifest = store.open().manifest
    stored = manifest.settings.model_dump()
    checked = Settings.parse(stored | settings)
    if changed := [name for name, value in stored.items() if getattr(checked, name) != value]:
        raise InputError(f"a re-fit keeps the model's settings; use fit to change {', '.join(changed)}")
    if checked.weights == _IN_MEMORY and "weights" not in settings:
        raise InputError("the current version was fitted with weights in memory; pass today's weights")
    if data is None and manifest.input.source is None:
        raise InputError("the current version was fitted on an array in memory; pass the data")
    return manifest.input.source if data is None else data, store, checked


def settled(data: Any, settings: dict[str, Any]) -> Settings:
    """The checked settings. n_neighbors = "auto" becomes what `diagnose` suggests for the graph."""
    if not (isinstance(k := settings.get("n_neighbors"), str) and k == "auto"):
        return Settings.parse(settings)
    checked = Settings.parse(settings | {"n_neighbors": 15})
    asked = checked.model_dump(include=set(DiagnoseSettings.model_fields))
    suggested = diagnose(data, **asked).suggested
    edges = "union" if checked.method in (*LOCALLY_LINEAR, *PICTURES) else suggested.get("edges", "union")
    return Settings.parse({"edges": edges} | settings | {"n_neighbors": suggested["n_neighbors"]})


def _take_weights(settings: dict[str, Any]) -> Any:
    """Weights that are values, and not a name. The settings then only say that there are some."""
    weights = settings.get("weights")
    if isinstance(weights, os.PathLike):
        settings["weights"] = os.fspath(weights)
    elif weights is not None and not isinstance(weights, str):
        settings["weights"] = _IN_MEMORY
        return weights
    return None


def _model_of(outcome: "Outcome") -> Model:
    if outcome.held_back:
        warnings.warn(outcome.why_held_back, HeldBackWarning, stacklevel=3)
    return Model(outcome.version)
