"""The metrics: what each makes of a row, so that distances between the results are simple sums.

cosine       the row at unit length; the distance is the chord, sqrt(2 - 2 cos)
correlation  the same, once the row's own mean is removed
periodic     each angle, in radians, as its cosine and sine
jaccard      which features are not zero, at unit length; the distance is sqrt(2 J)
hamming      each value hashed into [0, 1); the distance is the root of the count that differ

In every form a euclidean distance between encoded rows is never longer than the metric's own. So
cells and matrix products, which know only that distance, give valid bounds for all of them.
"""

import numpy as np

from eigenfold_core.grouping import scramble
from eigenfold_core.kernels.distances import EUCLIDEAN, HAMMING, JACCARD, MANHATTAN
from eigenfold_core.settings import Metric

UNIT_LENGTH = ("cosine", "correlation", "jaccard")
ENCODED = ("correlation", "periodic", "jaccard", "hamming")
_FORMS = {"manhattan": MANHATTAN, "hamming": HAMMING, "jaccard": JACCARD}


def form_of(metric: Metric) -> int:
    """How the kernels sum over the features of two encoded rows."""
    return _FORMS.get(metric, EUCLIDEAN)


def encode(rows: np.ndarray, metric: Metric) -> np.ndarray:
    """All of the encoding but the unit length. A row with NaN or an infinity keeps one."""
    if metric not in ENCODED:
        return rows
    rows = rows.astype(np.float64)
    with np.errstate(invalid="ignore"):
        if metric == "correlation":
            rows -= rows[:, :1].copy()  # so that a constant row becomes exactly zero
            return rows - rows.mean(axis=1, keepdims=True)
        if metric == "periodic":
            return np.hstack([np.cos(rows), np.sin(rows)])
        if metric == "jaccard":
            return (rows != 0) + 0 * rows
        bits = scramble((rows + 0.0).ravel().view(np.uint64), 0) >> np.uint64(40)
        return bits.reshape(rows.shape) / 2**24 + 0 * rows
