"""Choosing one bandwidth s for all rows, and enough neighbours that the graph does not cut it short."""

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.settings import MAX_NEIGHBORS

VANISHING = 1e-3  # a kernel value below this does not count as a connection
_COVER = 2.5  # the graph reaches this many s, where the kernel is 0.002


def choose_global_bandwidth(distances: np.ndarray, k: int, holds_all: bool) -> tuple[float, int]:
    """s and the new k, from sampled rows' sorted distances to their nearest (or to all) other rows.

    s is wide enough for 95% of the rows to have 2 k neighbours within it; with fewer, the
    noise of sampling bends the coordinates where rows are sparse. Where covering that would
    take more than MAX_NEIGHBORS, s is narrowed until it does not.
    """
    bandwidth = float(np.quantile(distances[:, min(2 * k, distances.shape[1]) - 1], 0.95))
    if not holds_all:
        bandwidth = min(bandwidth, float(np.quantile(distances[:, -1], 0.01)) / _COVER)
    stranded = np.mean(distances[:, 1] > _COVER * bandwidth) if bandwidth > 0 else 1
    if stranded > 0.02:
        raise InputError(
            f"no global bandwidth suits this data: one that {MAX_NEIGHBORS} neighbours cover leaves "
            f"{stranded:.0%} of the rows unconnected; use bandwidth adaptive"
        )
    covering = int(np.quantile((distances <= _COVER * bandwidth).sum(axis=1), 0.99, method="higher"))
    return bandwidth, min(max(k, covering), MAX_NEIGHBORS)
