"""Shortest paths within one block of the graph, given the distances that its ghosts have so far."""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.lists import key_of, node_of, square_of


@helper
def _push(heap: np.ndarray, size: int, key: np.uint64) -> int:
    place = size
    while place > 0 and heap[(place - 1) >> 1] > key:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = key
    return size + 1


@helper
def _drop_first(heap: np.ndarray, size: int) -> int:
    """The hole sinks to a leaf without comparing to the last key, which then rises a step or two."""
    size, place = size - 1, 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += heap[child + 1] < heap[child]
        heap[place], place = heap[child], child
    _push(heap, place, heap[size])
    return size


@kernel
def shorten(
    indptr: np.ndarray,
    columns: np.ndarray,
    lengths: np.ndarray,
    entrances: np.ndarray,
    offers: np.ndarray,
    heap: np.ndarray,
    distances: np.ndarray,
) -> bool:
    """Dijkstra's algorithm from the rows `entrances`, where `offers` beat their distances. Says if any did.

    Keys hold a distance where those of neighbour lists hold its square.
    """
    size = 0
    for e in range(len(entrances)):
        if offers[e] < distances[entrances[e]]:
            distances[entrances[e]] = offers[e]
            size = _push(heap, size, key_of(offers[e], entrances[e]))
    has_changed = size > 0
    while size:
        row, distance = node_of(heap[0]), square_of(heap[0])
        size = _drop_first(heap, size)
        for e in range(indptr[row], indptr[row + 1] if distance == distances[row] else 0):
            other, through = columns[e], distance + lengths[e]
            if other < len(distances) and through < distances[other]:
                distances[other] = through
                size = _push(heap, size, key_of(through, other))
    return has_changed
