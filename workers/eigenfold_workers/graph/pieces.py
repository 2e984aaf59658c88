"""Connected components of the kernel: which are islands, and which links join the rest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from eigenfold_core.bandwidth import VANISHING
from eigenfold_core.errors import InputError
from eigenfold_core.grouping import distinct, group_by, squares_between
from eigenfold_core.kernels.lists import EMPTY, empty_lists, lists_of, nodes_in, squares_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.compare import Rows, compare_with_all

MAX_LINKED_PIECES = 10_000
_MOST_ON_ISLANDS = 0.1  # of the nodes; where small pieces hold more, they are the data and get linked
_GAP_ROUNDS = 4


@dataclass(frozen=True)
class Pieces:
    """Numbered from the largest down."""

    labels: Table  # piece, for each node
    sizes: np.ndarray
    first_rows: np.ndarray
    entries: np.ndarray  # the first node of each piece within each cell

    def count_linked(self, n_neighbors: int) -> int:
        """How many pieces deserve coordinates of their own. The rest are islands."""
        total = int(self.sizes.sum())
        is_small = self.sizes < max(2 * (n_neighbors + 1), total // 10_000)
        from_here_on = np.cumsum(self.sizes[::-1])[::-1]
        count = max(1, int(np.sum(~is_small | (from_here_on > _MOST_ON_ISLANDS * total))))
        if count > MAX_LINKED_PIECES or np.count_nonzero(self.sizes == 1) > 2 * _MOST_ON_ISLANDS * total:
            raise InputError(
                f"the graph falls apart into {len(self.sizes):,} pieces; "
                "use more neighbors, or a wider or adaptive bandwidth"
            )
        return count


class _Parts(NamedTuple):
    """One block's components, and the pairs of roots that edges to other blocks join."""

    roots: np.ndarray
    sizes: np.ndarray
    first_rows: np.ndarray
    bridges: np.ndarray


def find_pieces(runner: Runner, nodes: Nodes, adjacency: Table, kernel: Table) -> Pieces:
    found = runner.map(_list_parts, adjacency.blocks, nodes=nodes.table, adjacency=adjacency, kernel=kernel)
    parts = _Parts(*map(np.concatenate, zip(*found, strict=True)))
    ends = np.searchsorted(parts.roots, parts.bridges)
    joined = sparse.coo_array((np.ones(len(ends), bool), ends.T), shape=(len(parts.roots),) * 2)
    count, piece = connected_components(joined, directed=False)
    sizes, first_rows = (
        np.bincount(piece, parts.sizes).astype(np.int64),
        np.full(count, np.iinfo(np.int64).max),
    )
    np.minimum.at(first_rows, piece, parts.first_rows)
    order = np.lexsort((first_rows, -sizes))
    by_block = np.split(np.argsort(order)[piece], np.cumsum([len(block.roots) for block in found])[:-1])
    labels = adjacency.like("pieces", durable=True)
    entries = runner.map(_label, adjacency.blocks, by_block, nodes=nodes, kernel=kernel, labels=labels)
    return Pieces(labels, sizes[order], first_rows[order], np.concatenate(entries))


def _list_parts(block: int, nodes: Table, adjacency: Table, kernel: Table) -> _Parts:
    matrix, roots = Adjacency.read(adjacency, block, kernel.get(block, "kernel")), kernel.get(block, "root")
    within = roots - adjacency.starts[block]
    sizes, first_rows = np.bincount(within), np.full(len(roots), np.iinfo(np.int64).max)
    np.minimum.at(first_rows, within, nodes.get(block, "first_row"))
    places, rows, ghosts = matrix.ghost_edges()
    is_strong = matrix.values[places] >= VANISHING
    theirs = kernel.take("root", matrix.ghosts)[ghosts[is_strong]]
    packed = np.unique(roots[rows[is_strong]].astype(np.uint64) << np.uint64(32) | theirs.astype(np.uint64))
    own = np.flatnonzero(sizes)
    return _Parts(roots[own], sizes[own], first_rows[own], packed.view(np.uint32).reshape(-1, 2))


