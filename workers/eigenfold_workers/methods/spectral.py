"""Diffusion maps (Coifman and Lafon, 2006), and Laplacian eigenmaps, which are those at α = 0 and t = 0."""

from functools import cache, partial

import numpy as np

from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.projectors.nystrom import diffusion_factors, extension_factors
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.landmarks.choice import choose_landmarks, landmark_count
from eigenfold_workers.landmarks.index import build_index
from eigenfold_workers.landmarks.subset import fit_subset
from eigenfold_workers.landmarks.values import Valuation
from eigenfold_workers.methods.base import Fitted, Job, Needs
from eigenfold_workers.methods.stages import Placed, Stages, graph_needs
from eigenfold_workers.solve.lanczos import MAX_BLOCKS
from eigenfold_workers.solve.rounds import Eigenpairs, Guess, block_width, solve

_SUBSET_RECALL = 0.9  # a subset's graph only leads the search, which is tuned to the full recall


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    in_flight = MAX_BLOCKS + 3 if settings.solver == "lanczos" else 4
    return graph_needs(n_rows, n_features, settings, in_flight * 4 * block_width(settings.n_components))


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    return landmark_count(n_rows, n_features, settings.n_neighbors, settings, budget)


def fit(job: Job) -> Fitted:
    runner, draft, settings = job.runner, job.draft, job.settings
    if settings.method == "laplacian":
        settings = settings.model_copy(update={"alpha": 0, "t": 0})
    stages = Stages(job, settings)
    everything, previous = stages.everything(), stages.previous
    nodes, walk = everything.nodes, everything.walk
    count = landmark_count(len(nodes), nodes.n_features, everything.graph.k, settings, runner.budget)

    index = partial(build_index, runner, draft=draft, settings=settings, kind="nystrom", rule=stages.rule)
    index_everything = cache(partial(index, everything))

    def solve_walk() -> Eigenpairs:
        guess = None
        if previous and (manifest := previous.version.manifest).settings == job.settings:
            vectors = partial(previous.vectors, runner, nodes.table, everything.graph.lists)
            churn = 1 - nodes.n_kept / max(len(nodes), manifest.report.distinct_rows or 0)
            guess = Guess(vectors, 1 - manifest.eigenvalues[-1], manifest.report.top, churn)
        with stages.meanwhile(stages.write_graph, *[index_everything] * (count == len(nodes))):
            return solve(runner, job.journal, nodes, walk, settings, guess)

    depends = [walk, stages.given("n_components", "solver", "tolerance")]
    pairs = job.journal.stage("solve", Eigenpairs, depends, solve_walk)
    eigenvalues, shown = 1 - np.array(pairs.gaps), slice(settings.n_components)
    factors = diffusion_factors(eigenvalues, settings.t)

    def extend() -> Placed:
        recall = 1 if settings.recall == 1 else min(settings.recall, _SUBSET_RECALL)
        rough = settings.model_copy(update={"recall": recall})
        subset = choose_landmarks(runner, everything, count, rough, stages.row_cost, vectors=pairs.vectors)
        chosen = subset or everything
        record = index(subset) if subset else index_everything()
        valuation = Valuation(nodes, chosen, draft, record, settings.metric)
        vectors = pairs.vectors
        if walk.island_nodes:
            vectors = valuation.place_islands(runner, vectors, walk.table, extension_factors(eigenvalues, 0))
        draft.write(PROJECTOR, eigenvalues=eigenvalues)
        if subset:
            valuation = fit_subset(runner, valuation, vectors, eigenvalues)
        else:
            valuation.write_values(runner, vectors)
        error = runner.one(valuation.projection_error, vectors, factors[shown], are_unit=True)
        report = {"landmarks": len(chosen.nodes), "projection_error": error}
        return Placed(vectors=vectors, record=valuation.record, arrays=draft.arrays, report=report)

    placed = stages.last("landmarks", pairs, extend)
    report = stages.report(everything) | placed.report | {"solver": pairs.solver, "passes": pairs.passes}
    report |= {"residuals": pairs.residuals[shown], "errors": pairs.errors[shown], "top": pairs.top}
    return Fitted(
        vectors=stages.by_row(placed.vectors),
        factors=factors,
        eigenvalues=eigenvalues,
        projector=placed.record,
        report=report,
    )
