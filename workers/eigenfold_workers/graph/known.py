"""Neighbours that need no search: those in a previous version, or in the graph that a subset is from."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.arrays import StoredArray
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.lists import NO_NODE, close_gaps, empty_lists, nodes_in, renumber
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table


@dataclass(frozen=True)
class KnownLists:
    """The lists of earlier nodes. Each of today's has one of those as its `origin`, or else -1."""

    earlier: StoredArray | Table
    width: int
    renumbered: Table
    least_left: float  # the share of a list from which it is mended, rather than searched for again
    through: int  # so many of those left lend their own neighbours

    def lists(self, block: int, nodes: Table, width: int) -> np.ndarray:
        """The block's lists as far as they still hold. New rows' are empty, and gaps come last."""
        origin, (start, stop) = nodes.get(block, "origin"), self.renumbered.span(block)
        if start == stop:
            return empty_lists(len(origin), width)
        source, lists = self.earlier, np.empty((len(origin), self.width), np.uint64)
        old = source.get(block, "lists") if isinstance(source, Table) else source.read(start, stop)
        beyond = renumber(read_only(old), origin, start, self.renumbered.get(block, "node"), lists)
        neighbors = nodes_in(lists.reshape(-1))
        neighbors[beyond] = self.renumbered.take("node", neighbors[beyond])
        close_gaps(lists)
        if width <= self.width:
            return np.ascontiguousarray(lists[:, :width])
        return np.hstack([lists, empty_lists(len(lists), width - self.width)])


def todays_nodes(runner: Runner, nodes: Table, starts: np.ndarray | list[int]) -> Table:
    """The `node` for each earlier one, or NO_NODE. The origins of block b are from starts[b] to the next."""
    renumbered = runner.scratch.table("renumbered", starts, durable=True)
    runner.map(_invert_origins, nodes.blocks, nodes=nodes, out=renumbered)
    return renumbered


def _invert_origins(block: int, nodes: Table, out: Table) -> None:
    origin, (start, stop) = nodes.get(block, "origin"), out.span(block)
    kept = np.flatnonzero(origin >= 0)
    today = np.full(stop - start, NO_NODE, np.uint32)
    today[origin[kept] - start] = nodes.starts[block] + kept
    out.put(block, node=today)
