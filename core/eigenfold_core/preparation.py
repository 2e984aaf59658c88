"""The frozen map from users' rows to the float32 rows that every later stage sees."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from eigenfold_core.kernels import rows as kernels
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.settings import Metric


def as_floats(rows: np.ndarray) -> np.ndarray:
    """Contiguous float32, or float64 for types whose digits float32 could lose."""
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    return read_only(np.ascontiguousarray(rows, dtype))


@dataclass(frozen=True)
class Preparation:
    """prepared = (row - shift) * scale, after scaling the row to unit length under cosine.

    Shift and scale exist only to keep digits. The scale is a power of two, and a feature is shifted
    only where it lies far from zero, by one of its own values. So ties between distances survive.
    """

    metric: Metric
    shift: np.ndarray  # (features,) float64
    scale: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "shift", read_only(self.shift))

    @classmethod
    def choose(cls, sample: np.ndarray, metric: Metric) -> "Preparation":
        rows = sample.astype(np.float64)
        if metric == "cosine":
            return cls(metric, np.zeros(rows.shape[1]), 1.0)
        middle = np.partition(rows, len(rows) // 2, axis=0)[len(rows) // 2]
        deviations = np.abs(rows - middle)
        shift = np.where(np.abs(middle) > 16 * deviations.mean(axis=0), middle, 0)
        spreads = deviations.max(axis=1)
        spread = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        return cls(metric, shift, math.ldexp(1, -math.frexp(spread)[1]))

    @classmethod
    def stored(cls, arrays: Mapping[str, np.ndarray], metric: Metric) -> "Preparation":
        return cls(metric, arrays["shift"], float(arrays["scale"][0]))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"shift": self.shift, "scale": np.array([self.scale])}

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prepared rows, and a RowStatus for each."""
        prepared, status = np.empty(rows.shape, np.float32), np.empty(len(rows), np.uint8)
        kernels.prepare(as_floats(rows), self.metric == "cosine", self.shift, self.scale, prepared, status)
        return prepared, status
