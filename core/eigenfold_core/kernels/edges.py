"""From neighbour lists to the rows of a symmetric sparse matrix, and its connected components.

A block's matrix is CSR. Columns below its number of rows are its own; the rest are ghosts, the
nodes of other blocks that it has edges to.
"""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.lists import node_of, square_of
from eigenfold_core.kernels.simd import prefetch


@helper
def edges_of(indptr: np.ndarray, i: int) -> range:
    """Unsigned, which spares each access the check for a negative index."""
    return range(np.uint64(indptr[i]), np.uint64(indptr[i + 1]))


@helper
def _points_to(lists: np.ndarray, degrees: np.ndarray, row: int, node: int) -> bool:
    found = 0
    for rank in range(lists.shape[1]):
        found += (node_of(lists[row, rank]) == node) & (rank < degrees[row])
    return found > 0


@kernel
def mark_one_way(
    lists: np.ndarray,
    degrees: np.ndarray,
    first_node: int,
    arrival_rows: np.ndarray,
    arrival_keys: np.ndarray,
    one_way: np.ndarray,
    arrival_one_way: np.ndarray,
    added: np.ndarray,
) -> None:
    """Mark the edges into this block that have no edge back, and count them by target in `added`.

    Row i has edges to the first degrees[i] nodes of its list. Arrivals are edges from other blocks.
    """
    last = len(lists) - 1
    for i in range(len(lists)):
        for rank in range(lists.shape[1]):
            coming = min(max(node_of(lists[min(i + 3, last), rank]) - first_node, 0), last)
            prefetch(lists, coming, 0)
            prefetch(lists, coming, 8)
        for rank in range(degrees[i]):
            target = node_of(lists[i, rank]) - first_node
            if 0 <= target < len(lists):
                missing = not _points_to(lists, degrees, target, first_node + i)
                one_way[i, rank] = missing
                added[target] += missing
    for a in range(len(arrival_rows)):
        arrival_one_way[a] = not _points_to(lists, degrees, arrival_rows[a], node_of(arrival_keys[a]))
        added[arrival_rows[a]] += arrival_one_way[a]


@kernel
def fill_union(
    lists: np.ndarray,
    degrees: np.ndarray,
    first_node: int,
    one_way: np.ndarray,
    extra_rows: np.ndarray,
    extra_keys: np.ndarray,
    cursors: np.ndarray,
    nodes: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Write each row's own edges, the reverses of one-way edges, and the extra ones, at its cursor."""
    for i in range(len(lists)):
        for rank in range(degrees[i]):
            nodes[cursors[i] + rank], squares[cursors[i] + rank] = (
                node_of(lists[i, rank]),
                square_of(lists[i, rank]),
            )
        cursors[i] += degrees[i]
        for rank in range(degrees[i]):
            if one_way[i, rank]:
                target = node_of(lists[i, rank]) - first_node
                nodes[cursors[target]], squares[cursors[target]] = first_node + i, square_of(lists[i, rank])
                cursors[target] += 1
    for row, key in zip(extra_rows, extra_keys):  # noqa: B905  (numba has no `strict`)
        nodes[cursors[row]], squares[cursors[row]] = node_of(key), square_of(key)
        cursors[row] += 1


@kernel
def scale_edges(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = diag(left) values diag(right). `out` may be `values`."""
    for i in range(len(indptr) - 1):
        for e in edges_of(indptr, i):
            out[e] = values[e] * (left[i] * right[columns[e]])


@kernel
def sum_edges(
    indptr: np.ndarray, columns: np.ndarray, values: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """out = values @ right"""
    for i in range(len(indptr) - 1):
        total = 0.0
        for e in edges_of(indptr, i):
            total += values[e] * right[columns[e]]
        out[i] = total


@helper
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def find_components(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    least: float,
    starts: np.ndarray,
    earlier: np.ndarray,
    roots: np.ndarray,
) -> None:
    """The first row of each row's component, under edges of at least `least` within one range of rows.

    `earlier` has room for any row's edges.
    """
    for part in range(len(starts) - 1):
        first = starts[part]
        for i in range(first, starts[part + 1]):
            count = 0
            for e in edges_of(indptr, i):  # listed first, as a branch here would be mispredicted
                j = earlier[np.uint64(count)] = columns[e]
                count += (j >= first) & (j < i) & (values[e] >= least)
            roots[i] = mine = _root(roots, earlier[0]) if count else i
            for place in range(1, count):
                j = earlier[np.uint64(place)]
                if roots[j] != mine:
                    theirs = _root(roots, j)
                    roots[max(mine, theirs)] = min(mine, theirs)
                    mine = min(mine, theirs)
    for i in range(len(roots)):
        roots[i] = roots[roots[i]]


@kernel
def sum_leaving(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    labels: np.ndarray,
    asked: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each asked row's total over the edges that lead to another label, or to a ghost that has none."""
    rows = len(labels)
    for i in asked:
        total = 0.0
        for e in edges_of(indptr, i):
            j = columns[e]
            total += values[e] * ((j >= rows) | (labels[min(j, rows - 1)] != labels[i]))
        out[i] = total


@kernel
def compare_ends(indptr: np.ndarray, columns: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """For each edge, 1 - |x_i - x_j|² / max(|x_i|², |x_j|²). `x` has a row for every column."""
    for i in range(len(indptr) - 1):
        for e in edges_of(indptr, i):
            apart = ours = theirs = np.float32(0)
            for c in range(x.shape[1]):
                here, there = x[i, c], x[columns[e], c]
                apart, ours, theirs = apart + (here - there) ** 2, ours + here * here, theirs + there * there
            out[e] = 1 - apart / max(ours, theirs, np.float32(1e-30))
