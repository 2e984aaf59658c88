"""Exact neighbours of a sample of nodes, against which effort is tuned and recall is measured."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.kernels.lists import empty_lists, squares_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.compare import Rows, compare_with_all

SAMPLE = 512


@dataclass(frozen=True)
class Truth:
    nodes: np.ndarray  # sorted
    lists: np.ndarray

    @classmethod
    def search(cls, runner: Runner, nodes: Nodes, width: int, form: int, seed: int) -> "Truth":
        sample = np.sort(
            np.random.default_rng(seed).choice(len(nodes), min(SAMPLE, len(nodes)), replace=False)
        )
        queries = runner.scratch.table("sample")
        queries.put(0, rows=nodes.table.take("rows", sample), nodes=sample)
        found, best = nodes.table.like("found"), empty_lists(len(sample), width)
        runner.map(
            _search_block, found.blocks, nodes=nodes, queries=queries, width=width, form=form, out=found
        )
        for block in found.blocks:
            best = np.sort(np.hstack([best, found.get(block, "lists")]), axis=1)[:, :width]
        queries.drop()
        found.drop()
        return cls(sample, best)

    @property
    def distances(self) -> np.ndarray:
        return np.sqrt(squares_in(self.lists))

    def recall(self, lists: np.ndarray, k: int) -> tuple[float, float]:
        """The share of the k nearest that `lists` hold, and its standard error. Ties count as found."""
        found = (squares_in(lists)[:, :k] <= squares_in(self.lists)[:, k - 1 : k] * (1 + 1e-5)).mean(axis=1)
        return float(found.mean()), float(found.std() / np.sqrt(len(found)))


def _search_block(block: int, nodes: Nodes, queries: Table, width: int, form: int, out: Table) -> None:
    ids, cells = np.array(queries.get(0, "nodes")), nodes.cells()
    sample = Rows(queries.get(0, "rows"), ids, empty_lists(len(ids), width))
    mine = cells.within(*nodes.table.span(block))
    hosts = Rows.of_block(nodes.table, block, sample.lists[:0])
    compare_with_all(sample, hosts, cells.starts[mine.start : mine.stop + 1], form)
    out.put(block, lists=sample.lists)
