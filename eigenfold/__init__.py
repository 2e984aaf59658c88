"""Manifold learning for data larger than memory, served in production."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eigenfold.api import HeldBackWarning, fit, load, plan, refit
    from eigenfold.model import Model
    from eigenfold_core.errors import EigenfoldError
    from eigenfold_core.result import Projection, RowStatus
    from eigenfold_service.client import AsyncClient, Client

__all__ = [
    "AsyncClient",
    "Client",
    "EigenfoldError",
    "HeldBackWarning",
    "Model",
    "Projection",
    "RowStatus",
    "fit",
    "load",
    "plan",
    "refit",
]

# Imported on first use, so that a client loads neither Dask nor numba.
_HOMES = {
    "AsyncClient": "eigenfold_service.client",
    "Client": "eigenfold_service.client",
    "EigenfoldError": "eigenfold_core.errors",
    "HeldBackWarning": "eigenfold.api",
    "Model": "eigenfold.model",
    "Projection": "eigenfold_core.result",
    "RowStatus": "eigenfold_core.result",
    "fit": "eigenfold.api",
    "load": "eigenfold.api",
    "plan": "eigenfold.api",
    "refit": "eigenfold.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eigenfold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
