"""Squared distances from a tile of queries to a cell of targets, by a matrix product held in registers.

|q - t|² = |q|² + |t|² - 2 q · t, on rows less a common centre. The product runs in float32 or, twice as
fast, on `rounded` rows: each scaled to a length of _LEVELS and rounded to int16.
"""

from typing import NamedTuple

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.simd import HELD, PANEL, add_product, as_floats, load, splat, store

TILE = 8  # queries multiplied at once
NORM, UNIT, LIMIT = range(3)  # rows of Work.targets; the first two, of Work.queries
_LEVELS = 32_000  # by Cauchy-Schwarz, no sum of products of such rows leaves int32


class Work(NamedTuple):
    """One thread's buffers. A word is a float32, or an int32 that holds two features."""

    panels: np.ndarray  # the targets' words, by panel and feature
    words: np.ndarray  # the queries'; the last row is for the target being packed
    values: np.ndarray  # the same memory, by feature
    centre: np.ndarray
    targets: np.ndarray  # squared length, the size of one level, and a limit that is the caller's to set
    queries: np.ndarray
    squares: np.ndarray  # (TILE, targets): the result


def workspace(most: int, width: int, rounded: bool) -> Work:
    """For cells of up to `most` rows."""
    padded, word = -(-most // PANEL) * PANEL, np.int32 if rounded else np.float32
    n_words = (width + 1) // 2 if rounded else width
    words = aligned_empty((TILE + 1, n_words), word)
    words[:] = 0  # an odd width leaves half a word unused
    return Work(
        aligned_empty((padded // PANEL * n_words, PANEL), word),
        words,
        words.view(np.int16) if rounded else words,
        np.empty(width, np.float32),
        *(aligned_empty(shape, np.float32) for shape in ((3, padded), (2, TILE), (TILE, padded))),
    )


def aligned_empty(shape: tuple[int, int], dtype: type | np.dtype) -> np.ndarray:
    """An array that starts on a cache line; NumPy's do not, which splits every vector load."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@helper
def rounding_error(width: int) -> np.float32:
    """The most that a rounded product is off by, as a share of |q|² + |t|²."""
    return np.float32(1.01 * np.sqrt(width) / _LEVELS + 4e-6 + 4e-8 * width)


@helper
def centre_on_mean(rows: np.ndarray, start: int, count: int, work: Work) -> None:
    centre = work.centre
    for f in range(len(centre)):
        centre[f] = 0
    for j in range(count):
        for f in range(len(centre)):
            centre[f] += rows[start + j, f]
    for f in range(len(centre)):
        centre[f] /= count


@helper
def _encode(rows: np.ndarray, i: int, work: Work, place: int) -> tuple[np.float32, np.float32]:
    """Put rows[i], less the centre, in work.values[place]. Returns its squared length and its unit."""
    centre, values, norm = work.centre, work.values, np.float32(0)
    for f in range(len(centre)):
        norm += (rows[i, f] - centre[f]) * (rows[i, f] - centre[f])
    if values.itemsize == 4:
        for f in range(len(centre)):
            values[place, f] = rows[i, f] - centre[f]
        return norm, np.float32(1)
    factor = np.float32(_LEVELS) / max(np.sqrt(norm), np.float32(1e-18))
    for f in range(len(centre)):
        values[place, f] = np.int32(np.rint((rows[i, f] - centre[f]) * factor))
    return norm, np.float32(1) / factor


@helper
def pack_target(rows: np.ndarray, i: int, j: int, work: Work, shrink: np.float32) -> None:
    """Make rows[i] the j-th target. Squared lengths count `shrink` times."""
    panels, words = work.panels, work.words
    norm, unit = _encode(rows, i, work, TILE)
    work.targets[NORM, j], work.targets[UNIT, j] = norm * shrink, -2 * unit
    first, lane = np.uint64(j // PANEL * words.shape[1]), np.uint64(j % PANEL)
    for f in range(np.uint64(words.shape[1])):
        panels[first + f, lane] = words[TILE, f]


@helper
def close_targets(count: int, work: Work) -> None:
    """Fill the last panel with targets that are infinitely far and beyond any limit."""
    n_words = work.words.shape[1]
    for j in range(count, -(-count // PANEL) * PANEL):
        work.targets[NORM, j], work.targets[UNIT, j], work.targets[LIMIT, j] = np.inf, 0, np.nan
        for f in range(n_words):
            work.panels[j // PANEL * n_words + f, j % PANEL] = 0


@helper
def pack_query(rows: np.ndarray, i: int, r: int, work: Work, shrink: np.float32) -> None:
    norm, unit = _encode(rows, i, work, r)
    work.queries[NORM, r], work.queries[UNIT, r] = norm * shrink, unit


@helper
def _finish(products: tuple[np.ndarray, ...], first: int, j: int, work: Work) -> None:
    units, norms = load(work.targets, UNIT, j, PANEL), load(work.targets, NORM, j, PANEL)
    for r, product in enumerate(products, first):
        scaled = as_floats(product) * units * work.queries[UNIT, r]
        store(work.squares, r, j, norms + work.queries[NORM, r] + scaled)


@helper
def multiply_tile(work: Work, count: int) -> None:
    """Fill work.squares for the packed queries and the first `count` targets."""
    panels, words = work.panels, work.words
    for j in range(0, count, PANEL):
        first = j // PANEL * words.shape[1]
        for r in range(0, TILE, HELD):
            a = b = c = d = e = g = h = k = splat(0, load(panels, 0, 0, PANEL))
            for f in range(words.shape[1]):
                t = load(panels, first + f, 0, PANEL)
                a, b = add_product(a, t, words[r, f]), add_product(b, t, words[r + 1, f])
                c, d = add_product(c, t, words[r + 2, f]), add_product(d, t, words[r + 3, f])
                if HELD == TILE:
                    e, g = add_product(e, t, words[4, f]), add_product(g, t, words[5, f])
                    h, k = add_product(h, t, words[6, f]), add_product(k, t, words[7, f])
            _finish((a, b, c, d), r, j, work)
            if HELD == TILE:
                _finish((e, g, h, k), 4, j, work)


@kernel
def all_squares(queries: np.ndarray, targets: np.ndarray, work: Work, out: np.ndarray) -> None:
    """out[i, j] is about |queries[i] - targets[j]|², and the same wherever row i stands.

    It takes as many targets at once as `work` holds.
    """
    centre_on_mean(targets, 0, len(targets), work)
    for start in range(0, len(targets), max(work.squares.shape[1], 1)):
        count = min(work.squares.shape[1], len(targets) - start)
        for j in range(count):
            pack_target(targets, start + j, j, work, np.float32(1))
        close_targets(count, work)
        for first in range(0, len(queries), TILE):
            for r in range(TILE):
                pack_query(queries, min(first + r, len(queries) - 1), r, work, np.float32(1))
            multiply_tile(work, count)
            for r in range(min(TILE, len(queries) - first)):
                for j in range(count):
                    out[first + r, np.uint64(start + j)] = work.squares[r, j]
