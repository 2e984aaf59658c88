"""Sparse rows times a block of vectors and back, with each row read once."""

import numpy as np

from eigenfold_core.kernels.compile import kernel
from eigenfold_core.kernels.product import LANES
from eigenfold_core.kernels.simd import load, prefetch, store

_AHEAD = 8  # values between asking for a feature's row and using it


@kernel
def scatter_times(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    block: np.ndarray,
    less: np.ndarray,
    along: np.ndarray,
    out: np.ndarray,
) -> None:
    """along = X block - less, and out += Xᵀ along. The block is a multiple of LANES wide."""
    width = block.shape[1]
    for i in range(len(along)):
        for left in range(0, width, LANES):
            store(along, i, left, load(less, 0, left, LANES) * np.float32(-1))
        for e in range(indptr[i], indptr[i + 1]):
            coming = columns[min(e + _AHEAD, len(columns) - 1)]
            for left in range(0, width, LANES):
                prefetch(block, coming, left)
                prefetch(out, columns[e], left)
                term = load(block, columns[e], left, LANES) * values[e]
                store(along, i, left, load(along, i, left, LANES) + term)
        for e in range(indptr[i], indptr[i + 1]):
            for left in range(0, width, LANES):
                term = load(along, i, left, LANES) * values[e]
                store(out, columns[e], left, load(out, columns[e], left, LANES) + term)
