"""Choosing and writing the landmarks' codes: the shortest that still tell neighbours apart."""

import math

import numpy as np

from eigenfold_core.kernels.beam import OUTER, SCALE
from eigenfold_core.kernels.codes import LINE, LONGEST, MIDDLE, REACH, STEP, encode, find_extent
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.lists import nodes_in
from eigenfold_core.manifest import CodeRecord
from eigenfold_core.projectors import PROJECTOR
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.landmarks.choice import Chosen

_LEAST_WIDTH = 40  # features; narrower rows cost little more to read than a code
_SAMPLED_VALUES = 1 << 17
_DEVIATIONS = 4  # of a coded distance, in the margin
_LEAST_MARGINS = 8  # in a distance that codes can guide a search to


def write_codes(runner: Runner, chosen: Chosen, draft: Draft) -> CodeRecord:
    """There are none where even 256 levels are too rough, as on a thin manifold."""
    nodes, width, truth = chosen.nodes.table, chosen.nodes.n_features, chosen.graph.truth
    if width < _LEAST_WIDTH:
        return CodeRecord()
    lows, highs = zip(*runner.map(_extent, nodes.blocks, nodes=nodes), strict=True)
    low, high = np.min(lows, axis=0), np.max(highs, axis=0)
    some = slice(None, None, 1 + len(truth.get(0, "nodes")) * width // _SAMPLED_VALUES)
    sample, others = truth.get(0, "nodes")[some], nodes_in(truth.get(0, "lists"))[some, chosen.graph.k - 1]
    rows, neighbors = np.split(nodes.take("rows", np.concatenate([sample, others])), 2)
    scale, outer = chosen.walk.table.take("radii", sample).T[[SCALE, OUTER]]
    spans = (high - low).astype(np.float64)
    for per_byte in (2, 1) if width > LINE else (1,):
        half = 8 if per_byte == 2 else 128
        # Each leaves as much room again for queries outside the grid.
        steps = spans / (2 * half - 1)
        unit = float(max(2 * np.linalg.norm(spans) / LONGEST, steps.max() * math.sqrt(2 * half / LONGEST)))
        steps = np.maximum(steps / unit, 1)
        margin, rounding = _roughness(rows, neighbors, low, unit * steps, unit)
        coded_from = math.sqrt(2 * rounding + (_LEAST_MARGINS * margin) ** 2)
        fits = 2 * half * np.linalg.norm(steps) <= LONGEST
        # Past the first bound, too many rows would be measured again; past the second, too many searches.
        if fits and margin <= np.median(outer - scale) and coded_from <= np.quantile(outer, 0.25):
            break
    else:
        return CodeRecord()

    code_bytes, out = LINE * math.ceil(width / per_byte / LINE), nodes.like("codes")
    grid = np.zeros((2, per_byte * code_bytes), np.float32)
    grid[MIDDLE, :width], grid[STEP, :width] = low + half * unit * steps, steps
    shared = {"grid": grid, "unit": unit, "code_bytes": code_bytes, "margin": margin}
    runner.map(_encode, nodes.blocks, nodes=nodes, radii=chosen.walk.table, out=out, **shared)
    draft.copy(
        runner, PROJECTOR, whole=True, coded_rows=Column(out, "codes"), code_sizes=Column(out, "sizes")
    )
    draft.write(PROJECTOR, code_grid=grid)
    out.drop()
    return CodeRecord(unit=unit, margin=margin, coded_from=coded_from)


def _roughness(
    rows: np.ndarray, neighbors: np.ndarray, low: np.ndarray, step: np.ndarray, unit: float
) -> tuple[float, float]:
    """A coded square is d² + 2 d a, where the rounding has a along the line.

    Returns bounds on a and on the rounding's square.
    """
    rounding, lines = np.rint((rows - low) / step) * step + low - rows, rows - neighbors
    along = (rounding * lines).sum(axis=1) / np.maximum(np.linalg.norm(lines, axis=1), unit)
    of_query = unit**2 / 12  # it is rounded to whole units or finer
    variance, square = (
        np.mean(along**2) + of_query,
        np.square(rounding).sum(axis=1).max() + len(low) * of_query,
    )
    return _DEVIATIONS * math.sqrt(variance), float(square)


def _extent(block: int, nodes: Table) -> tuple[np.ndarray, np.ndarray]:
    rows = nodes.get(block, "rows")
    lows, highs = np.array(rows[0]), np.array(rows[0])
    find_extent(rows, lows, highs)
    return lows, highs


def _encode(
    block: int,
    nodes: Table,
    radii: Table,
    grid: np.ndarray,
    unit: float,
    code_bytes: int,
    margin: float,
    out: Table,
) -> None:
    rows = nodes.get(block, "rows")
    codes, sizes = np.zeros((len(rows), code_bytes), np.uint8), np.zeros((len(rows), 2), np.float32)
    encode(rows, read_only(grid), unit, codes, sizes)
    sizes[:, REACH] = (radii.get(block, "radii")[:, OUTER] + margin) ** 2 + rows.shape[1] * unit**2 / 12
    out.put(block, codes=codes, sizes=sizes)
