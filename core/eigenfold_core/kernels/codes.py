"""Codes: rows at one byte a feature, or at half a byte, by which a search finds its way.

Feature f of a row is about grid[LOW, f] + unit * grid[STEP, f] * level. Steps are whole numbers, so distances
are taken in int16. A code is padded to whole cache lines. Where the grid is twice as wide as the code, its
second half has the upper four bits of each byte.
"""

from typing import Any

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.simd import as_shorts, load, splat, squares_of_pairs, sum_of

LOW, STEP = range(2)  # rows of a grid
LINE = 64  # bytes
FARTHEST = 32_000  # units from a query to any corner of the grid; past it the integers would overflow


@kernel
def find_extent(rows: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    for i in range(len(rows)):
        for f in range(rows.shape[1]):
            lows[f], highs[f] = min(lows[f], rows[i, f]), max(highs[f], rows[i, f])


@kernel
def encode(rows: np.ndarray, lows: np.ndarray, factors: np.ndarray, codes: np.ndarray) -> None:
    """`factors` are 1 over the steps, and `codes` come in as zeros."""
    first = min(rows.shape[1], codes.shape[1])
    for i in range(len(rows)):
        for f in range(first):
            codes[i, f] = np.int32((rows[i, f] - lows[f]) * factors[f] + np.float32(0.5))
        rest, rest_lows, rest_factors = rows[i, first:], lows[first:], factors[first:]
        for f in range(len(rest)):
            codes[i, f] |= np.int32((rest[f] - rest_lows[f]) * rest_factors[f] + np.float32(0.5)) << 4


@helper
def place_on_grid(
    query: np.ndarray, codes: np.ndarray, grid: np.ndarray, unit: float, placed: np.ndarray
) -> bool:
    """Make `placed` the grid in int16, with the query for its low corner. False if the query is too far."""
    to_farthest, factor = np.float32(0), np.float32(1 / unit)
    levels = np.float32(255 if grid.shape[1] == codes.shape[1] else 15)
    for f in range(len(query)):
        above = (query[f] - grid[LOW, f]) * factor
        to_farthest += max(above, levels * grid[STEP, f] - above) ** 2
        placed[LOW, f], placed[STEP, f] = np.int32(np.floor(above + np.float32(0.5))), np.int32(grid[STEP, f])
    return bool(to_farthest < FARTHEST**2)


@helper
def _squares(placed: np.ndarray, first: int, levels: Any) -> Any:
    return squares_of_pairs(load(placed, LOW, first, LINE) - load(placed, STEP, first, LINE) * levels)


@helper
def coded_square(placed: np.ndarray, codes: np.ndarray, node: int) -> np.float32:
    """From the placed query to a coded row, in units."""
    width = codes.shape[1]
    lower = upper = splat(0, squares_of_pairs(load(placed, LOW, 0, LINE)))
    for f in range(0, width, LINE):
        octets = as_shorts(load(codes, node, f, LINE))
        if placed.shape[1] == width:
            lower = lower + _squares(placed, f, octets)
        else:
            lower = lower + _squares(placed, f, octets & 15)
            upper = upper + _squares(placed, width + f, octets >> 4)
    return np.float32(sum_of(lower + upper))
