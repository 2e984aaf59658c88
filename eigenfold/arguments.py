"""From a caller's keywords to checked settings. It imports little, so a mistake is reported at once."""

from typing import TYPE_CHECKING, Any

from eigenfold_core.errors import InputError
from eigenfold_core.settings import SPECTRAL, DiagnoseSettings, Settings

if TYPE_CHECKING:
    from eigenfold_core.store import Store

IN_MEMORY = "(in memory)"  # what a version's settings say of weights that have no name


def plan_settings(given: dict[str, Any]) -> Settings:
    """A plan reads no rows, so n_neighbors = "auto" counts as the default."""
    is_auto = _has_auto_neighbors(given)
    return Settings.parse({name: given[name] for name in given if not (is_auto and name == "n_neighbors")})


def fit_settings(data: Any, given: dict[str, Any]) -> Settings:
    """n_neighbors = "auto" becomes what `diagnose` suggests for the graph."""
    checked = plan_settings(given)
    if not _has_auto_neighbors(given):
        return checked
    from eigenfold_workers.diagnosis import examine

    asked = DiagnoseSettings.parse(checked.model_dump(include=set(DiagnoseSettings.model_fields)))
    suggested = examine.diagnose(data, asked, checked.weights).suggested
    edges = suggested.get("edges", "union") if checked.method in (*SPECTRAL, "isomap") else "union"
    return Settings.parse({"edges": edges} | given | {"n_neighbors": suggested["n_neighbors"]})


def refit_arguments(store: "Store", data: Any, given: dict[str, Any]) -> tuple[Any, "Store", Settings]:
    """The fit that a re-fit is."""
    manifest = store.open().manifest
    stored = manifest.settings.model_dump()
    checked = Settings.parse(stored | given)
    if changed := [name for name, value in stored.items() if getattr(checked, name) != value]:
        raise InputError(f"a re-fit keeps the model's settings; use fit to change {', '.join(changed)}")
    if checked.weights == IN_MEMORY and "weights" not in given:
        raise InputError("the current version was fitted with weights in memory; pass today's weights")
    if data is None and manifest.input.source is None:
        raise InputError("the current version was fitted on an array in memory; pass the data")
    return manifest.input.source if data is None else data, store, checked


def _has_auto_neighbors(given: dict[str, Any]) -> bool:
    return isinstance(k := given.get("n_neighbors"), str) and k == "auto"
