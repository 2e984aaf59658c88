"""Distances between many rows and a cell of rows, by a matrix product held in registers.

The product runs on rows centred on the cell, and gives only a lower bound. Whatever is kept is
computed again by differences, so a pair has one distance however it was found.
"""

import numpy as np

from eigenfold_core.kernels.compile import called_helper, helper, kernel
from eigenfold_core.kernels.lists import key_of, offer, square_of
from eigenfold_core.kernels.simd import PANEL, at_most, load, lowest_bit, prefetch, splat, store

EUCLIDEAN, MANHATTAN, HAMMING, JACCARD = range(4)  # forms of distance; see metrics.py
TILE = 8  # queries multiplied at once
_LARGEST = np.float32(np.finfo(np.float32).max)


@helper
def square_between(left: np.ndarray, i: int, right: np.ndarray, j: int, form: int) -> np.float32:
    """The squared distance from left[i] to right[j]."""
    total = np.float32(0)
    if form != EUCLIDEAN:
        return _other_square(left, i, right, j, form)
    for f in range(left.shape[1]):
        difference = left[i, f] - right[j, f]
        total += difference * difference
    return total


@called_helper
def _other_square(left: np.ndarray, i: int, right: np.ndarray, j: int, form: int) -> np.float32:
    total, either = np.float32(0), np.float32(0)
    if form == MANHATTAN:
        for f in range(left.shape[1]):
            total += abs(left[i, f] - right[j, f])
        return total * total
    if form == HAMMING:
        for f in range(left.shape[1]):
            total += np.float32(left[i, f] != right[j, f])
        return total
    for f in range(left.shape[1]):
        total += np.float32((left[i, f] != 0) != (right[j, f] != 0))
        either += np.float32((left[i, f] != 0) | (right[j, f] != 0))
    return (total + total) / max(either, np.float32(1))


@kernel
def exact_squares(queries: np.ndarray, targets: np.ndarray, form: int, out: np.ndarray) -> None:
    for i in range(len(queries)):
        for j in range(len(targets)):
            out[i, j] = square_between(queries, i, targets, j, form)