def _label(block: int, piece_of_part: np.ndarray, nodes: Nodes, kernel: Table, labels: Table) -> np.ndarray:
    start, stop = kernel.span(block)
    within = kernel.get(block, "root") - start
    piece = piece_of_part[np.cumsum(within == np.arange(stop - start))[within] - 1]
    labels.put(block, piece=piece.astype(np.int32))
    cell_starts = nodes.cells().starts
    opens = np.diff(piece, prepend=-1) != 0
    opens[cell_starts[(cell_starts >= start) & (cell_starts < stop)] - start] = True
    runs = start + np.flatnonzero(opens)
    cell = np.searchsorted(cell_starts, runs, side="right")
    return np.sort(runs[np.unique(cell << 32 | piece[runs - start], return_index=True)[1]])


def shortest_links(
    runner: Runner, nodes: Table, pieces: Pieces, count: int, form: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of nodes that join the first `count` pieces into a tree, and their distances.

    A minimum spanning tree on the entries says which pieces to join. Then each end of a link moves
    in turn to the node of its piece that is nearest to the other end.
    """
    piece = pieces.labels.take("piece", pieces.entries)
    entries, piece = pieces.entries[piece < count], piece[piece < count]
    tree = _spanning_tree(nodes.take("rows", entries), piece, count)
    links, targets, queries = entries[tree], piece[tree], nodes.like("link-ends")
    for turn in range(_GAP_ROUNDS):
        moving = turn % 2
        queries.put(turn, rows=nodes.take("rows", links[:, 1 - moving]), pieces=targets[:, moving])
        shared = {
            "nodes": nodes,
            "labels": pieces.labels,
            "queries": queries,
            "turn": turn,
            "form": form,
        }
        nearest = np.min(runner.map(_nearest_in_piece, nodes.blocks, **shared), axis=0)
        links[:, moving] = nodes_in(nearest)
    queries.drop()
    return links, np.sqrt(squares_in(nearest))


def _spanning_tree(rows: np.ndarray, piece: np.ndarray, count: int) -> np.ndarray:
    """Prim's algorithm, taking in a whole piece at each step. Returns pairs of row numbers."""
    order, starts = group_by(piece, count)
    gap, source, is_outside = (
        np.full(len(rows), np.inf),
        np.zeros(len(rows), np.int64),
        np.ones(len(rows), bool),
    )
    tree, newest = [], 0
    for _ in range(count - 1):
        members = order[starts[newest] : starts[newest + 1]]
        is_outside[members], gap[members] = False, np.inf
        for some in np.array_split(members, 1 + len(members) * len(rows) // (1 << 22)):
            squares = squares_between(rows, rows[some])
            closer = is_outside & (squares.min(axis=1) < gap)
            gap[closer], source[closer] = squares[closer].min(axis=1), some[squares[closer].argmin(axis=1)]
        reached = int(gap.argmin())
        tree.append((source[reached], reached))
        newest = piece[reached]
    return np.array(tree)


def _nearest_in_piece(
    block: int, nodes: Table, labels: Table, queries: Table, turn: int, form: int
) -> np.ndarray:
    """For each query, the key of the block's nearest node in the piece that the query names."""
    wanted, here = queries.get(turn, "pieces"), labels.get(block, "piece")
    order, starts = group_by(here, max(here.max(), wanted.max()) + 1)
    rows, points, nearest = nodes.get(block, "rows"), queries.get(turn, "rows"), np.full(len(wanted), EMPTY)
    for piece in wanted[distinct(wanted)[0]]:
        members, asking = order[starts[piece] : starts[piece + 1]], np.flatnonzero(wanted == piece)
        if len(members):
            visitors = Rows(points[asking], np.full(len(asking), -1), empty_lists(len(asking), 1))
            cell_starts = np.append(np.arange(0, len(members), 256), len(members))
            compare_with_all(visitors, Rows(rows[members], members, visitors.lists[:0]), cell_starts, form)
            found = visitors.lists[:, 0]
            nearest[asking] = lists_of(squares_in(found), nodes.starts[block] + members[nodes_in(found)])
    return nearest
