"""Comparing rows with cells: the step that every part of the neighbour search shares."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.grouping import group_by, means_by_label, starts_of
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import visit_cells
from eigenfold_core.kernels.tiles import workspace
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Cells


@dataclass(frozen=True)
class Rows:
    """Rows with their node ids and their neighbour lists, which a comparison improves in place."""

    values: np.ndarray
    nodes: np.ndarray
    lists: np.ndarray

    @classmethod
    def of_block(cls, nodes: Table, block: int, lists: np.ndarray) -> "Rows":
        return cls(nodes.get(block, "rows"), np.arange(*nodes.span(block)), lists)

    def __len__(self) -> int:
        return len(self.nodes)


def compare(visitors: Rows, probes: np.ndarray, hosts: Rows, cell_starts: np.ndarray, form: int) -> None:
    """For each probe (visitor, cell), compare the visitor with the hosts in that cell.

    `cell_starts` are node ids. The hosts' lists are improved too, unless they have no rows.
    """
    order, visitor_starts = group_by(probes[:, 1], len(cell_starts) - 1)
    visit_cells(
        read_only(visitors.values),
        visitors.nodes,
        visitors.lists,
        probes[:, 0].take(order).astype(np.int64),
        visitor_starts,
        read_only(hosts.values),
        int(cell_starts[0]),
        hosts.lists,
        cell_starts - cell_starts[0],
        form,
        workspace(int(np.diff(cell_starts).max()), hosts.values.shape[1], rounded=True),
    )


def compare_with_all(
    visitors: Rows, hosts: Rows, cell_starts: np.ndarray, form: int, only: np.ndarray | None = None
) -> None:
    """An exact search of the hosts, whose own lists are left alone. `only` is a mask of (cell, visitor)."""
    step = max(1, (1 << 20) // len(visitors))
    for first in range(0, len(cell_starts) - 1, step):
        starts = cell_starts[first : first + step + 1]
        part = slice(*starts[[0, -1]] - cell_starts[0])
        is_probed = np.ones((len(starts) - 1, len(visitors)), bool) if only is None else only[first:][:step]
        some = Rows(hosts.values[part], hosts.nodes[part], visitors.lists[:0])
        compare(visitors, np.argwhere(is_probed)[:, ::-1], some, starts, form)


def merged(cells: Cells, least: int) -> Cells:
    """The cells, with small ones joined to the next in their region until each has `least` rows."""
    sizes = np.diff(cells.starts)
    opens = np.zeros(len(sizes), bool)
    for first, last in zip(cells.region_starts[:-1], cells.region_starts[1:], strict=True):
        opened = -np.inf
        for cell in range(first, last):
            start = cells.starts[cell]
            if cell == first or min(start - opened, cells.starts[last] - start) >= least:
                opens[cell], opened = True, start
    labels = np.cumsum(opens) - 1
    sums, counts = means_by_label(cells.centres * sizes[:, None].astype(np.float32), labels)
    totals = np.bincount(labels, sizes).astype(np.int64)
    centres = (sums * (counts / totals)[:, None]).astype(np.float32)
    starts = np.append(cells.starts[:-1][opens], cells.starts[-1])
    return Cells(cells.regions, starts_of(opens)[cells.region_starts], centres, starts)
