"""The search index over the landmarks, and the two measurements that tune it."""

import math

import numpy as np

from eigenfold_core.kernels.beam import SCALE
from eigenfold_core.kernels.distances import EUCLIDEAN
from eigenfold_core.kernels.lists import nodes_in
from eigenfold_core.location import Folder
from eigenfold_core.manifest import CodeRecord, NeighborKind, NeighborRecord
from eigenfold_core.metrics import form_of
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.projectors.search import Averages, LandmarkIndex
from eigenfold_core.settings import Metric, ModelSettings
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency, EdgeRule
from eigenfold_workers.landmarks.choice import Chosen
from eigenfold_workers.landmarks.codes import write_codes

_NOVEL_SHARE = 0.01
_EXACT_UP_TO = 4096  # landmarks, if they also hold no more than _EXACT_VALUES
_EXACT_VALUES = 1 << 18
_CALIBRATION_ROWS = 2048
_DOUBTED_SHARE = 0.1
_NEVER = 1e30


def novelty_threshold(remoteness: np.ndarray) -> float:
    """From that of ordinary rows, each measured as if it were new."""
    return max(float(np.quantile(remoteness, 1 - _NOVEL_SHARE)) * (1 + 1e-4), 1e-12)  # ties are not novel


def build_index(
    runner: Runner, chosen: Chosen, draft: Draft, settings: ModelSettings, kind: NeighborKind, rule: EdgeRule
) -> NeighborRecord:
    """Write the landmarks and their index, and tune the search. `rule` holds if they are all the nodes."""
    _write_index(runner, chosen, draft)
    count = len(chosen.nodes)
    is_small = count <= _EXACT_UP_TO and count * chosen.nodes.n_features <= _EXACT_VALUES
    is_exact = is_small or count <= 16 * chosen.graph.k
    has_codes = not is_exact and form_of(settings.metric) == EUCLIDEAN
    rule = rule if chosen.picked is None else EdgeRule()
    record = NeighborRecord(
        kind=kind,
        novelty_threshold=1,
        n_neighbors=min(chosen.graph.k, settings.n_neighbors) if kind == "median" else chosen.graph.k,
        bandwidth=rule.bandwidth or 0,
        mutual=rule.mutual,
        t=settings.t,
        beam=0,
        doubtful=_NEVER,
        codes=write_codes(runner, chosen, draft) if has_codes else CodeRecord(),
    )
    return _tune_search(runner, chosen, draft, settings, record, is_exact)


def sharpen(runner: Runner, chosen: Chosen, draft: Draft, record: NeighborRecord, by: int) -> NeighborRecord:
    """Multiply the kernel's exponents `by` a number, by dividing the landmarks' scales."""
    if by == 1:
        return record
    _write_radii(runner, chosen.walk.table, draft, by)
    return record.model_copy(
        update={"novelty_threshold": by * record.novelty_threshold, "doubtful": by * record.doubtful}
    )


def _write_radii(runner: Runner, table: Table, draft: Draft, sharpness: int = 1) -> None:
    radii = table.like("radii")
    runner.map(_radii_block, table.blocks, table=table, sharpness=sharpness, out=radii)
    draft.copy(runner, PROJECTOR, whole=True, radii=Column(radii, "radii"))
    radii.drop()


def _radii_block(block: int, table: Table, sharpness: int, out: Table) -> None:
    radii = np.column_stack([table.get(block, "radii"), table.get(block, "weight")])
    radii[:, SCALE] /= sharpness
    out.put(block, radii=radii)


def _write_index(runner: Runner, chosen: Chosen, draft: Draft) -> None:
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
    )
    index.drop()
    _write_radii(runner, table, draft)
    entries = table.get(0, "entries")
    draft.write(PROJECTOR, regions=cells.regions, region_starts=cells.region_starts, centres=cells.centres)
    draft.write(
        PROJECTOR, entry_starts=np.searchsorted(entries, cells.starts), entries=entries.astype(np.uint32)
    )


def _index_block(block: int, first_edge: int, table: Table, out: Table) -> None:
    matrix = Adjacency.read(table, block, "strength")
    edges, (places, _, ghosts) = matrix.columns + np.uint32(table.starts[block]), matrix.ghost_edges()
    edges[places] = matrix.ghosts[ghosts]
    out.put(block, edges=edges, edge_starts=first_edge + matrix.indptr[block > 0 :])


def _tune_search(
    runner: Runner,
    chosen: Chosen,
    draft: Draft,
    settings: ModelSettings,
    record: NeighborRecord,
    is_exact: bool,
) -> NeighborRecord:
    """Find the narrowest beam that meets the recall, and the novelty threshold.

    Both come from landmarks that are searched for as if they were not there. `record` has a threshold of 1.
    """
    k, count = record.n_neighbors, len(chosen.nodes)
    # From an object store, fetching the landmarks takes a task far longer than this search.
    most_tasks = draft.most_held(runner) if isinstance(draft.location, Folder) else 1

    def leave_out(sample: np.ndarray, recorded: int = 0) -> Averages:
        parts = np.array_split(sample, min(most_tasks, 1 + len(sample) * count // 500_000))
        found = runner.map(
            _leave_out, parts, draft=draft, record=record, metric=settings.metric, recorded=recorded
        )
        return Averages(*map(np.concatenate, zip(*found, strict=True)))

    if not is_exact:
        sample, nearest = (
            chosen.graph.truth.get(0, "nodes"),
            nodes_in(chosen.graph.truth.get(0, "lists"))[:, :k],
        )
        for step in range(8):
            record = record.model_copy(update={"beam": math.ceil((k + 3) * 1.5**step)})
            found = leave_out(sample, recorded=8 * k + 64)
            record = record.model_copy(
                update={"doubtful": float(np.quantile(found.novelty, 1 - _DOUBTED_SHARE))}
            )
            recall = np.mean(
                [(true[:, None] == got).any(axis=1) for true, got in zip(nearest, found.chosen, strict=True)]
            )
            if recall >= min(settings.recall, 0.995) + 0.005:
                break
    remoteness = leave_out(np.linspace(0, count - 1, min(_CALIBRATION_ROWS, count)).astype(np.int64)).novelty
    return record.model_copy(update={"novelty_threshold": novelty_threshold(remoteness)})


def _leave_out(
    sample: np.ndarray, draft: Draft, record: NeighborRecord, metric: Metric, recorded: int
) -> Averages:
    arrays = draft.read(PROJECTOR)
    return LandmarkIndex(record, arrays, metric).average(
        arrays["rows"][sample], None, np.array(sample), recorded
    )
