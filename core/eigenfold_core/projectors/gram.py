"""Projection by a function of the distance to every landmark: kernel PCA and landmark MDS."""

import numpy as np

from eigenfold_core.grouping import squares_between
from eigenfold_core.kernels.distances import EUCLIDEAN
from eigenfold_core.local import batches
from eigenfold_core.manifest import GramRecord
from eigenfold_core.metrics import form_of
from eigenfold_core.projectors.base import Projector


def similarities(squares: np.ndarray, bandwidth: float) -> np.ndarray:
    """exp(-d² / s²), or -d² / 2 for a bandwidth of 0."""
    if bandwidth:
        return np.exp(np.maximum(squares * np.float32(-(bandwidth**-2)), -80)).astype(np.float64)
    return squares.astype(np.float64) / -2


class GramProjector(Projector[GramRecord]):
    """raw = similarities @ coefficients, whose last row is a constant term.

    The landmarks are `rows` or, for precomputed distances, the input's `columns`. Novelty is the
    distance to the nearest over that landmark's own scale, in `scales`.
    """

    def squares(self, prepared: np.ndarray) -> np.ndarray:
        if "columns" in self.arrays:
            return prepared[:, self.arrays["columns"]] ** 2
        return np.maximum(squares_between(prepared, self.arrays["rows"], form_of(self.prepare.metric)), 0)

    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficients, scales = self.arrays["coefficients"], self.arrays["scales"]
        raw, novelty = np.empty((len(prepared), coefficients.shape[1])), np.empty(len(prepared), np.float32)
        for some in batches(len(prepared), len(scales)):
            squares = self.squares(prepared[some])
            raw[some] = similarities(squares, self.record.bandwidth) @ coefficients[:-1] + coefficients[-1]
            nearest = squares.argmin(axis=1)
            novelty[some] = np.sqrt(squares[np.arange(len(squares)), nearest]) / scales[nearest]
        return raw, novelty / self.record.novelty_threshold

    def gradients(self, prepared: np.ndarray) -> np.ndarray:
        bandwidth = self.record.bandwidth
        if not bandwidth or form_of(self.prepare.metric) != EUCLIDEAN or "columns" in self.arrays:
            return super().gradients(prepared)
        slopes = similarities(self.squares(prepared), bandwidth) * 2 / bandwidth**2
        pulls = slopes[:, None] * self.arrays["coefficients"][:-1].T
        return pulls @ self.arrays["rows"] - pulls.sum(axis=2, keepdims=True) * prepared[:, None]

    def landmark_coordinates(self) -> np.ndarray:
        return self.extend(self.arrays["rows"])[0]
