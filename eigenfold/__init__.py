"""Manifold learning for data larger than memory, served in production."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eigenfold.api import HeldBackWarning, diagnose, fit, load, plan, refit
    from eigenfold.estimators import (
        PCA,
        TSNE,
        UMAP,
        ClassicalMDS,
        DiffusionMap,
        Isomap,
        KernelPCA,
        LaplacianEigenmap,
        LocallyLinearEmbedding,
        SpectralClustering,
    )
    from eigenfold.model import Model
    from eigenfold_core.errors import EigenfoldError
    from eigenfold_core.result import Projection, RowStatus
    from eigenfold_service.client import AsyncClient, Client

# Imported on first use, so that a client loads neither Dask nor numba.
_NAMES = {
    "eigenfold.api": "HeldBackWarning diagnose fit load plan refit",
    "eigenfold.estimators": "ClassicalMDS DiffusionMap Isomap KernelPCA LaplacianEigenmap "
    "LocallyLinearEmbedding PCA SpectralClustering TSNE UMAP",
    "eigenfold.model": "Model",
    "eigenfold_core.errors": "EigenfoldError",
    "eigenfold_core.result": "Projection RowStatus",
    "eigenfold_service.client": "AsyncClient Client",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eigenfold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
