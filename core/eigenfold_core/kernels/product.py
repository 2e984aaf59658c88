"""The solver's hot loop: one block of the graph Laplacian times a block of vectors.

A = I - P is applied as (A x)_i = sum_j p_ij (x_i - x_j). Differences keep the digits of eigenvalues
near zero, which x - P x would lose, and make A times a constant exactly zero.
"""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.rows import mix
from eigenfold_core.kernels.simd import address_of, load, prefetch, splat, store

LANES = 16  # blocks of vectors are a multiple of this wide
_AHEAD = 96  # edges between asking for a neighbour's row and using it


@helper
def _combine(
    product: np.ndarray,
    x: np.ndarray,
    earlier: np.ndarray,
    terms: np.ndarray,
    i: int,
    column: int,
    out: np.ndarray,
) -> None:
    mine, before = load(x, i, column, LANES), load(earlier, i, column, LANES)
    store(out, i, column, mine * terms[1] + (mine - before) * terms[2] + product * terms[0])


@helper
def _place(columns: np.ndarray, e: int, x: np.ndarray, jump: int) -> int:
    """Where edge e's neighbour starts, in values from x[0, 0]. A branch here would be mispredicted."""
    j = np.int64(columns[np.uint64(e)])
    return j * x.shape[1] + (((len(x) - 1 - j) >> 63) & jump)


@kernel
def recur(
    indptr: np.ndarray,
    columns: np.ndarray,
    steps: np.ndarray,
    x: np.ndarray,
    ghosts: np.ndarray,
    earlier: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = terms[0] A x + terms[1] x + terms[2] (x - earlier). `out` may be `earlier`."""
    width, last_edge = x.shape[1], len(columns) - 1
    jump = (address_of(ghosts) - address_of(x)) // x.itemsize - x.size  # from the end of x to the ghosts
    for i in range(len(x)):
        for left in range(0, width, 2 * LANES):  # two vectors at once, where there are two
            right = min(left + LANES, width - LANES)
            mine_left, mine_right = load(x, i, left, LANES), load(x, i, right, LANES)
            sum_left = sum_right = splat(0, mine_left)
            for e in range(indptr[i], indptr[i + 1]):
                coming = _place(columns, min(e + _AHEAD, last_edge), x, jump)
                place, step = _place(columns, e, x, jump), steps[np.uint64(e)]
                prefetch(x, 0, coming + left)
                sum_left = sum_left + (mine_left - load(x, 0, place + left, LANES)) * step
                if right != left:
                    prefetch(x, 0, coming + right)
                    sum_right = sum_right + (mine_right - load(x, 0, place + right, LANES)) * step
            _combine(sum_left, x, earlier, terms, i, left, out)
            if right != left:
                _combine(sum_right, x, earlier, terms, i, right, out)


@kernel
def add_noise(seeds: np.ndarray, sizes: np.ndarray, x: np.ndarray) -> None:
    """Add uniform noise of standard deviation sizes[column], which depends on the row's seed alone."""
    for i in range(len(x)):
        for column in range(x.shape[1]):
            bits = mix(seeds[i] + np.uint64(column)) >> np.uint64(40)
            x[i, column] += sizes[column] * (
                np.float32(bits) * np.float32(12**0.5 / 2**24) - np.float32(3**0.5)
            )
