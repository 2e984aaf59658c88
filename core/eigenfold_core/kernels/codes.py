"""Codes: rows at one byte a feature, or at half a byte, by which a search finds its way.

Feature f of a row is about grid[MIDDLE, f] + unit * grid[STEP, f] * (level - half), where `half` is 128 or 8.
A code is padded to whole cache lines. Where the grid is twice as wide as the code, its second half has the
upper four bits of each byte. From a query q, a code c is |q|² + |c|² - 2 q · c away, and the product is taken
in int16. Its |c|² is stored less the square of its own rounding, which would add to every distance.
"""

from typing import Any

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.lists import key_of
from eigenfold_core.kernels.simd import PANEL, as_shorts, dots_of_pairs, load, prefetch, splat, sums_of

MIDDLE, STEP = range(2)  # rows of a grid
SQUARE, REACH = range(2)  # of a code: |c|², in units; and the largest square that its outer radius may hold
LINE, _REGISTER = 64, 2 * PANEL  # bytes
LONGEST = 32_000  # of a query's weights, and of the grid's diagonal; past it the integers would overflow


@kernel
def find_extent(rows: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    for i in range(len(rows)):
        for f in range(rows.shape[1]):
            lows[f], highs[f] = min(lows[f], rows[i, f]), max(highs[f], rows[i, f])


@helper
def _half(codes: np.ndarray, grid: np.ndarray) -> int:
    return 128 if grid.shape[1] == codes.shape[1] else 8


@kernel
def encode(rows: np.ndarray, grid: np.ndarray, unit: float, codes: np.ndarray, sizes: np.ndarray) -> None:
    """`codes` and `sizes` come in as zeros."""
    half, width = _half(codes, grid), codes.shape[1]
    for i in range(len(rows)):
        square = 0.0
        for first in range(0, rows.shape[1], width):
            for byte in range(min(width, rows.shape[1] - first)):
                f = np.uint64(first + byte)
                exact = (rows[i, f] - grid[MIDDLE, f]) / (np.float32(unit) * grid[STEP, f])
                level = min(max(np.rint(exact), np.float32(-half)), np.float32(half - 1))
                codes[i, byte] |= (np.int32(level) + half) * (16 if first else 1)
                square += np.float64((level * level - (exact - level) ** 2) * grid[STEP, f] ** 2)
        sizes[i, SQUARE] = square


@helper
def weigh(query: np.ndarray, codes: np.ndarray, grid: np.ndarray, unit: float, weights: np.ndarray) -> float:
    """Fill the query's weights on the levels, and return the rest of its part in a square, or NaN if too far.

    Codes are read two bytes at once, so weights[0] has those of the even features, and then of the odd ones.
    """
    half, factor, pairs = _half(codes, grid), np.float32(1 / unit), weights.shape[1] >> 1
    square, total, overflows = 0.0, np.int32(0), np.int32(0)
    for f in range(len(query)):
        weight = np.rint((query[f] - grid[MIDDLE, f]) * factor * grid[STEP, f])
        weights[1, f] = whole = np.int32(weight)
        square += np.float64(weight / grid[STEP, f]) ** 2
        total, overflows = np.int32(total + whole), np.int32(overflows + (abs(weight) > LONGEST))
    for pair in range(pairs):
        weights[0, pair], weights[0, pairs + pair] = weights[1, 2 * pair], weights[1, 2 * pair + 1]
    return np.nan if overflows or square > LONGEST**2 else square + 2 * half * total


@helper
def _dots(weights: np.ndarray, first: int, levels: Any) -> Any:
    return dots_of_pairs(load(weights, 0, first, PANEL), levels)


@helper
def _product(weights: np.ndarray, codes: np.ndarray, node: int, pair: int) -> Any:
    """Of the query and a register's worth of one code, not yet summed."""
    both, odd = as_shorts(load(codes, node, 2 * pair, _REGISTER)), weights.shape[1] >> 1
    if weights.shape[1] == codes.shape[1]:
        return _dots(weights, pair, both & 255) + _dots(weights, odd + pair, both >> 8)
    upper = pair + (odd >> 1)
    total = _dots(weights, pair, both & 15) + _dots(weights, odd + pair, both >> 8 & 15)
    return total + _dots(weights, upper, both >> 4 & 15) + _dots(weights, odd + upper, both >> 12)


@helper
def _four(first: int, end: int) -> tuple[Any, Any, Any, Any]:
    """Places from `first` on, with the last before `end` in place of any beyond."""
    one, last = np.uint64(1), np.uint64(end - 1)
    a = min(np.uint64(first), last)
    return a, min(a + one, last), min(a + one + one, last), min(a + one + one + one, last)


@helper
def measure_codes(
    weights: np.ndarray,
    own: float,
    unit: float,
    codes: np.ndarray,
    sizes: np.ndarray,
    nodes: np.ndarray,
    count: int,
) -> None:
    """Turn the first `count` of `nodes` into keys. `own` is what `weigh` returned.

    Four are measured at once, while the next four come from memory.
    """
    zeros, area = splat(0, _product(weights, codes, 0, 0)), unit * unit
    for first in range(0, count, 4):
        places, later = _four(first, count), _four(first + 4, len(nodes))
        four = nodes[places[0]], nodes[places[1]], nodes[places[2]], nodes[places[3]]
        coming = nodes[later[0]], nodes[later[1]], nodes[later[2]], nodes[later[3]]
        a = b = c = d = zeros
        for line in range(codes.shape[1] // LINE):
            for j in range(4):
                prefetch(codes, coming[j], line * LINE)
            for part in range(LINE // _REGISTER):
                pair = line * (LINE // 2) + part * PANEL
                a, b = (
                    a + _product(weights, codes, four[0], pair),
                    b + _product(weights, codes, four[1], pair),
                )
                c, d = (
                    c + _product(weights, codes, four[2], pair),
                    d + _product(weights, codes, four[3], pair),
                )
        products = sums_of(a, b, c, d)
        for j in range(4):
            square = max(own + sizes[four[j], SQUARE] - 2.0 * products[j], 0.0)
            nodes[places[j]] = key_of(np.float32(square * area), four[j])
