"""Nyström projection: ψ(x) = (1/λ) Σ_j p(x, z_j) ψ(z_j) over the landmarks z_j."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.extend import Landmarks, extend
from eigenfold_core.manifest import NystromRecord
from eigenfold_core.projectors.base import Projector
from eigenfold_core.settings import Metric

_SMALLEST_DIVISOR = 1e-2
_NONE_LEFT_OUT = np.empty(0, np.int64)
_NO_NODES, _NO_SHARES = np.empty((0, 0), np.int64), np.empty((0, 0), np.float64)


def diffusion_factors(eigenvalues: np.ndarray, t: float) -> np.ndarray:
    """λ^t. A negative λ has no fractional power; its size gives the same diffusion distance."""
    return (eigenvalues if float(t).is_integer() else np.abs(eigenvalues)) ** t


def extension_factors(eigenvalues: np.ndarray, t: float) -> np.ndarray:
    """λ^(t-1), which turns an average of ψ into a coordinate. It never divides by a λ near zero."""
    if t >= 1:
        return diffusion_factors(eigenvalues, t - 1) * (1 if float(t).is_integer() else np.sign(eigenvalues))
    divisors = np.copysign(np.maximum(np.abs(eigenvalues), _SMALLEST_DIVISOR), eigenvalues)
    return diffusion_factors(eigenvalues, t) / divisors


class Averages(NamedTuple):
    values: np.ndarray  # (rows, columns) float64
    remoteness: np.ndarray  # (rows,) float32: novelty before calibration
    chosen: np.ndarray  # (rows, recorded) landmarks, if asked for
    shares: np.ndarray  # their weights, not normalised; 0 where there is none


class LandmarkIndex:
    """Finds and weighs the landmarks around a row, by the same edge rule as the fit."""

    def __init__(self, record: NystromRecord, arrays: Mapping[str, np.ndarray], metric: Metric) -> None:
        self.landmarks = Landmarks(*(read_only(arrays[name]) for name in Landmarks._fields))
        self._rule = record.n_neighbors, record.bandwidth, record.beam, record.doubtful, metric == "manhattan"

    def average(
        self,
        prepared: np.ndarray,
        values: np.ndarray,
        left_out: np.ndarray = _NONE_LEFT_OUT,
        recorded: int = 0,
    ) -> Averages:
        """Average `values`, one row per landmark, around each prepared row."""
        count = len(prepared)
        found = Averages(
            np.zeros((count, values.shape[1])),
            np.empty(count, np.float32),
            np.zeros((count, recorded), np.int64) if recorded else _NO_NODES,
            np.zeros((count, recorded)) if recorded else _NO_SHARES,
        )
        extend(read_only(prepared), left_out, self.landmarks, read_only(values), *self._rule, *found)
        return found


class NystromProjector(Projector):
    def __init__(
        self, record: NystromRecord, arrays: Mapping[str, np.ndarray], metric: Metric, version: str = ""
    ) -> None:
        super().__init__(arrays, metric, version)
        self.record = record
        self.index = LandmarkIndex(record, arrays, metric)

    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self.index.average(prepared, self.arrays["values"])
        return found.values * self.arrays["factors"], found.remoteness / self.record.novelty_threshold
