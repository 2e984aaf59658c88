"""Shortest paths over the blocked graph, from a few sources to every node.

Each block runs Dijkstra's algorithm on its own rows, entered from its ghosts. Rounds repeat until
no block changes, and a block starts only from the ghosts that bring an improvement.
"""

import numpy as np

from eigenfold_core.kernels.paths import shorten
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency

_SOURCES_AT_ONCE = 128


def geodesics(runner: Runner, adjacency: Table, sources: np.ndarray) -> list[Table]:
    """For each batch of sources, the column `distances`: (nodes, batch), infinite where there is no path."""
    batches = np.array_split(sources, -(-len(sources) // _SOURCES_AT_ONCE))
    if len(adjacency.blocks) == 1:  # then the batches are the only tasks that can run side by side
        tables = [adjacency.like("geodesics") for _ in batches]
        runner.map(_shorten_block, [0] * len(batches), batches, tables, adjacency=adjacency, known=None)
        return tables
    return [_in_rounds(runner, adjacency, batch) for batch in batches]


def _in_rounds(runner: Runner, adjacency: Table, sources: np.ndarray) -> Table:
    known, changed = None, [True]
    while any(changed):
        out = adjacency.like("geodesics")
        changed = runner.map(
            _shorten_block, adjacency.blocks, sources=sources, out=out, adjacency=adjacency, known=known
        )
        log.info("paths shortened in %d of %d blocks", sum(changed), len(changed))
        if known:
            known.drop()
        known = out
    return out


def _shorten_block(
    block: int, sources: np.ndarray, out: Table, adjacency: Table, known: Table | None
) -> bool:
    matrix = Adjacency.read(adjacency, block, "lengths")
    if known:
        places, entrances, ghosts = matrix.ghost_edges()
        distances = np.ascontiguousarray(known.get(block, "distances").T)
        theirs, lengths = (
            np.ascontiguousarray(known.take("distances", matrix.ghosts).T),
            matrix.values[places],
        )
    else:
        distances = np.full((len(sources), len(matrix)), np.inf, np.float32)
    heap, has_changed = np.empty(len(matrix.columns) + 2, np.uint64), False  # an edge adds one key at most
    for number, source in enumerate(sources - adjacency.starts[block]):
        if known:
            offers = theirs[number][ghosts] + lengths
        else:
            entrances = np.array([source] if 0 <= source < len(matrix) else [], np.int64)
            offers = np.zeros(len(entrances), np.float32)
        has_changed |= shorten(*matrix.csr, entrances, offers, heap, distances[number])
    out.put(block, distances=distances.T)
    return has_changed
