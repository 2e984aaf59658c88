"""A fitted model: one version of a store."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from eigenfold_core.errors import InputError
from eigenfold_core.manifest import Manifest, Report
from eigenfold_core.projectors import PROJECTOR, Projector, load_projector
from eigenfold_core.result import Projection
from eigenfold_core.settings import ModelSettings
from eigenfold_core.store import Version

if TYPE_CHECKING:
    import dask.array


class Model:
    """Made by `fit`, `refit` and `load`. Arrays with a row per input row are lazy, and in input order."""

    def __init__(self, version: Version) -> None:
        self._version = version

    def __repr__(self) -> str:
        shape = f"{self.report.rows:,} rows, {self.settings.n_components} components"
        return f"<eigenfold.Model {self.version}: {self.settings.method}, {shape}>"

    @property
    def version(self) -> str:
        return self._version.name

    @property
    def manifest(self) -> Manifest:
        return self._version.manifest

    @property
    def settings(self) -> ModelSettings:
        return self.manifest.settings

    @property
    def report(self) -> Report:
        return self.manifest.report

    @property
    def eigenvalues(self) -> np.ndarray:
        """Largest first, the trivial one left out. For PCA, the variances."""
        return np.array(self.manifest.eigenvalues[: self.settings.n_components])

    @property
    def embedding(self) -> "dask.array.Array":
        """(rows, n_components): the coordinates as they are served."""
        return self._lazy("embedding")

    @property
    def eigenvectors(self) -> "dask.array.Array":
        """(rows, n_components): not scaled by the eigenvalues, and not aligned."""
        return self._lazy("eigenvectors")[:, : self.settings.n_components]

    @property
    def raw_embedding(self) -> "dask.array.Array":
        """(rows, a few more than n_components): the coordinates before alignment."""
        return self._lazy("eigenvectors") * self._version.array("factors").read()

    @property
    def transform(self) -> tuple[np.ndarray, np.ndarray]:
        """R and b, with embedding = raw_embedding @ R + b."""
        return self._version.array(PROJECTOR + "rotation").read(), self._version.array(
            PROJECTOR + "offset"
        ).read()

    def neighbors(self) -> tuple["dask.array.Array", "dask.array.Array"]:
        """Each row's neighbours as input row numbers, nearest first, and their distances.

        The row itself and its copies are left out, and a neighbour with copies is named by the first.
        Under cosine, a distance is that between unit vectors.
        """
        from eigenfold_workers.views import lazy_neighbors

        if self.report.n_neighbors is None:
            raise InputError(
                f"a {self.settings.method} model has no neighbour graph; fit a diffusion map for one"
            )
        return lazy_neighbors(self._version)

    def project(self, points: ArrayLike) -> Projection:
        """Coordinates and novelty for one point or a matrix of rows."""
        return self._projector.project(points)

    @cached_property
    def _projector(self) -> Projector:
        return load_projector(self._version)

    def _lazy(self, name: str) -> "dask.array.Array":
        from eigenfold_workers.views import lazy_array

        return lazy_array(self._version.array(name))
