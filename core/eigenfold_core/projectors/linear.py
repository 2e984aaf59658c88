"""Projection onto principal axes."""

from collections.abc import Mapping

import numpy as np

from eigenfold_core.manifest import LinearRecord
from eigenfold_core.projectors.base import Projector
from eigenfold_core.settings import Metric


class LinearProjector(Projector):
    """raw = (prepared - mean) @ axes / scale, so coordinates are in the input's units.

    Novelty is the Mahalanobis distance under probabilistic PCA: `variances` holds the variance
    along each axis and, last, the mean variance of the directions left out.
    """

    def __init__(
        self, record: LinearRecord, arrays: Mapping[str, np.ndarray], metric: Metric, version: str = ""
    ) -> None:
        super().__init__(arrays, metric, version)
        self.record = record

    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variances = self.arrays["variances"]
        centred = prepared - self.arrays["mean"]
        scores = centred @ self.arrays["axes"]
        centred -= scores @ self.arrays["axes"].T  # a difference of squared lengths would be mostly rounding
        left_out = np.einsum("ij,ij->i", centred, centred)
        distance = np.sqrt(scores**2 @ (1 / variances[:-1]) + left_out / variances[-1])
        return scores / self.prepare.scale, (distance / self.record.novelty_threshold).astype(np.float32)
