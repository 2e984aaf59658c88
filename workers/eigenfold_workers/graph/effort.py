"""How hard to search, read off the sample's true neighbours before any searching is done.

A row probes a cell when the plane that bisects the two cells' centres is within `reach` times the
row's radius in its own cell. A pair is found if either row probes the other's cell, so each true
pair has a least reach that finds it, and the reach for a given recall is a quantile of those.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from eigenfold_core.grouping import ranges_of, squares_between
from eigenfold_core.kernels.lists import nodes_in
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Cells
from eigenfold_workers.graph.truth import Truth

MISSES_AIMED_AT = 0.65  # of those allowed: room for the sample's error
_ALWAYS_COMPARED = 100_000  # values; so few cost little, and make the graph of a thin manifold exact
_REFINEMENT_GAIN = 3  # one refinement leaves at most about a third of the misses
_REFINEMENT_COST = 10  # per neighbour's neighbour, in rows compared through a cell
_PAIRS_USED = 16  # per sampled row


@dataclass(frozen=True)
class Effort:
    reach: float
    shortlist: int  # a row considers this many cells, the nearest to its own
    probes: float  # expected cells per row
    blocks: float  # expected other blocks per row

    @classmethod
    def exhaustive(cls, n_cells: int, n_blocks: int) -> "Effort":
        return cls(math.inf, n_cells, n_cells, n_blocks)

    def doubled(self, n_cells: int) -> "Effort":
        shortlist = min(2 * self.shortlist, n_cells)
        return replace(
            self, reach=1.5 * self.reach, shortlist=shortlist, probes=4 * self.probes, blocks=2 * self.blocks
        )


def choose_effort(
    truth: Truth,
    nodes: Table,
    radii: Table,
    cells: Cells,
    k: int,
    recall: float,
    *,
    mutual: bool,
    may_refine: bool,
) -> Effort:
    """`mutual` says whether both rows of a pair will probe, or only the sampled one."""
    ranks = np.unique(np.linspace(0, k - 1, _PAIRS_USED).round().astype(int))
    near = nodes_in(truth.lists)[:, ranks].astype(np.int64)
    own, theirs = (ranges_of(cells.starts, ids) for ids in (truth.nodes, near))
    rows, radius = nodes.take("rows", truth.nodes), radii.take("radius", truth.nodes)
    block_of_cell, sizes = nodes.block_of(cells.starts[:-1]), np.diff(cells.starts)

    needed, places = np.empty(near.shape), np.empty(near.shape)
    nearest: list[np.ndarray] = []
    step = max(1, (1 << 20) // len(sizes))
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        gaps = np.maximum(squares_between(cells.centres[own[part]], cells.centres), 0)
        squares = squares_between(rows[part], cells.centres)
        mine = own[part, None]
        reaches = _reach(squares - np.take_along_axis(squares, mine, 1), gaps, radius[part, None])
        np.put_along_axis(reaches, mine, -np.inf, 1)
        needed[part] = np.take_along_axis(reaches, theirs[part], 1)
        to_theirs = np.take_along_axis(gaps, theirs[part], 1)
        places[part] = [np.searchsorted(*pair) for pair in zip(np.sort(gaps, axis=1), to_theirs, strict=True)]
        if len(nearest) * step < 128:  # enough rows to estimate the cost
            nearest.append(reaches[:128])
    if mutual:
        needed = np.minimum(needed, _reach_back(near, own, theirs, nodes, radii, cells))
    costs = np.concatenate(nearest)

    def reach_for(misses: float) -> float:
        return max(float(np.quantile(needed, 1 - min(misses, 0.5), method="higher")), 1e-3)

    def compared(reach: float) -> float:
        return float(((costs <= reach) @ sizes.astype(np.float32)).mean())

    misses = (1 - recall) * MISSES_AIMED_AT
    reach, before_refining = reach_for(0.9 * misses), reach_for(_REFINEMENT_GAIN * misses)
    if may_refine and compared(before_refining) + _REFINEMENT_COST * k * k < compared(reach):
        reach, misses = before_refining, _REFINEMENT_GAIN * misses
    while reach < 1 and compared(1.25 * reach) <= min(_ALWAYS_COMPARED / rows.shape[1], 4096):
        reach = max(1.25 * reach, 0.05)
    probed = costs <= reach
    shortlist = int(np.quantile(places, 1 - 0.1 * misses, method="higher")) + 16 + int((sizes <= k).sum())
    # The few rows that a shortlist fails, it fails badly; a longer one is cheap where all rows share it.
    shortlist = max(shortlist, min((4 if mutual else 2) * shortlist, int(compared(reach) / 4)))
    blocks = np.mean([len(np.unique(block_of_cell[row])) - 1 for row in probed])
    return Effort(reach, min(shortlist, len(sizes)), float(probed.sum(axis=1).mean()), float(blocks))


def _reach(excess: np.ndarray, gap_squares: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Distance to a bisecting plane over the radius, from how much farther the other centre is, squared."""
    with np.errstate(over="ignore"):
        return excess / np.maximum(2 * np.sqrt(gap_squares), 1e-20) / radius


def _reach_back(
    near: np.ndarray, own: np.ndarray, theirs: np.ndarray, nodes: Table, radii: Table, cells: Cells
) -> np.ndarray:
    """The reach at which each true neighbour probes the sampled row's cell."""
    reaches = np.empty(near.shape)
    step = max(1, (1 << 21) // (near.shape[1] * cells.centres.shape[1]))
    for part in (slice(start, start + step) for start in range(0, len(near), step)):
        ids = near[part]
        rows = nodes.take("rows", ids.ravel()).reshape(*ids.shape, -1)
        home, target = cells.centres[theirs[part]], cells.centres[own[part], None]
        to_target, to_home, gap = (
            np.einsum("ijf,ijf->ij", v, v) for v in (rows - target, rows - home, home - target)
        )
        reaches[part] = _reach(to_target - to_home, gap, radii.take("radius", ids.ravel()).reshape(ids.shape))
    return reaches
