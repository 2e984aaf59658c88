"""Exact neighbours of a sample of nodes, against which effort is tuned and recall is measured."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.grouping import ranges_of
from eigenfold_core.kernels.distances import EUCLIDEAN, exact_squares, measure_cells
from eigenfold_core.kernels.lists import empty_lists, squares_in
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.compare import Rows, compare, compare_with_all

SAMPLE = 512
_ROUNDING = 1.001
_BOUNDED_FROM = 1000  # cells; of fewer, most are near every row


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
        shared = {"nodes": nodes, "queries": queries, "width": width, "form": form}
        bounds = np.full(len(sample), np.inf, np.float32)
        # An object store would have to send every block twice.
        if runner.scratch.is_mapped and len(nodes.cells().centres) >= _BOUNDED_FROM:
            bounds = np.concatenate(runner.map(_bounds_in_own_cells, found.blocks, **shared))
        runner.map(_search_block, found.blocks, bounds=bounds, out=found, **shared)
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


def _bounds_in_own_cells(block: int, nodes: Nodes, queries: Table, width: int, form: int) -> np.ndarray:
    """For the block's share of the sample, a distance within which each has `width` neighbours."""
    (start, stop), ids, starts = nodes.table.span(block), queries.get(0, "nodes"), nodes.cells().starts
    here, starts = slice(*np.searchsorted(ids, [start, stop])), starts[(starts >= start) & (starts <= stop)]
    sample = Rows(queries.get(0, "rows")[here], np.array(ids[here]), empty_lists(len(ids[here]), width))
    probes = np.column_stack([np.arange(len(sample)), ranges_of(starts, sample.nodes)])
    compare(sample, probes, Rows.of_block(nodes.table, block, sample.lists[:0]), starts, form)
    return np.sqrt(squares_in(sample.lists)[:, -1])


def _search_block(
    block: int, nodes: Nodes, queries: Table, width: int, form: int, bounds: np.ndarray, out: Table
) -> None:
    """A cell is skipped where the ball that holds it lies beyond a query's bound."""
    ids, cells = np.array(queries.get(0, "nodes")), nodes.cells()
    sample = Rows(queries.get(0, "rows"), ids, empty_lists(len(ids), width))
    mine, hosts = cells.within(*nodes.table.span(block)), Rows.of_block(nodes.table, block, sample.lists[:0])
    centres, starts = cells.centres[mine.start : mine.stop], cells.starts[mine.start : mine.stop + 1]
    extents, squares = np.zeros(len(mine), np.float32), np.empty((len(mine), len(ids)), np.float32)
    measure_cells(hosts.values, centres, starts - starts[0], extents)
    exact_squares(centres, sample.values, EUCLIDEAN, squares)
    is_possible = np.sqrt(squares) <= _ROUNDING * (np.sqrt(extents)[:, None] + bounds)
    compare_with_all(sample, hosts, starts, form, is_possible)
    out.put(block, lists=sample.lists)
