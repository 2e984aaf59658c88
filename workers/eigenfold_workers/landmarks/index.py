"""The search index over the landmarks, and the two measurements that tune it."""

import math

import numpy as np

from eigenfold_core.kernels.lists import nodes_in
from eigenfold_core.manifest import NystromRecord
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.projectors.nystrom import LandmarkIndex
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency
from eigenfold_workers.landmarks.choice import Chosen

NOVEL_SHARE = 0.01
_EXACT_UP_TO = 4096  # landmarks, if they also hold no more than _EXACT_VALUES
_EXACT_VALUES = 1 << 18
_CALIBRATION_ROWS = 2048


def write_index(runner: Runner, chosen: Chosen, draft: Draft) -> None:
    table, cells = chosen.walk.table, chosen.nodes.cells()
    n_edges = [
        int(table.get(block, "indptr", table.span(block)[1] - table.starts[block])[0])
        for block in table.blocks
    ]
    index = table.like("index")
    runner.map(_index_block, table.blocks, np.cumsum([0, *n_edges[:-1]]), table=table, out=index)
    draft.copy(
        runner,
        PROJECTOR,
        whole=True,
        rows=Column(chosen.nodes.table, "rows"),
        edges=Column(index, "edges", sum(n_edges)),
        edge_starts=Column(index, "edge_starts", table.size + 1),
        radii=Column(index, "radii"),
    )
    index.drop()
    entries = table.get(0, "entries")
    entry_starts = np.searchsorted(entries, cells.starts[cells.region_starts])
    draft.write(
        PROJECTOR, regions=cells.regions, entry_starts=entry_starts, entries=entries.astype(np.uint32)
    )


def _index_block(block: int, first_edge: int, table: Table, out: Table) -> None:
    matrix = Adjacency.read(table, block, "kernel")
    edges = matrix.nodes(table.starts[block]).astype(np.uint32).take(matrix.columns)
    radii = np.column_stack([table.get(block, "radii"), table.get(block, "weight")])
    out.put(block, edges=edges, edge_starts=first_edge + matrix.indptr[block > 0 :], radii=radii)


def tune_search(
    chosen: Chosen, draft: Draft, settings: ModelSettings, bandwidth: float | None
) -> NystromRecord:
    """Find the narrowest beam that meets the recall, and the novelty threshold.

    Both come from landmarks that are searched for as if they were not there.
    """
    arrays, k = draft.read(PROJECTOR), chosen.graph.k
    rows, no_values = arrays["rows"], np.empty((len(arrays["rows"]), 0), np.float32)
    record = NystromRecord(novelty_threshold=1, n_neighbors=k, bandwidth=bandwidth or 0, beam=0)
    if len(rows) > 16 * k and (len(rows) > _EXACT_UP_TO or rows.size > _EXACT_VALUES):
        sample, nearest = (
            np.array(chosen.graph.truth.get(0, "nodes")),
            nodes_in(chosen.graph.truth.get(0, "lists"))[:, :k],
        )
        for step in range(8):
            record = record.model_copy(update={"beam": math.ceil((k + 3) * 1.5**step)})
            found = LandmarkIndex(record, arrays, settings.metric).average(
                rows[sample], no_values, sample, 8 * k + 64
            )
            recall = np.mean(
                [np.isin(true, got).mean() for true, got in zip(nearest, found.chosen, strict=True)]
            )
            if recall >= min(settings.recall, 0.995) + 0.005:
                break
    sample = np.linspace(0, len(rows) - 1, min(_CALIBRATION_ROWS, len(rows))).astype(np.int64)
    remoteness = (
        LandmarkIndex(record, arrays, settings.metric).average(rows[sample], no_values, sample).remoteness
    )
    threshold = max(float(np.quantile(remoteness, 1 - NOVEL_SHARE)) * (1 + 1e-4), 1e-12)  # ties are not novel
    return record.model_copy(update={"novelty_threshold": threshold})
