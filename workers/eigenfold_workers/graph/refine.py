"""One refinement: each row is compared with its neighbours' neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from eigenfold_core.grouping import distinct, group_by
from eigenfold_core.kernels.candidates import list_second_neighbors
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import improve_with_pairs
from eigenfold_core.kernels.lists import EMPTY, NO_NODE, nodes_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.truth import Truth

_FOLLOWED = 24  # of each neighbour's own neighbours
_BYTES_PER_PAIR = 48
_MOST_FETCHED_BLOCKS = 8


def is_affordable(nodes: Table) -> bool:
    """Each block reads rows of all others, which from an object store means fetching them whole."""
    return nodes.scratch.is_mapped or len(nodes.blocks) <= _MOST_FETCHED_BLOCKS


def mend(runner: Runner, nodes: Table, lists: Table, form: int, least_left: float, through: int) -> Table:
    """Only rows with gaps look, if this share of their lists is left. `lists` is dropped."""
    return _Refinement(nodes, lists, form, through, least_left).run(runner)


def refine(runner: Runner, nodes: Table, lists: Table, form: int, truth: Truth, k: int, aim: float) -> Table:
    """Through as few neighbours as bring the sample's recall to `aim`, or else all. `lists` is dropped."""
    refinement = _Refinement(nodes, lists, form, lists.get(0, "lists", 0, 0).shape[1])
    if nodes.scratch.is_mapped:  # else each trial would fetch all rows
        trials = [replace(refinement, through=1 + refinement.through * fifths // 5) for fifths in range(1, 5)]
        found = runner.map(_try_on_sample, trials, sample=truth.nodes)
        enough = [trial for trial, got in zip(trials, found, strict=True) if truth.recall(got, k)[0] >= aim]
        refinement = enough[0] if enough else refinement
    return refinement.run(runner)


@dataclass(frozen=True)
class _Refinement:
    nodes: Table
    lists: Table
    form: int
    through: int  # of a row's nearest neighbours
    least_left: float | None = None  # by default every row looks

    def run(self, runner: Runner) -> Table:
        refined, pairs = self.lists.like("lists"), runner.budget.rows_within(2 * _BYTES_PER_PAIR)
        if runner.scratch.is_mapped:
            pairs = min(pairs, len(self.nodes.blocks) << 18, 1 << 22)  # more at once only saves downloads
        runner.map(self._refine_block, self.nodes.blocks, most=pairs, out=refined)
        self.lists.drop()
        return refined

    def improve(self, own: np.ndarray, queries: np.ndarray, lists: np.ndarray) -> None:
        """The lists of the nodes `own`, in place."""
        nodes, near = self.nodes, nodes_in(lists)[:, : self.through]
        near = np.where(near == NO_NODE, own[:, None], near).ravel()
        firsts, slots = distinct(near)
        theirs = np.ascontiguousarray(self.lists.take("lists", near[firsts])[:, :_FOLLOWED])
        pairs, seen = np.empty((len(near) * theirs.shape[1] + 1, 2), np.uint32), np.zeros(4096, np.int64)
        pairs = pairs[: list_second_neighbors(lists, own, slots.reshape(len(own), -1), theirs, seen, pairs)]
        for there, targets, first in _by_block(pairs, nodes):
            improve_with_pairs(read_only(queries), lists, there, targets, first, self.form)

    def _refine_block(self, block: int, most: int, out: Table) -> None:
        rows, improved = self.nodes.get(block, "rows"), np.array(self.lists.get(block, "lists"))
        asking, width = np.arange(len(rows)), improved.shape[1]
        if self.least_left:
            asking = np.flatnonzero(
                (improved[:, -1] == EMPTY) & (improved[:, int(self.least_left * width)] != EMPTY)
            )
        step = max(1, most // (self.through * min(width, _FOLLOWED)))
        for start in range(0, len(asking), step):
            some = asking[start : start + step]
            part = improved[some]
            self.improve(self.nodes.starts[block] + some, rows[some], part)
            improved[some] = part
        out.put(block, lists=improved)


def _by_block(pairs: np.ndarray, nodes: Table) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Pairs (row, node) whose nodes lie together, with the rows of those nodes and the first one's number."""
    if "rows" in nodes.joined:
        yield pairs, nodes.as_one_block().get(0, "rows"), 0
        return
    order, cuts = group_by(nodes.block_of(pairs[:, 1]), len(nodes.blocks))
    for block in np.flatnonzero(np.diff(cuts)).tolist():
        there = pairs.take(order[cuts[block] : cuts[block + 1]], axis=0)
        yield there, nodes.get(block, "rows"), nodes.starts[block]


def _try_on_sample(trial: _Refinement, sample: np.ndarray) -> np.ndarray:
    lists = trial.lists.take("lists", sample)
    trial.improve(np.array(sample), trial.nodes.take("rows", sample), lists)
    return lists
