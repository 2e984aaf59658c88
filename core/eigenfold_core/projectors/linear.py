"""Projection onto principal axes."""

import numpy as np

from eigenfold_core.manifest import LinearRecord
from eigenfold_core.projectors.base import Projector


class LinearProjector(Projector[LinearRecord]):
    """raw = prepared @ axes / scale, in the input's units. The preparation has removed the mean.

    Novelty is the Mahalanobis distance under probabilistic PCA: `variances` holds the variance
    along each axis and, last, the mean variance of the directions left out.
    """

    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variances, centred = self.arrays["variances"], prepared.astype(np.float64)
        scores = centred @ self.arrays["axes"]
        centred -= scores @ self.arrays["axes"].T  # a difference of squared lengths would be mostly rounding
        left_out = np.einsum("ij,ij->i", centred, centred)
        distance = np.sqrt(scores**2 @ (1 / variances[:-1]) + left_out / variances[-1])
        return scores / self.prepare.scale, (distance / self.record.novelty_threshold).astype(np.float32)

    def gradients(self, prepared: np.ndarray) -> np.ndarray:
        return np.repeat(self.arrays["axes"].T[None] / self.prepare.scale, len(prepared), axis=0)

    def _invert(self, coordinates: np.ndarray) -> np.ndarray:
        raw = (coordinates - self.arrays["offset"]) @ self.arrays["rotation"].T
        return raw @ self.arrays["axes"].T * self.prepare.scale
