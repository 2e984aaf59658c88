"""The one projection that Python, the command line and the server all call."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.features import Arrangement, names_in
from eigenfold_core.kernels.rows import align
from eigenfold_core.local import barycentric_weights, batches, weighted_sums
from eigenfold_core.preparation import Preparation
from eigenfold_core.result import Matrix, Projection, as_rows, check_width, joined
from eigenfold_core.settings import Metric

RecordType = TypeVar("RecordType")
Placed = tuple[list[float], float, int, int | None]  # coordinates, novelty, status and any cluster
_STEP_VALUES = 1 << 22  # input values handled at once, which bounds the temporaries
_STEP_ROWS = 1 << 16
_INVERSE_NEIGHBORS = 10


class Projector(ABC, Generic[RecordType]):
    """prepare -> raw coordinates -> affine map. It is immutable, so threads may share it.

    Its arrays are the preparation's, `rotation` (raw x components) and `offset`, and its kind's own.
    With clusters it also has `discriminants`, whose last row is a constant term.
    """

    def __init__(
        self, record: RecordType, arrays: Mapping[str, np.ndarray], metric: Metric, version: str = ""
    ) -> None:
        self.record, self.arrays, self.version = record, arrays, version
        self.prepare = Preparation.stored(arrays, metric)
        self.n_features, self.n_components = self.prepare.n_features, len(arrays["offset"])
        self.feature_names = names_in(arrays)
        self.coverage = 1.0  # the share of the fit's features that queries have
        self._width = self.n_features  # of queries
        self._arrangement: Arrangement | None = None
        self._retiming: np.ndarray | None = None
        self._made_once: dict[str, Any] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def asked(self, names: Sequence[str] | None = None, t: float | None = None) -> Self:
        """This projector for columns of the given names, and for another diffusion time."""
        is_renamed = bool(names and self.feature_names and list(names) != self.feature_names)
        if not is_renamed and t is None:
            return self
        changed = copy.copy(self)
        if is_renamed and names and self.feature_names:
            found = Arrangement.between(names, self.feature_names, self.arrays["typical"])
            changed._arrangement, changed._width, changed.coverage = found, found.width, found.coverage
        if t is not None:
            changed._retiming = self._factors_to_time(t)
        return changed

    def check_width(self, width: int) -> None:
        check_width(width, self._width)

    def project(self, points: Any) -> Projection:
        """Coordinates for a matrix of rows or one point. A row's answer does not depend on the others."""
        rows = as_rows(points)
        count, width = rows.shape
        self.check_width(width)
        if count <= 1:
            return self._project(rows)
        step = min(max(1, _STEP_VALUES // width), _STEP_ROWS)
        return joined([self._project(rows[start : start + step]) for start in range(0, count, step)])

    def project_point(self, point: np.ndarray) -> Placed:
        """What `project` gives for one point, as Python's own values."""
        found = self.project(point)
        cluster = None if found.clusters is None else found.clusters.item()
        return found.coordinates.tolist()[0], found.novelty.item(), found.status.item(), cluster

    def jacobian(self, points: Any) -> np.ndarray:
        """(rows, n_components, features): how each coordinate changes with each of the fit's features."""
        rows = as_rows(points)
        self.check_width(rows.shape[1])
        result = np.empty((rows.shape[0], self.n_components, self.n_features))
        for some in batches(rows.shape[0], 64 * len(self.prepare.shift)):
            arranged = self._arranged(rows[some])
            prepared, status = self.prepare(arranged)
            with np.errstate(invalid="ignore", divide="ignore"):
                gradients = self.arrays["rotation"].T @ self.gradients(prepared)
                result[some] = self.prepare.pull_back(arranged, gradients)
            result[some][status != 0] = np.nan
        return result

    def reconstruct(self, coordinates: Any) -> np.ndarray:
        """Rows that would be given these coordinates, in float64."""
        wanted = as_rows(coordinates).astype(np.float64)
        if wanted.shape[1] != self.n_components:
            raise InputError(f"coordinates have {wanted.shape[1]} columns; pass {self.n_components}")
        if not np.abs(wanted).max(initial=0) < 1e38:
            raise InputError("coordinates hold NaN or an infinity; pass finite numbers")
        return self.prepare.restore(self._invert(wanted))

    def warm(self) -> None:
        """Load the compiled code that float32 queries need, so that the first one is quick."""
        self.project(np.ones((2, self.n_features), np.float32))
        self.project_point(np.ones(self.n_features, np.float32))

    @abstractmethod
    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Raw coordinates (float64) and novelty (float32) of prepared rows."""

    def gradients(self, prepared: np.ndarray) -> np.ndarray:
        """(rows, raw, width): the derivatives of `extend`."""
        raise InputError(
            "this model has no jacobian; fit with method diffusion, laplacian, pca or kernel-pca"
        )

    def landmark_coordinates(self) -> np.ndarray:
        """The raw coordinates of arrays["rows"]."""
        return self.arrays["values"]

    def _factors_to_time(self, t: float) -> np.ndarray:
        raise InputError("only a diffusion map has a diffusion time; leave t out")

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        return self._made_once[name] if name in self._made_once else self._made_once.setdefault(name, make())

    def _invert(self, coordinates: np.ndarray) -> np.ndarray:
        """An affine fit to the landmarks that are nearest in the embedding."""
        from scipy.spatial import KDTree

        self.prepare.restore(np.empty((0, self.prepare.width)))  # it refuses metrics that have no way back
        rotation, offset = self.arrays["rotation"], self.arrays["offset"]
        tree = self._once("tree", lambda: KDTree(self.landmark_coordinates() @ rotation + offset))
        k = min(max(_INVERSE_NEIGHBORS, 2 * self.n_components + 2), tree.n)
        near = tree.query(coordinates, k)[1].reshape(-1, k)
        return weighted_sums(barycentric_weights(coordinates, tree.data, near), self.arrays["rows"], near)

    def _arranged(self, rows: Matrix) -> Matrix:
        return self._arrangement(rows) if self._arrangement else rows

    def _project(self, rows: Matrix) -> Projection:
        prepared, status = self.prepare(self._arranged(rows))
        raw, novelty = self.extend(prepared)
        clusters = None
        if (discriminants := self.arrays.get("discriminants")) is not None:
            clusters = np.where(status, -1, clusters_of(raw, discriminants)).astype(np.int32)
        raw = np.ascontiguousarray(raw if self._retiming is None else raw * self._retiming, np.float64)
        coordinates = np.empty((len(raw), self.n_components), np.float32)
        if align(raw, self.arrays["rotation"], self.arrays["offset"], status, coordinates):
            novelty[status != 0] = np.nan
        return Projection(coordinates, novelty, status, self.version, clusters, self.coverage)


def clusters_of(raw: np.ndarray, discriminants: np.ndarray) -> np.ndarray:
    return (raw @ discriminants[:-1] + discriminants[-1]).argmax(axis=1)