def workspace(most: int, width: int) -> tuple[np.ndarray, ...]:
    """One thread's buffers for cells of up to `most` rows: panels, tile, bounds and norms.

    The row after the tile's queries holds the cell's centre. The two rows after their bounds hold
    the targets' norms and the targets' reach.
    """
    padded = -(-most // PANEL) * PANEL
    shapes = (padded // PANEL * width, PANEL), (TILE + 1, width), (TILE + 2, padded), (1, TILE)
    return tuple(aligned_empty(shape, np.float32) for shape in shapes)


def aligned_empty(shape: tuple[int, int], dtype: type | np.dtype) -> np.ndarray:
    """An array that starts on a cache line; NumPy's do not, which splits every vector load."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@helper
def pack_cell(
    targets: np.ndarray,
    start: int,
    count: int,
    panels: np.ndarray,
    tile: np.ndarray,
    bounds: np.ndarray,
    shrink: np.float32,
) -> None:
    """Centre the targets and lay them out by panel and feature. Norms go to bounds[TILE]."""
    width = targets.shape[1]
    for f in range(width):
        tile[TILE, f] = 0
    for j in range(count):
        for f in range(width):
            tile[TILE, f] += targets[start + j, f]
    for f in range(width):
        tile[TILE, f] /= count
    for j in range(-(-count // PANEL) * PANEL):
        source, first, lane = start + min(j, count - 1), j // PANEL * width, j % PANEL
        norm = np.float32(0)
        for f in range(width):
            centred = targets[source, f] - tile[TILE, f]
            panels[first + f, lane] = -2 * centred
            norm += centred * centred
        bounds[TILE, j] = norm * shrink if j < count else np.inf


@helper
def centre_query(queries: np.ndarray, i: int, tile: np.ndarray, r: int) -> np.float32:
    norm = np.float32(0)
    for f in range(queries.shape[1]):
        centred = queries[i, f] - tile[TILE, f]
        tile[r, f] = centred
        norm += centred * centred
    return norm


@helper
def multiply_tile(
    panels: np.ndarray, tile: np.ndarray, norms: np.ndarray, count: int, bounds: np.ndarray
) -> None:
    """bounds[r, j] = |query r|² + |target j|² - 2 query r · target j"""
    width = tile.shape[1]
    for j in range(0, count, PANEL):
        own = load(bounds, TILE, j, PANEL)
        a, b, c, d = own + norms[0, 0], own + norms[0, 1], own + norms[0, 2], own + norms[0, 3]
        e, g, h, k = own + norms[0, 4], own + norms[0, 5], own + norms[0, 6], own + norms[0, 7]
        first = j // PANEL * width
        for f in range(width):
            t = load(panels, first + f, 0, PANEL)
            a, b, c, d = a + t * tile[0, f], b + t * tile[1, f], c + t * tile[2, f], d + t * tile[3, f]
            e, g, h, k = e + t * tile[4, f], g + t * tile[5, f], h + t * tile[6, f], k + t * tile[7, f]
        store(bounds, 0, j, a)
        store(bounds, 1, j, b)
        store(bounds, 2, j, c)
        store(bounds, 3, j, d)
        store(bounds, 4, j, e)
        store(bounds, 5, j, g)
        store(bounds, 6, j, h)
        store(bounds, 7, j, k)


@helper
def _enclosing(bounds: np.ndarray, r: int, count: int, wanted: int) -> np.float32:
    """A value that `wanted` of bounds[r, :count] do not exceed, and not many more, by bisection."""
    low, high, trial = np.float32(0), _LARGEST, np.float32(0)
    for j in range(count):
        trial += bounds[r, j]
    trial /= np.float32(2 * count)
    for _ in range(10):
        inside = np.int32(0)
        for j in range(count):
            inside = np.int32(inside + (bounds[r, j] <= trial))
        if inside < wanted:
            low = trial
        elif inside > wanted + wanted // 4:
            high = trial
        else:
            return trial
        trial = min(low + low, _LARGEST) if high == _LARGEST else (low + high) * np.float32(0.5)
    return high


@kernel
def all_squares(
    queries: np.ndarray, targets: np.ndarray, work: tuple[np.ndarray, ...], out: np.ndarray
) -> None:
    """out[i, j] is about |queries[i] - targets[j]|², and the same wherever row i stands."""
    panels, tile, bounds, norms = work
    pack_cell(targets, 0, len(targets), panels, tile, bounds, np.float32(1))
    for first in range(0, len(queries), TILE):
        for r in range(TILE):
            norms[0, r] = centre_query(queries, min(first + r, len(queries) - 1), tile, r)
        multiply_tile(panels, tile, norms, len(targets), bounds)
        for r in range(min(TILE, len(queries) - first)):
            for j in range(len(targets)):
                out[first + r, j] = bounds[r, j]


@kernel
def visit_cells(
    queries: np.ndarray,
    query_nodes: np.ndarray,
    query_lists: np.ndarray,
    visitors: np.ndarray,
    visitor_starts: np.ndarray,
    targets: np.ndarray,
    first_node: int,
    target_lists: np.ndarray,
    cell_starts: np.ndarray,
    form: int,
    work: tuple[np.ndarray, ...],
) -> None:
    """Compare each cell of targets with the queries that visit it, and improve the queries' lists.

    The targets' lists are improved too, unless `target_lists` has no rows.
    """
    panels, tile, bounds, norms = work
    width, last = targets.shape[1], query_lists.shape[1] - 1
    mutual = len(target_lists) > 0
    # Shrinking the norms by more than the product's rounding error makes it a lower bound. It
    # bounds the other forms too, which are never the shorter.
    shrink = np.float32(1 - 4e-6 - 4e-8 * width)
    slack = np.float32(16 * (1 - shrink))
    for cell in range(len(cell_starts) - 1):
        start, count = cell_starts[cell], cell_starts[cell + 1] - cell_starts[cell]
        stop = visitor_starts[cell + 1]
        if count == 0 or stop == visitor_starts[cell]:
            continue
        pack_cell(targets, start, count, panels, tile, bounds, shrink)
        for j in range(-(-count // PANEL) * PANEL):
            bounds[TILE + 1, j] = (
                square_of(target_lists[start + j, last]) if mutual and j < count else -np.inf
            )
        for first in range(visitor_starts[cell], stop, TILE):
            for r in range(TILE):
                norms[0, r] = shrink * centre_query(queries, visitors[min(first + r, stop - 1)], tile, r)
                coming = visitors[min(first + TILE + r, stop - 1)]
                for f in range(0, min(width, 128), 16):
                    prefetch(queries, coming, f)
                prefetch(query_lists, coming, last)
            multiply_tile(panels, tile, norms, count, bounds)
            for r in range(min(TILE, stop - first)):
                i = visitors[first + r]
                reach = min(square_of(query_lists[i, last]), _LARGEST)
                if reach == _LARGEST and count > 2 * last and form == EUCLIDEAN:
                    # An empty list would take every early target, only to drop most of them again.
                    enclosing = _enclosing(bounds, r, count, last + 2)
                    reach = min(enclosing + slack * (norms[0, r] + abs(enclosing)), _LARGEST)
                for j in range(0, count, PANEL):
                    bound = load(bounds, r, j, PANEL)
                    hits = at_most(bound, splat(reach, bound)) | at_most(
                        bound, load(bounds, TILE + 1, j, PANEL)
                    )
                    while hits:
                        column = j + lowest_bit(hits)
                        hits &= hits - 1
                        target = start + column
                        if first_node + target == query_nodes[i]:
                            continue
                        square = square_between(queries, i, targets, target, form)
                        offer(query_lists, i, key_of(square, first_node + target))
                        reach = min(square_of(query_lists[i, last]), reach)
                        if mutual:
                            offer(target_lists, target, key_of(square, query_nodes[i]))
                            bounds[TILE + 1, column] = square_of(target_lists[target, last])


@kernel
def improve_with_pairs(
    queries: np.ndarray,
    lists: np.ndarray,
    pairs: np.ndarray,
    targets: np.ndarray,
    first_node: int,
    form: int,
) -> None:
    """For each pair (query, node), offer the node, which is targets[node - first_node], to the query."""
    for p in range(len(pairs)):
        coming = pairs[min(p + 8, len(pairs) - 1), 1] - first_node
        for f in range(0, min(targets.shape[1], 128), 16):
            prefetch(targets, coming, f)
        i, node = pairs[p, 0], pairs[p, 1]
        offer(lists, i, key_of(square_between(queries, i, targets, node - first_node, form), node))
