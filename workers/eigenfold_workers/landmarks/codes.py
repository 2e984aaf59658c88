"""A copy of wide landmarks at one byte a feature, by which the search finds its way."""

import numpy as np

from eigenfold_core.kernels.beam import CODED_FROM, SCALE
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.rows import round_to_grid
from eigenfold_core.projectors import PROJECTOR
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table

CODED_WIDTH = 256  # features; narrower rows cost too little to read


def write_codes(runner: Runner, nodes: Table, radii: Table, draft: Draft) -> None:
    """Unless 256 levels are too few to tell neighbours apart, as on a thin manifold."""
    lows, highs, scales = zip(*runner.map(_extent, nodes.blocks, nodes=nodes, radii=radii), strict=True)
    low = np.min(lows, axis=0)
    step = (np.max(highs, axis=0) - low).max() / np.float32(255)
    if np.median(scales) >= 2 * CODED_FROM * step > 0:
        grid, codes = np.append(low, step), nodes.like("codes")
        runner.map(_encode, nodes.blocks, nodes=nodes, grid=grid, out=codes)
        draft.copy(runner, PROJECTOR, whole=True, codes=Column(codes, "codes"))
        draft.write(PROJECTOR, grid=grid)
        codes.drop()


def _extent(block: int, nodes: Table, radii: Table) -> tuple[np.ndarray, np.ndarray, float]:
    rows = nodes.get(block, "rows")
    return rows.min(axis=0), rows.max(axis=0), float(np.median(radii.get(block, "radii")[:, SCALE]))


def _encode(block: int, nodes: Table, grid: np.ndarray, out: Table) -> None:
    rows = nodes.get(block, "rows")
    codes = np.empty(rows.shape, np.uint8)
    round_to_grid(rows, read_only(grid), codes)
    out.put(block, codes=codes)
