"""The frozen map from users' rows to the float32 rows that every later stage sees."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.kernels import rows as kernels
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.metrics import ENCODED, UNIT_LENGTH, encode
from eigenfold_core.result import Matrix, RowStatus, dense, is_sparse
from eigenfold_core.settings import Metric

ARRAYS = ("shift", "scale", "standard", "front")  # as stored
_FLOAT32 = np.dtype(np.float32)
_CHOSEN_FROM = 1 << 19  # values
_STRIP = 1 << 16  # values turned into float64 at once, which stay in the cache


def as_floats(rows: Matrix) -> Matrix:
    """Contiguous float32, or float64 for types whose digits float32 could lose."""
    dtype = np.float32 if rows.dtype is _FLOAT32 or np.can_cast(rows.dtype, np.float32) else np.float64
    return rows.astype(dtype, copy=False) if is_sparse(rows) else read_only(np.ascontiguousarray(rows, dtype))


@dataclass(frozen=True)
class Preparation:
    """standardise -> encode for the metric -> (row - shift) * scale -> principal axes.

    Shift and scale exist only to keep digits. The scale is a power of two, and a feature is shifted
    only where it lies far from zero, by one of its own values. So ties between distances survive.
    In front of principal axes, the shift is the mean.
    """

    metric: Metric
    shift: np.ndarray  # (encoded features,) float64
    scale: float
    standard: np.ndarray | None = None  # (2, features): each one's mean, and 1 over its deviation
    front: np.ndarray | None = None  # (encoded features, axes)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shift", read_only(self.shift))

    @classmethod
    def unchanged(cls, n_features: int) -> "Preparation":
        return cls("euclidean", np.zeros(n_features), 1.0)

    @classmethod
    def choose(cls, sample: np.ndarray, metric: Metric, standard: np.ndarray | None = None) -> "Preparation":
        some = sample[: min(512, max(32, _CHOSEN_FROM // sample.shape[1]))]
        rows = cls(metric, np.empty(0), 1, standard)._encoded(some).astype(np.float64)
        if metric not in ("euclidean", "manhattan", "precomputed"):  # their encodings have a fixed size
            return cls(metric, np.zeros(rows.shape[1]), 1.0, standard)
        middle = np.partition(rows, len(rows) // 2, axis=0)[len(rows) // 2]
        deviations = np.abs(rows - middle)
        is_far = (np.abs(middle) > 16 * deviations.mean(axis=0)) & (metric != "precomputed")
        spreads = deviations.max(axis=1)
        spread = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        return cls(metric, np.where(is_far, middle, 0), math.ldexp(1, -math.frexp(spread)[1]), standard)

    @classmethod
    def stored(cls, arrays: Mapping[str, np.ndarray], metric: Metric) -> "Preparation":
        return cls(metric, arrays["shift"], float(arrays["scale"][0]), *map(arrays.get, ARRAYS[2:]))

    def arrays(self) -> dict[str, np.ndarray]:
        parts = self.shift, np.array([self.scale]), self.standard, self.front
        return {name: part for name, part in zip(ARRAYS, parts, strict=True) if part is not None}

    @property
    def n_features(self) -> int:
        """Of users' rows."""
        return len(self.shift) // (2 if self.metric == "periodic" else 1)

    @property
    def width(self) -> int:
        """Of prepared rows."""
        return len(self.shift) if self.front is None else self.front.shape[1]

    @property
    def is_one_step(self) -> bool:
        """Whether `bound` is all of it."""
        return self.standard is None and self.front is None and self.metric not in ENCODED

    @property
    def reduces_sparse_rows(self) -> bool:
        """Whether they are never dense at their full width."""
        return self.front is not None and self._is_linear

    @property
    def _is_linear(self) -> bool:
        return self.metric == "euclidean" or (self.metric == "cosine" and self.standard is None)

    def bound(self, encoded: np.ndarray, out: np.ndarray, status: np.ndarray) -> Callable[[], None]:
        """The step that shifts and scales, on these arrays."""
        is_direction = self.metric in UNIT_LENGTH
        return partial(kernels.prepare, encoded, is_direction, self.shift, self.scale, out, status)

    def __call__(self, rows: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The prepared rows, and a RowStatus for each."""
        if self.front is None:
            return self._dense(rows)
        matrix, offset, status = self.before_front(rows)
        reduced, less = np.empty((len(status), self.width), np.float32), offset @ self.front
        step = max(len(status) if is_sparse(matrix) else _STRIP // len(offset), 128)
        for start in range(0, len(status), step):
            reduced[start : start + step] = matrix[start : start + step] @ self.front - less
        reduced[status != 0] = 0
        return reduced, status

    def before_front(self, rows: Matrix) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """A matrix, the row to take from each of its rows, and their status. It stays sparse if it can."""
        if not (is_sparse(rows) and self._is_linear):
            prepared, status = self._dense(rows)
            return prepared, np.zeros(len(self.shift)), status
        return self._sparse(rows)

    def restore(self, prepared: np.ndarray) -> np.ndarray:
        """Users' rows that would be prepared like these. Under cosine and correlation they have length 1."""
        self._check_continuous("reconstruct")
        rows = (prepared if self.front is None else prepared @ self.front.T) / self.scale + self.shift
        if self.metric == "periodic":
            rows = np.arctan2(*np.hsplit(rows, 2)[::-1])
        return rows if self.standard is None else rows / self.standard[1] + self.standard[0]

    def pull_back(self, rows: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Gradients (rows, outputs, width) by prepared features, as gradients by the users' features."""
        self._check_continuous("jacobian")
        gradients = (gradients if self.front is None else gradients @ self.front.T) * self.scale
        encoded = self._encoded(rows).astype(np.float64)[:, None]
        if self.metric in UNIT_LENGTH:
            length = np.linalg.norm(encoded, axis=2, keepdims=True)
            along = np.sum(gradients * encoded, axis=2, keepdims=True) / length**2
            gradients = (gradients - along * encoded) / length
        if self.metric == "correlation":
            gradients = gradients - gradients.mean(axis=2, keepdims=True)
        if self.metric == "periodic":
            (by_cosine, by_sine), (cosine, sine) = np.dsplit(gradients, 2), np.dsplit(encoded, 2)
            gradients = by_sine * cosine - by_cosine * sine
        return gradients if self.standard is None else gradients * self.standard[1]

    def _encoded(self, rows: Any) -> np.ndarray:
        rows = dense(rows)
        if self.standard is not None:
            rows = (rows - self.standard[0]) * self.standard[1]
        return encode(rows, self.metric)

    def _dense(self, rows: Matrix) -> tuple[np.ndarray, np.ndarray]:
        encoded = as_floats(self._encoded(rows))
        prepared, status = np.empty(encoded.shape, np.float32), np.empty(len(encoded), np.uint8)
        self.bound(encoded, prepared, status)()
        return prepared, status

    def _sparse(self, rows: Any) -> tuple[Matrix, np.ndarray, np.ndarray]:
        matrix, counts = rows.astype(np.float64), np.diff(rows.indptr)
        row_of_value, status = np.repeat(np.arange(len(counts)), counts), np.zeros(len(counts), np.uint8)
        if self.metric == "cosine":
            lengths = np.sqrt(np.bincount(row_of_value, matrix.data**2, len(counts)))
            status[lengths == 0] = RowStatus.ZERO_VECTOR
            matrix.data /= np.where((lengths > 0) & (lengths < np.inf), lengths, 1)[row_of_value]
        is_bad = ~np.isfinite(matrix.data)
        status[row_of_value[is_bad]], matrix.data[is_bad] = RowStatus.NOT_FINITE, 0
        offset = self.shift
        if self.standard is not None:
            matrix.data *= self.standard[1][matrix.indices]
            offset = offset + self.standard[0] * self.standard[1]
        np.clip(matrix.data * self.scale, -kernels.FARTHEST, kernels.FARTHEST, out=matrix.data)
        return matrix, offset * self.scale, status

    def _check_continuous(self, what: str) -> None:
        if self.metric in ("jaccard", "hamming", "precomputed"):
            raise InputError(f"{what} needs continuous features, which the {self.metric} metric lacks")
