"""Codes: rows at one byte a feature, or at half a byte, by which a search finds its way.

Feature f of a row is about grid[MIDDLE, f] + unit * grid[STEP, f] * (level - half), where `half` is 128 or 8.
A code is padded to whole cache lines. Where the grid is twice as wide as the code, its second half has the
upper four bits of each byte. From a query q, a code c is |q|² + |c|² - 2 q · c away, and the product is taken
in int16. Its |c|² is stored less the square of its own rounding, which would add to every distance.
"""

from typing import Any

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.simd import as_shorts, dots_of_pairs, load, splat, sum_of

MIDDLE, STEP = range(2)  # rows of a grid
SQUARE, REACH = range(2)  # of a code: |c|², in units; and the largest square that its outer radius may hold
LINE, _SHORTS = 64, 32  # in a cache line: bytes, and int16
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

    Codes are read two bytes at once, so the weights of each place within those lie side by side.
    """
    half, width, factor = _half(codes, grid), codes.shape[1], np.float32(1 / unit)
    square, total, overflows = 0.0, 0.0, 0
    for place in range(2 * len(weights) // width):
        first, start = np.uint64(place // 2 * width + place % 2), np.uint64(place * width // 2)
        for pair in range(min(width, len(query) + 1 - np.int64(first)) // 2):
            f = first + np.uint64(2 * pair)
            weight = np.rint((query[f] - grid[MIDDLE, f]) * factor * grid[STEP, f])
            weights[start + np.uint64(pair)] = np.int32(weight)
            square, total = square + np.float64(weight / grid[STEP, f]) ** 2, total + weight
            overflows += abs(weight) > LONGEST
    return np.nan if overflows or square > LONGEST**2 else square + 2 * half * total


@helper
def _dots(weights: np.ndarray, first: int, levels: Any) -> Any:
    return dots_of_pairs(load(weights, first, 0, _SHORTS), levels)


@helper
def coded_square(weights: np.ndarray, own: float, codes: np.ndarray, sizes: np.ndarray, node: int) -> float:
    """From a query to a coded row, in units. `own` is what `weigh` returned."""
    pairs = codes.shape[1] >> 1
    total = splat(0, _dots(weights, 0, load(weights, 0, 0, _SHORTS)))
    for p in range(0, pairs, _SHORTS):
        both = as_shorts(load(codes, node, 2 * p, LINE))
        if len(weights) == codes.shape[1]:
            total = total + _dots(weights, p, both & 255) + _dots(weights, pairs + p, both >> 8)
        else:
            total = total + _dots(weights, p, both & 15) + _dots(weights, pairs + p, both >> 8 & 15)
            total = total + _dots(weights, 2 * pairs + p, both >> 4 & 15)
            total = total + _dots(weights, 3 * pairs + p, both >> 12)
    return max(own + sizes[np.uint64(node), SQUARE] - 2.0 * sum_of(total), 0.0)
