"""One refinement: each row is compared with its neighbours' neighbours."""

import numpy as np

from eigenfold_core.grouping import distinct, group_by
from eigenfold_core.kernels.candidates import list_second_neighbors
from eigenfold_core.kernels.distances import improve_with_pairs
from eigenfold_core.kernels.lists import NO_NODE, nodes_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table

_FOLLOWED = 24  # of each neighbour's own neighbours
_BYTES_PER_PAIR = 48


def refine(runner: Runner, nodes: Table, lists: Table, manhattan: bool) -> Table:
    """Better lists, in a new table. `lists` is dropped."""
    refined = lists.like("lists")
    pairs = runner.budget.rows_within(2 * _BYTES_PER_PAIR)
    if runner.scratch.is_mapped:
        pairs = min(pairs, 1 << 22)  # more at once only saves downloads
    runner.map(
        _refine_block, nodes.blocks, nodes=nodes, lists=lists, manhattan=manhattan, most=pairs, out=refined
    )
    lists.drop()
    return refined


def _refine_block(block: int, nodes: Table, lists: Table, manhattan: bool, most: int, out: Table) -> None:
    rows, improved = nodes.get(block, "rows"), np.array(lists.get(block, "lists"))
    per_row = improved.shape[1] * min(improved.shape[1], _FOLLOWED)
    step = max(1, most // per_row)
    for start in range(0, len(rows), step):
        part, first_node = improved[start : start + step], nodes.starts[block] + start
        near = nodes_in(part).ravel()
        near = np.where(near == NO_NODE, np.uint32(first_node), near)
        firsts, slots = distinct(near)
        theirs = np.ascontiguousarray(lists.take("lists", near[firsts])[:, :_FOLLOWED])
        pairs = np.empty((len(part) * per_row + 1, 2), np.uint32)
        seen = np.zeros(4096, np.int64)
        pairs = pairs[
            : list_second_neighbors(part, first_node, slots.reshape(part.shape), theirs, seen, pairs)
        ]
        order, cuts = group_by(nodes.block_of(pairs[:, 1]), len(nodes.blocks))
        for other in np.flatnonzero(np.diff(cuts)).tolist():
            theirs = pairs.take(order[cuts[other] : cuts[other + 1]], axis=0)
            improve_with_pairs(
                rows[start:], part, theirs, nodes.get(other, "rows"), nodes.starts[other], manhattan
            )
    out.put(block, lists=improved)
