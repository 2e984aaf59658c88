"""Methods that lay out the landmarks in one task, and place every other row by projection."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eigenfold_core.manifest import NeighborKind
from eigenfold_core.projectors import PROJECTOR
from eigenfold_workers.graph.adjacency import EdgeRule
from eigenfold_workers.landmarks.choice import Chosen, choose_landmarks
from eigenfold_workers.landmarks.index import build_index
from eigenfold_workers.landmarks.values import Valuation
from eigenfold_workers.methods.base import Fitted
from eigenfold_workers.methods.stages import Placed, Stages


@dataclass(frozen=True)
class Layout:
    coordinates: np.ndarray  # (landmarks, raw)
    report: dict[str, Any]
    eigenvalues: list[float] = field(default_factory=list)  # by default the coordinates' variances


def fit_landmarks(
    stages: Stages, count: int, kind: NeighborKind, lay_out: Callable[[Chosen], Layout | None]
) -> Fitted:
    """`lay_out` returns None where the landmarks are too many for it, and then gets half as many."""
    job, settings, nodes = stages.job, stages.settings, stages.nodes
    runner, draft, is_joined = job.runner, job.draft, kind == "median"
    if count >= len(nodes):
        stages.everything(is_joined)  # so that these stages are timed on their own

    def solve() -> Placed:
        fewer, layout = count, None
        while layout is None:
            subset = choose_landmarks(runner, nodes, fewer, settings, stages.row_cost, is_joined)
            chosen = subset or stages.everything(is_joined)
            layout, fewer = lay_out(chosen), len(chosen.nodes) // 2
        values = layout.coordinates.astype(np.float32)
        record = build_index(runner, chosen, draft, job.settings, kind, EdgeRule())
        draft.write(PROJECTOR, values=values)
        valuation = Valuation(nodes, chosen, draft, record, settings.metric)
        vectors = nodes.table.like("vectors", durable=True)
        if subset is None:
            for block, part in enumerate(np.split(values, vectors.starts[1:-1])):
                vectors.put(block, vectors=part)
        else:
            valuation.place_all(runner, vectors)
        error = runner.one(valuation.landmarks_error, settings.n_components)
        report = stages.report(chosen) | layout.report | {"landmarks": len(values), "projection_error": error}
        eigenvalues = layout.eigenvalues or layout.coordinates.var(axis=0).tolist()
        return Placed(
            vectors=vectors, record=record, arrays=draft.arrays, report=report, eigenvalues=eigenvalues
        )

    placed = stages.last("solve", [nodes, count], solve)
    return Fitted(
        vectors=stages.by_row(placed.vectors, with_graph=placed.report["landmarks"] == len(nodes)),
        factors=np.ones(len(placed.eigenvalues)),
        eigenvalues=placed.eigenvalues,
        projector=placed.record,
        report=placed.report,
    )
