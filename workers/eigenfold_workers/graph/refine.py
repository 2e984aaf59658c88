"""One refinement: each row is compared with its neighbours' neighbours."""

import numpy as np

from eigenfold_core.grouping import distinct, group_by
from eigenfold_core.kernels.candidates import list_second_neighbors
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import improve_with_pairs
from eigenfold_core.kernels.lists import EMPTY, NO_NODE, nodes_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table

_FOLLOWED = 24  # of each neighbour's own neighbours
_THROUGH_FOR_GAPS = 3
_BYTES_PER_PAIR = 48
_MOST_FETCHED_BLOCKS = 8


def is_affordable(nodes: Table) -> bool:
    """Each block reads rows of all others, which from an object store means fetching them whole."""
    return nodes.scratch.is_mapped or len(nodes.blocks) <= _MOST_FETCHED_BLOCKS


def refine(runner: Runner, nodes: Table, lists: Table, form: int, gaps_only: bool = False) -> Table:
    """Better lists, in a new table. `lists` is dropped.

    With `gaps_only`, only the rows that have lost a few neighbours look, through their nearest few.
    """
    refined = lists.like("lists")
    pairs = runner.budget.rows_within(2 * _BYTES_PER_PAIR)
    if runner.scratch.is_mapped:
        pairs = min(pairs, 1 << 22)  # more at once only saves downloads
    runner.map(
        _refine_block,
        nodes.blocks,
        nodes=nodes,
        lists=lists,
        form=form,
        gaps_only=gaps_only,
        most=pairs,
        out=refined,
    )
    lists.drop()
    return refined


def _refine_block(
    block: int, nodes: Table, lists: Table, form: int, gaps_only: bool, most: int, out: Table
) -> None:
    rows, improved = nodes.get(block, "rows"), np.array(lists.get(block, "lists"))
    asking, through = np.arange(len(rows)), improved.shape[1]
    if gaps_only:
        has_few_gaps = (improved[:, -1] == EMPTY) & (improved[:, 3 * through // 4] != EMPTY)
        asking, through = np.flatnonzero(has_few_gaps), min(through, _THROUGH_FOR_GAPS)
    per_row = through * min(improved.shape[1], _FOLLOWED)
    step = max(1, most // per_row)
    for start in range(0, len(asking), step):
        some = asking[start : start + step]
        part, own, queries = improved[some], nodes.starts[block] + some, read_only(rows[some])
        near = nodes_in(part)[:, :through]
        near = np.where(near == NO_NODE, own[:, None], near).ravel()
        firsts, slots = distinct(near)
        theirs = np.ascontiguousarray(lists.take("lists", near[firsts])[:, :_FOLLOWED])
        pairs, seen = np.empty((len(some) * per_row + 1, 2), np.uint32), np.zeros(4096, np.int64)
        pairs = pairs[: list_second_neighbors(part, own, slots.reshape(len(some), -1), theirs, seen, pairs)]
        order, cuts = group_by(nodes.block_of(pairs[:, 1]), len(nodes.blocks))
        for other in np.flatnonzero(np.diff(cuts)).tolist():
            theirs = pairs.take(order[cuts[other] : cuts[other + 1]], axis=0)
            improve_with_pairs(queries, part, theirs, nodes.get(other, "rows"), nodes.starts[other], form)
        improved[some] = part
    out.put(block, lists=improved)
