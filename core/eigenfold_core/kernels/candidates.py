"""Where to look for a row's neighbours: in which cells, and among which neighbours' neighbours."""

import numpy as np

from eigenfold_core.kernels.compile import kernel
from eigenfold_core.kernels.lists import NO_NODE, node_of


@kernel
def list_probes(
    squares: np.ndarray,
    gaps: np.ndarray,
    cells: np.ndarray,
    reach: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write a (row, cell) pair for each cell whose bisecting plane is within the row's reach.

    squares[i, c] is the squared distance from rows[i] to the centre of cells[c]. Column 0 is the rows'
    own cell, and gaps[c] is twice the distance between the two centres.
    """
    count = 0
    for i in range(len(squares)):
        for c in range(1, len(cells)):
            if squares[i, c] - squares[i, 0] <= reach[i] * gaps[c]:
                out[count, 0], out[count, 1] = rows[i], cells[c]
                count += 1
    return count


@kernel
def list_second_neighbors(
    lists: np.ndarray,
    first_node: int,
    slots: np.ndarray,
    their_lists: np.ndarray,
    seen: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write a (row, node) pair for each neighbour's neighbour that is new to the row.

    The list of the neighbour lists[i, rank] is their_lists[slots[i, rank]]. `seen` is a direct-mapped
    table of a power-of-two size; a collision only costs a repeated pair.
    """
    count, mask = 0, len(seen) - 1
    for i in range(len(lists)):
        stamp = (i + 1) << 32
        for rank in range(lists.shape[1]):
            seen[node_of(lists[i, rank]) & mask] = stamp | node_of(lists[i, rank])
        for rank in range(lists.shape[1]):
            for second in range(their_lists.shape[1]):
                node = node_of(their_lists[slots[i, rank], second])
                out[count, 0], out[count, 1] = i, node
                count += (seen[node & mask] != stamp | node) & (node != NO_NODE) & (node != first_node + i)
                seen[node & mask] = stamp | node
    return count
