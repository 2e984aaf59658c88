"""A fitted model: one version of a store."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from eigenfold_core.errors import InputError
from eigenfold_core.extras import optional
from eigenfold_core.location import Folder, PathLike, locate
from eigenfold_core.manifest import Manifest, Report
from eigenfold_core.native import blas
from eigenfold_core.projectors import PROJECTOR, Projector, load_projector
from eigenfold_core.result import Matrix, Projection, joined, named_rows
from eigenfold_core.settings import SPECTRAL, ModelSettings
from eigenfold_core.store import Version

if TYPE_CHECKING:
    import dask.array

_THREADED_FROM = 8192  # rows
_LEAST_ROWS, _MOST_PARTS = 4096, 32  # not by the number of threads, on which the rounding would then depend
_all_cores = threading.Lock()  # BLAS's limit is the whole process's, so large batches take turns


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
        """Largest first, the trivial one left out. For methods that keep distances, the variances."""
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
        rotation, offset = (self._version.array(PROJECTOR + name).read() for name in ("rotation", "offset"))
        return rotation, offset

    @property
    def clusters(self) -> "dask.array.Array":
        """(rows,): each row's spectral cluster."""
        if not self.settings.clusters:
            raise InputError("this model has no clusters; fit it with clusters = N")
        return self._lazy("clusters")

    @property
    def row_ids(self) -> "dask.array.Array | None":
        """(rows,) strings, if the input named its rows."""
        from eigenfold_workers.views import lazy_ids

        return lazy_ids(self._version) if "ids" in self.manifest.arrays else None

    @property
    def feature_names(self) -> list[str] | None:
        return self._projector.feature_names

    def neighbors(self) -> tuple["dask.array.Array", "dask.array.Array"]:
        """Each row's neighbours as input row numbers, nearest first, and their distances.

        The row itself and its copies are left out, and a neighbour with copies is named by the first.
        Under cosine, a distance is that between unit vectors.
        """
        from eigenfold_workers.views import GRAPH, lazy_neighbors

        if GRAPH + "lists" not in self.manifest.arrays:
            raise InputError(
                f"this {self.settings.method} model has no neighbour graph; fit a diffusion map for one"
            )
        return lazy_neighbors(self._version)

    def project(self, points: Any, t: float | None = None) -> Projection:
        """Coordinates and novelty for one point or many, at the fit's diffusion time or at `t`.

        The columns of a DataFrame or of AnnData are matched by name. A large batch takes as many threads
        as BLAS may use, so OMP_NUM_THREADS and threadpoolctl limit it.
        """
        rows, names = named_rows(points)
        projector = self._projector.asked(names, t)
        return projector.project(rows) if rows.shape[0] < _THREADED_FROM else _in_threads(projector, rows)

    def reconstruct(self, coordinates: ArrayLike) -> np.ndarray:
        """(rows, features): the way back, by an affine fit to the landmarks nearest in the embedding."""
        return self._projector.reconstruct(coordinates)

    def jacobian(self, points: Any) -> np.ndarray:
        """(rows, n_components, features): the derivatives of `project`, as collective variables need."""
        rows, names = named_rows(points)
        return self._projector.asked(names).jacobian(rows)

    def pseudotime(self, root: int | str | Sequence[int]) -> "dask.array.Array":
        """(rows,), 0 to 1: the diffusion distance over all times from a row, an id or some rows' mean."""
        if self.settings.method not in SPECTRAL:
            raise InputError(f"a {self.settings.method} model has no pseudotime; fit a diffusion map for one")
        multiscale = self.eigenvectors * over_all_times(self.eigenvalues)
        origin = multiscale[self._rows_named(root)].mean(axis=0).compute()
        distances = ((multiscale - origin) ** 2).sum(axis=1) ** 0.5
        return distances / distances.max().compute()

    def export(self, output: PathLike) -> None:
        """Write the embedding, with ids and clusters, to a new .zarr, .npy, .parquet or .csv."""
        from eigenfold_workers.views import export

        export(self._version, locate(output))

    def write_back(self, anndata: Any, overwrite: bool = False) -> list[str]:
        """Add the results to the fitted AnnData, in memory or at a path, as scanpy expects them."""
        from eigenfold.single_cell import annotate

        return annotate(self, anndata, overwrite)

    def plot(self, color: Any = None, components: Sequence[int] | None = None, ax: Any = None) -> Any:
        """Draw two components, counted from 1, and return the matplotlib axes.

        `color` is a value for each row, or names a column of the input or an array on disk.
        """
        from eigenfold import plots
        from eigenfold_workers.views import column_of

        ax = ax or optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        color = "cluster" if color is None and self.settings.clusters else color
        colors = None if color is None else column_of(self._version, color)
        label = color if isinstance(color, str) else ""
        plots.draw_embedding(
            ax, self._version, components or plots.telling_components(self.manifest), colors, label
        )
        return ax

    def _repr_html_(self) -> str:
        from eigenfold.page import notebook_view

        return notebook_view(self.manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model in a temporary folder travels with its files, since scikit-learn pickles estimators."""
        location = self._version.location
        if not (isinstance(location, Folder) and location.owner):
            return Model, (self._version,)
        return _from_files, ({key: bytes(location.read(key)) for key in location.sizes()}, self.manifest)

    def _rows_named(self, root: int | str | Sequence[int]) -> np.ndarray:
        if isinstance(root, str):
            ids = self.row_ids
            rows = np.empty(0, int) if ids is None else np.flatnonzero(np.asarray(ids) == root)
        else:
            rows = np.atleast_1d(root)
            rows = np.flatnonzero(rows) if rows.dtype == bool and len(rows) == self.report.rows else rows
        if not (len(rows) and rows.dtype.kind in "iu" and 0 <= rows.min() <= rows.max() < self.report.rows):
            raise InputError(f"the root must be a row id, or row numbers from 0 to {self.report.rows - 1}")
        return rows

    @cached_property
    def _projector(self) -> Projector:
        return load_projector(self._version)

    def _lazy(self, name: str) -> "dask.array.Array":
        from eigenfold_workers.views import lazy_array

        return lazy_array(self._version.array(name))


def over_all_times(eigenvalues: np.ndarray) -> np.ndarray:
    """λ + λ² + ... = λ / (1 - λ): each eigenvector's weight in pseudotime."""
    return eigenvalues / np.maximum(1 - eigenvalues, 1e-15)


def _in_threads(projector: Projector, rows: Matrix) -> Projection:
    size = max(_LEAST_ROWS, -(-rows.shape[0] // _MOST_PARTS))  # a part's rows share what is in the cache

    def project_from(start: int) -> Projection:
        return projector.project(rows[start : start + size])

    with _all_cores:
        threads = min((library.num_threads for library in blas().lib_controllers), default=os.cpu_count())
        with blas().limit(limits=1), ThreadPoolExecutor(threads, "eigenfold") as pool:
            return joined(list(pool.map(project_from, range(0, rows.shape[0], size))))


def _from_files(files: dict[str, bytes], manifest: Manifest) -> Model:
    folder = Folder.temporary()
    for key, data in files.items():
        folder.write(key, data)
    return Model(Version(folder, manifest))
