"""Nyström projection: ψ(x) = (1/λ) Σ_j p(x, z_j) ψ(z_j) over the landmarks z_j."""

from functools import cached_property

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.kernels.beam import INNER, OUTER, SCALE
from eigenfold_core.kernels.lists import EMPTY, nodes_in
from eigenfold_core.projectors.base import Placed
from eigenfold_core.projectors.neighbors import NeighborProjector
from eigenfold_core.projectors.point import BoundPoint

_FLOAT32 = np.dtype(np.float32)
_SMALLEST_DIVISOR = 1e-2
_SMALLEST_FACTOR = 1e-200


def diffusion_factors(eigenvalues: np.ndarray, t: float) -> np.ndarray:
    """λ^t. A negative λ has no fractional power; its size gives the same diffusion distance."""
    return (eigenvalues if float(t).is_integer() else np.abs(eigenvalues)) ** t


def extension_factors(eigenvalues: np.ndarray, t: float) -> np.ndarray:
    """λ^(t-1), which turns an average of ψ into a coordinate. It never divides by a λ near zero."""
    if t >= 1:
        return diffusion_factors(eigenvalues, t - 1) * (1 if float(t).is_integer() else np.sign(eigenvalues))
    divisors = np.copysign(np.maximum(np.abs(eigenvalues), _SMALLEST_DIVISOR), eigenvalues)
    return diffusion_factors(eigenvalues, t) / divisors


class NystromProjector(NeighborProjector):
    @cached_property
    def factors(self) -> np.ndarray:
        """Never 0, so that another time can divide them out."""
        factors = extension_factors(self.arrays["eigenvalues"], self.record.t)
        return np.copysign(np.maximum(np.abs(factors), _SMALLEST_FACTOR), factors)

    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.index.average(prepared, self.arrays["values"], factors=self.factors)[:2]

    def project_point(self, point: np.ndarray) -> Placed:
        spare, is_as_fitted = self._spare_points, self._retiming is None and self._arrangement is None
        if spare is None or not is_as_fitted or point.shape != (self._width,) or point.dtype is not _FLOAT32:
            return super().project_point(point)
        try:
            bound = spare.pop()
        except IndexError:
            bound = BoundPoint(self.prepare, self.index, self.arrays, self.factors)
        placed = bound.project(point)
        spare.append(bound)
        return placed

    @cached_property
    def _spare_points(self) -> list[BoundPoint] | None:
        """None where a projection takes more than their steps."""
        return [] if self.prepare.is_one_step and "discriminants" not in self.arrays else None

    def landmark_coordinates(self) -> np.ndarray:
        return self.arrays["values"] * diffusion_factors(self.arrays["eigenvalues"], self.record.t)

    def gradients(self, prepared: np.ndarray) -> np.ndarray:
        """An average moves by Σ_j p_j (ψ_j - average) ∇ log w_j, where w is fade times kernel."""
        k, values = self.record.n_neighbors, self.arrays["values"]
        found = self.index.average(prepared, values, recorded=8 * k + 64, listed=k + 3)
        gradients = np.empty((len(prepared), values.shape[1], prepared.shape[1]))
        for i, row in enumerate(prepared.astype(np.float64)):
            is_used, nearest = found.shares[i] > 0, found.nearest[i]
            chosen, shares = found.chosen[i, is_used], found.shares[i, is_used]
            pulls = (values[chosen] - found.values[i]) * (shares / shares.sum())[:, None]
            gradients[i] = pulls.T @ self._log_weight_slopes(row, chosen, nodes_in(nearest[nearest != EMPTY]))
        return gradients * self.factors[:, None]

    def _log_weight_slopes(self, row: np.ndarray, chosen: np.ndarray, ranked: np.ndarray) -> np.ndarray:
        """Each quantity is a column of values, then its gradient, which follows the same arithmetic."""
        k, radii = self.record.n_neighbors, self.arrays["radii"][chosen].astype(np.float64)
        distances, by_rank = self._distances(row, chosen), self._distances(row, ranked)
        inner = by_rank[min(k, len(ranked) - 1)]
        outer = min(inner + by_rank[0], by_rank[-1], key=lambda quantity: quantity[0])
        constants = np.zeros((2, *distances.shape))
        constants[:, :, 0] = radii[:, [INNER, OUTER]].T
        ours, theirs = _fades(distances, inner, outer), _fades(distances, *constants)
        fades = np.where((ours[:, :1] >= theirs[:, :1]) != self.record.mutual, ours, theirs)

        d, slopes = distances[:, :1], distances[:, 1:]
        if self.record.bandwidth:
            exponent_slopes = 2 * d * slopes / self.record.bandwidth**2
        else:
            scale = by_rank[min((k + 1) // 2, len(ranked) - 1)]
            exponent_slopes = (2 * d * slopes - d**2 * scale[1:] / scale[0]) / (scale[0] * radii[:, [SCALE]])
        return fades[:, 1:] / np.maximum(fades[:, :1], 1e-12) - exponent_slopes

    def _distances(self, row: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        offsets = row - self.arrays["rows"][landmarks]
        if self.prepare.metric == "manhattan":
            return np.column_stack([np.abs(offsets).sum(axis=1), np.sign(offsets)])
        lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
        return np.hstack([lengths, offsets / np.maximum(lengths, 1e-300)])

    def _factors_to_time(self, t: float) -> np.ndarray:
        if not 0 <= t < np.inf:
            raise InputError(f"t cannot be {t}: give a finite time from 0 up")
        return extension_factors(self.arrays["eigenvalues"], t) / self.factors


def _fades(distances: np.ndarray, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """The kernel's linear fade between two radii, with its gradient."""
    left, width = outer - distances, np.broadcast_to(outer - inner, distances.shape)
    is_within = distances[:, 0] <= inner[..., 0] * (1 + 1e-7)
    is_fading = ~is_within & (left[:, 0] > 0)
    fades = np.zeros_like(distances)
    fades[is_within, 0] = 1
    left, width = left[is_fading], width[is_fading]
    fades[is_fading] = (left - left[:, :1] / width[:, :1] * width) / width[:, :1]
    fades[is_fading, 0] = left[:, 0] / width[:, 0]
    return fades
