"""Exact distances, and the search of cells of rows for the nearest.

The search's matrix product gives only a lower bound. Whatever is kept is computed again by differences,
so a pair has one distance however it was found.
"""

import numpy as np

from eigenfold_core.kernels import tiles
from eigenfold_core.kernels.compile import called_helper, helper, kernel
from eigenfold_core.kernels.lists import key_of, offer, square_of
from eigenfold_core.kernels.simd import PANEL, at_most, load, lowest_bit, prefetch, splat
from eigenfold_core.kernels.tiles import LIMIT, NORM, TILE, Work

EUCLIDEAN, MANHATTAN, HAMMING, JACCARD = range(4)  # forms of distance; see metrics.py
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


@kernel
def measure_cells(rows: np.ndarray, centres: np.ndarray, starts: np.ndarray, squares: np.ndarray) -> None:
    """The largest squared distance from each centre to a row of its cell. `squares` come in as zeros."""
    for cell in range(len(centres)):
        for i in range(starts[cell], starts[cell + 1]):
            squares[cell] = max(squares[cell], square_between(rows, i, centres, cell, EUCLIDEAN))


@helper
def _enclosing(bounds: np.ndarray, r: int, count: int, wanted: int) -> np.float32:
    """A value that `wanted` of bounds[r, :count] do not exceed, and not many more, by bisection."""
    if wanted == 1:
        least = np.float32(_LARGEST).view(np.int32)
        for j in range(count):  # floats from 0 up sort as their bits do, which can be vectorised
            least = min(least, np.float32(bounds[r, j]).view(np.int32))
        return np.int32(least if least > 0 else 0).view(np.float32)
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
    work: Work,
) -> None:
    """Compare each cell of targets with the queries that visit it, and improve the queries' lists.

    The targets' lists are improved too, unless `target_lists` has no rows.
    """
    bounds, limits = work.squares, work.targets
    width, last = targets.shape[1], query_lists.shape[1] - 1
    mutual = len(target_lists) > 0
    # Shrinking the norms by more than the product's rounding error makes it a lower bound. It
    # bounds the other forms too, which are never the shorter.
    error = tiles.rounding_error(width)
    shrink, slack = np.float32(1 - error), np.float32(8 * error)
    for cell in range(len(cell_starts) - 1):
        start, count = cell_starts[cell], cell_starts[cell + 1] - cell_starts[cell]
        stop = visitor_starts[cell + 1]
        if count == 0 or stop == visitor_starts[cell]:
            continue
        tiles.centre_on_mean(targets, start, count, work)
        for j in range(count):
            tiles.pack_target(targets, start + j, j, work, shrink)
            limits[LIMIT, j] = square_of(target_lists[start + j, last]) if mutual else np.nan
        tiles.close_targets(count, work)
        for first in range(visitor_starts[cell], stop, TILE):
            for r in range(TILE):
                tiles.pack_query(queries, visitors[min(first + r, stop - 1)], r, work, shrink)
                coming = visitors[min(first + TILE + r, stop - 1)]
                for f in range(0, min(width, 128), 16):
                    prefetch(queries, coming, f)
                prefetch(query_lists, coming, last)
            tiles.multiply_tile(work, count)
            for r in range(min(TILE, stop - first)):
                i = visitors[first + r]
                reach = min(square_of(query_lists[i, last]), _LARGEST)
                if reach == _LARGEST and count > 2 * last and form == EUCLIDEAN:
                    # An empty list would take every early target, only to drop most of them again.
                    enclosing = _enclosing(bounds, r, count, last + 1 + (query_nodes[i] >= 0))
                    reach = min(enclosing + slack * (work.queries[NORM, r] + abs(enclosing)), _LARGEST)
                for j in range(0, count, PANEL):
                    bound = load(bounds, r, j, PANEL)
                    hits = at_most(bound, splat(reach, bound)) | at_most(bound, load(limits, LIMIT, j, PANEL))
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
                            limits[LIMIT, column] = square_of(target_lists[target, last])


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
