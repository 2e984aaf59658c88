"""One pass over the input for a sample, then the fit's own stages on that sample with many settings."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eigenfold_core import quality
from eigenfold_core.alignment import relative_error
from eigenfold_core.circuits import detours, mutual_ranks
from eigenfold_core.errors import ConvergenceError, InputError
from eigenfold_core.kernels.lists import nodes_in, squares_in
from eigenfold_core.location import Folder, locate
from eigenfold_core.metrics import form_of
from eigenfold_core.preparation import Preparation
from eigenfold_core.settings import DiagnoseSettings, ModelSettings
from eigenfold_core.store import Store
from eigenfold_workers import principal
from eigenfold_workers.diagnosis.findings import USUAL_NEIGHBORS, Diagnosis, Scale, Suspect, Trial, verdict_on
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner, ThreadRunner
from eigenfold_workers.execution.scratch import Scratch
from eigenfold_workers.execution.session import Session
from eigenfold_workers.graph.adjacency import EdgeRule
from eigenfold_workers.graph.cells import Nodes, build_nodes
from eigenfold_workers.graph.neighbors import Graph, build_graph, survey
from eigenfold_workers.graph.truth import Truth
from eigenfold_workers.graph.walk import Walk, build_walk
from eigenfold_workers.inputs import open_input
from eigenfold_workers.inputs.scan import scan
from eigenfold_workers.inputs.sources import MemorySource
from eigenfold_workers.methods.stages import row_cost
from eigenfold_workers.preparing import choose_preparation, prepared_width
from eigenfold_workers.solve.rounds import solve

_SAMPLE, _FEWEST_ROWS = 10_000, 40
_TASK_BYTES = 150_000_000
_SCALES = (8, 16, 32, 64)
_COUNTS = (5, 8, 10, 15, 20, 30, 50)
_WIDTHS = (0.5, 0.7, 1, 1.4, 2)  # of the distance to the 8th neighbour, where rows are sparse
_STABLE_CHANGE = 0.2
_COMPARED = 2  # leading coordinates, which are sought among those and the spare ones of the trial before


def diagnose(data: Any, settings: DiagnoseSettings, label: str | None = None) -> Diagnosis:
    """`label` names a column that is not a feature, should the input have it."""
    if settings.metric == "precomputed":
        raise InputError("diagnose needs features, not precomputed distances; pass the rows")
    source = open_input(data, settings, settings.allow_missing_chunks, label).source
    prepared_width(source.n_rows, source.n_features, settings)
    _check_enough(source.n_rows)
    scratch = (
        locate(settings.scratch) / f"diagnose-{Store.new_name()}" if settings.scratch else Folder.temporary()
    )
    reducing = principal.bytes_needed(source.n_features, settings.pca) if settings.pca else 0
    with Session(settings) as session:
        budget, _ = session.budget(max(_TASK_BYTES, reducing), check=source.check_budget)
        session.callback(scratch.clear)
        runner = session.runner(budget, scratch, scratch, source.reachability_check())
        journal = Journal(runner.scratch)
        with journal.timed("scan"):
            scanned = scan(runner, source, needs_direction=False, at_least=_SAMPLE)
        prepare = choose_preparation(runner, journal, scanned, settings)
        rows, status = prepare(scanned.sample[:_SAMPLE])
        _check_enough(len(rows := rows[status == 0]))
        here = ThreadRunner(budget, Scratch(Folder.temporary(), _TASK_BYTES))
        with closing(here), journal.timed("trials"):
            sample = _Sample.of(
                here, rows, scanned.sample_rows[:_SAMPLE][status == 0], prepare.scale, settings
            )
            found = sample.examine(
                source.n_rows, scanned.n_distinct, min(settings.n_neighbors, sample.graph.k)
            )
    return found.model_copy(update={"verdict": verdict_on(found)})


def _check_enough(count: int) -> None:
    if count < _FEWEST_ROWS:
        raise InputError(f"{count} distinct rows are too few to diagnose; use at least {_FEWEST_ROWS}")


class _Kernel(NamedTuple):
    k: int
    bandwidth: float | None  # in the input's units; None is adaptive
    suspect_edges: int | np.integer


@dataclass(frozen=True)
class _Sample:
    runner: Runner
    settings: ModelSettings
    nodes: Nodes
    graph: Graph
    near: np.ndarray
    distances: np.ndarray  # in the input's units
    rows: np.ndarray  # each node's number in the input
    scale: float
    shuffled_dimension: float

    @classmethod
    def of(
        cls, runner: Runner, rows: np.ndarray, numbers: np.ndarray, scale: float, asked: DiagnoseSettings
    ) -> "_Sample":
        k = min(max(_SCALES[-1], asked.n_neighbors), len(rows) // 2)
        settings = ModelSettings(
            metric=asked.metric,
            n_components=_COMPARED,
            n_neighbors=k,
            recall=1,
            tolerance=0.05,
            max_passes=800,
        )

        def nodes_of(rows: np.ndarray) -> Nodes:
            scanned = scan(runner, MemorySource(rows), False)
            cost = row_cost(len(rows), rows.shape[1], settings)
            return build_nodes(runner, scanned, Preparation.unchanged(rows.shape[1]), asked.seed, cost, None)

        nodes, scrambled = nodes_of(rows), nodes_of(quality.shuffled(rows))
        graph = build_graph(runner, nodes, settings, *survey(runner, nodes, settings), None)
        lists, numbers = graph.lists.whole("lists")[:, :k], numbers[nodes.table.whole("first_row")]
        without = Truth.search(
            runner, scrambled, min(_SCALES[0], len(scrambled) - 1), form_of(asked.metric), 0
        )
        measured = nodes_in(lists).astype(np.int64), np.sqrt(squares_in(lists), dtype=np.float64) / scale
        return cls(
            runner,
            settings,
            nodes,
            graph,
            *measured,
            numbers,
            scale,
            quality.likelihood_dimension(without.distances),
        )

    def examine(self, n_rows: int, n_distinct: int, k: int) -> Diagnosis:
        scales = [self._scale(count) for count in _SCALES if count <= self.graph.k]
        finest, lowest = scales[0].likelihood, min(scale.likelihood for scale in scales)
        is_thick = lowest < 0.75 * finest and not quality.is_noise(finest, self.shuffled_dimension)
        dimension = lowest if is_thick else finest
        detour = detours(self.near, self.distances, dimension)
        counts = sorted({k, *(count for count in _COUNTS if count <= self.graph.k)})
        kernels = [_Kernel(count, None, np.count_nonzero(detour[:, :count])) for count in counts]
        by_count, sizes = self._trials(kernels)
        widths = np.quantile(self.distances[:, _SCALES[0] - 1], 0.9) * np.array(_WIDTHS)
        kernels = [_Kernel(self.graph.k, s, np.count_nonzero(detour[self.distances < 2 * s])) for s in widths]
        by_width, _ = self._trials(kernels)
        suggested = self._suggest(by_count, detour, n_distinct / len(self.near))
        if not quality.is_noise(dimension, self.shuffled_dimension):
            suggested["n_components"] = min(2 * math.ceil(dimension - 0.3), 16) or 2
        suspects = self._suspects(detour[:, :k])
        return Diagnosis(
            rows=n_rows,
            distinct_rows=n_distinct,
            sample=len(self.near),
            dimension=dimension,
            shuffled_dimension=self.shuffled_dimension,
            scales=scales,
            n_neighbors=k,
            pieces=sizes[counts.index(k)],
            n_pieces=by_count[counts.index(k)].pieces or 0,
            suspects=suspects[:100],
            n_suspects=len(suspects),
            neighbor_trials=by_count,
            bandwidth_trials=by_width,
            stable_neighbors=_stable_range(by_count),
            stable_bandwidths=_stable_range(by_width),
            suggested=suggested,
            verdict=[],
        )

    def _scale(self, k: int) -> Scale:
        near, far = self.distances[:, k // 2 - 1], self.distances[:, k - 1]
        likelihood = quality.likelihood_dimension(self.distances[:, :k])
        ratio = quality.ratio_dimension(near, far)
        return Scale(neighbors=k, radius=np.median(far), likelihood=likelihood, ratio=ratio)

    def _walk(self, k: int, bandwidth: float | None) -> Walk | None:
        graph = self.graph.model_copy(update={"k": k})
        rule = EdgeRule(bandwidth=bandwidth and bandwidth * self.scale)
        try:
            return build_walk(
                self.runner,
                self.nodes,
                graph,
                1,
                rule,
                form_of(self.settings.metric),
                min(k, USUAL_NEIGHBORS),
            )
        except InputError:
            return None

    def _trials(self, kernels: Sequence[_Kernel]) -> tuple[list[Trial], list[list[int]]]:
        """For each kernel, its trial and the sizes of its largest pieces."""
        trials, sizes, before = [], [], None
        for k, bandwidth, suspects in kernels:
            walk, change = self._walk(k, bandwidth), None
            vectors = self._vectors(walk) if walk else None
            if vectors is not None and before is not None:
                basis, leading = np.column_stack([before, np.ones(len(before))]), vectors[:, :_COMPARED]
                change = relative_error(basis @ np.linalg.lstsq(basis, leading)[0], leading)
            pieces = walk and walk.n_pieces
            trials.append(Trial(value=bandwidth or k, pieces=pieces, suspect_edges=suspects, change=change))
            sizes.append([piece.size for piece in walk.pieces] if walk else [])
            before = vectors
            if walk:
                walk.table.drop()
        return trials, sizes

    def _vectors(self, walk: Walk) -> np.ndarray | None:
        journal = Journal(Scratch(Folder.temporary()))
        try:
            return solve(self.runner, journal, self.nodes, walk, self.settings, None).vectors.whole("vectors")
        except (ConvergenceError, InputError):
            return None

    def _suspects(self, detour: np.ndarray) -> list[Suspect]:
        """Worst first, and each pair once."""
        found = {}
        for node, rank in np.argwhere(detour):
            pair = tuple(sorted(self.rows[[node, self.near[node, rank]]].tolist()))
            found[pair] = Suspect(rows=pair, length=self.distances[node, rank], detour=detour[node, rank])
        return sorted(found.values(), key=lambda edge: edge.length / edge.detour)

    def _suggest(self, trials: list[Trial], detour: np.ndarray, denser: float) -> dict[str, Any]:
        """The count nearest to the usual one with no short circuit and no more pieces than need be.

        All the rows are `denser` times as dense, so a count among them reaches as far as a smaller one here.
        """
        clean = [trial for trial in trials if trial.pieces and not trial.suspect_edges]
        fewest = min((trial.pieces or 0 for trial in clean), default=0)
        counts = [int(trial.value) for trial in clean if trial.pieces == fewest]
        usual = min(USUAL_NEIGHBORS, self.graph.k)
        if counts and counts[-1] * denser >= 8:
            return {"n_neighbors": max(counts[0], min(usual, int(counts[-1] * denser)))}
        for k in range(usual, 7, -1):
            if not detour[:, :k][mutual_ranks(self.near, self.distances, k)].any():
                return {"n_neighbors": k, "edges": "mutual"}
        return {"n_neighbors": counts[-1] if counts else usual}


def _stable_range(trials: list[Trial]) -> tuple[Any, Any] | None:
    """The longest run in which each trial is like the one before, and none has a short circuit."""
    runs: list[list[Trial]] = [[]]
    for trial in trials:
        last = runs[-1][-1:]
        is_alike = (
            last
            and trial.change is not None
            and trial.change < _STABLE_CHANGE
            and trial.pieces == last[0].pieces
        )
        if trial.suspect_edges or not is_alike:
            runs.append([])
        if not trial.suspect_edges:
            runs[-1].append(trial)
    best = max(runs, key=len)
    return (best[0].value, best[-1].value) if len(best) > 1 else None
