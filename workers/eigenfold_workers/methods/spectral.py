"""Diffusion maps (Coifman and Lafon, 2006), and Laplacian eigenmaps, which are those at α = 0 and t = 0."""

import numpy as np
from pydantic import BaseModel

from eigenfold_core.errors import InputError
from eigenfold_core.manifest import ArrayRecord, NystromRecord
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.projectors.nystrom import diffusion_factors, extension_factors
from eigenfold_core.settings import MAX_NEIGHBORS, ModelSettings
from eigenfold_workers.draft import Column
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.mail import gather
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes, build_nodes, region_count
from eigenfold_workers.graph.neighbors import Graph, build_graph, survey
from eigenfold_workers.graph.previous import GRAPH, PreviousGraph
from eigenfold_workers.graph.probing import GUESTS_PER_NODE
from eigenfold_workers.graph.walk import Walk, build_walk
from eigenfold_workers.landmarks.choice import (
    MODEL_BYTES,
    Chosen,
    choose_landmarks,
    landmark_bytes,
    landmark_count,
)
from eigenfold_workers.landmarks.index import tune_search, write_index
from eigenfold_workers.landmarks.values import Valuation
from eigenfold_workers.methods.base import Fitted, Job, Needs
from eigenfold_workers.solve.lanczos import MAX_BLOCKS
from eigenfold_workers.solve.rounds import SPARE, Eigenpairs, block_width, solve

_GRAPH_SETTINGS = {"metric", "seed", "knn"}  # a stored graph serves only where these are the same


class Landmarks(BaseModel):
    vectors: Table  # with the islands placed
    record: NystromRecord
    arrays: dict[str, ArrayRecord]
    count: int
    error: float


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    _check_enough(n_rows, "rows", settings)
    k, width, raw = (
        _most_neighbors(n_rows, settings),
        block_width(settings.n_components),
        settings.n_components + SPARE,
    )
    row, lists, vectors = 4 * n_features, 8 * (k + 1), 4 * width
    in_flight = MAX_BLOCKS + 3 if settings.solver == "lanczos" else 4
    searching, solving = GUESTS_PER_NODE * row + 3 * lists, 18 * k + 100 + in_flight * vectors + 12 * raw
    each = landmark_bytes(n_features, settings.n_components, k)
    model = n_rows * each if settings.landmarks == "all" else min(n_rows * each, MODEL_BYTES)
    largest_region = min(n_rows, 4 * n_rows // region_count(n_rows, n_features))
    return Needs(
        least_task=largest_region * _row_cost(n_rows, n_features, settings),
        scratch=n_rows * (row + 28 + lists + max(searching, solving)),
        store=n_rows * (lists + 20 + 8 * raw) + model,
        core_seconds=n_rows * 1e-6 * (3 + 0.03 * n_features + 0.01 * k * width) * max(n_rows / 1e6, 1) ** 0.3,
    )


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    return landmark_count(n_rows, n_features, settings.n_neighbors, settings, budget)


def fit(job: Job) -> Fitted:
    runner, journal, draft, settings = job.runner, job.journal, job.draft, job.settings
    if settings.method == "laplacian":
        settings = settings.model_copy(update={"alpha": 0, "t": 0})
    if job.scan.n_distinct <= len(job.scan.sample):
        _check_enough(job.scan.n_distinct, "distinct rows", settings)
    previous = _reusable_graph(job)
    prepare = (
        previous.preparation() if previous else Preparation.choose(job.scan.sample[:512], settings.metric)
    )
    row_cost = _row_cost(job.scan.slabs.source.n_rows, len(prepare.shift), settings)

    def given(*names: str) -> object:
        return settings.model_dump(include=set(names))

    depends = [given("metric", "seed"), row_cost, previous and previous.version.name]
    nodes = journal.stage(
        "cells",
        Nodes,
        depends,
        lambda: build_nodes(runner, job.scan, prepare, settings.seed, row_cost, previous),
    )
    _check_enough(len(nodes), "distinct rows", settings)

    depends = [nodes, given("n_neighbors", "knn", "recall"), settings.bandwidth == "global"]
    graph = journal.stage(
        "graph",
        Graph,
        depends,
        lambda: build_graph(runner, nodes, settings, *survey(runner, nodes, settings), previous),
    )

    bandwidth = (
        graph.global_bandwidth if isinstance(settings.bandwidth, str) else settings.bandwidth * prepare.scale
    )
    manhattan = settings.metric == "manhattan"
    walk = journal.stage(
        "kernel",
        Walk,
        [graph, settings.alpha, bandwidth],
        lambda: build_walk(runner, nodes, graph, settings.alpha, bandwidth, manhattan, settings.n_neighbors),
    )

    def solve_walk() -> Eigenpairs:
        is_alike = previous and previous.version.manifest.settings == job.settings
        return solve(
            runner,
            journal,
            nodes,
            walk,
            settings,
            previous.vectors(runner, nodes.table) if previous and is_alike else None,
        )

    pairs = journal.stage(
        "solve", Eigenpairs, [walk, given("n_components", "solver", "tolerance")], solve_walk
    )
    eigenvalues = 1 - np.array(pairs.gaps)
    factors = diffusion_factors(eigenvalues, settings.t)

    def extend() -> Landmarks:
        everything = Chosen(nodes, graph, walk)
        count = landmark_count(len(nodes), nodes.n_features, graph.k, settings, runner.budget)
        chosen = choose_landmarks(runner, everything, count, settings, row_cost)
        write_index(runner, chosen, draft)
        record = tune_search(runner, chosen, draft, settings, bandwidth if chosen is everything else None)
        valuation = Valuation(everything, chosen, draft, record, settings.metric, eigenvalues)
        vectors = valuation.place_islands(runner, pairs.vectors)
        valuation.write_values(runner, vectors)
        error = runner.one(valuation.projection_error, vectors, factors[: settings.n_components], settings.t)
        return Landmarks(
            vectors=vectors, record=record, arrays=draft.arrays, count=len(chosen.nodes), error=error
        )

    found = journal.stage(
        "landmarks",
        Landmarks,
        [pairs, given("landmarks", "t"), str(draft.location)],
        extend,
        lambda earlier: draft.holds(earlier.arrays),
    )
    draft.arrays.update(found.arrays)

    with journal.timed("write"):
        draft.write(PROJECTOR, factors=extension_factors(eigenvalues, settings.t), **prepare.arrays())
        draft.write(GRAPH, **vars(nodes.cells()))
        columns = {name: Column(nodes.table, name) for name in ("hashes", "first_row")}
        draft.copy(
            runner,
            GRAPH,
            False,
            lists=Column(graph.lists, "lists"),
            node_of_row=Column(nodes.of_rows, "node"),
            **columns,
        )
        vectors = gather(runner, found.vectors, "vectors", nodes.of_rows, "node")

    shown = slice(settings.n_components)
    report = {
        **walk.model_dump(include={"n_pieces", "pieces", "n_islands", "islands"}),
        "links": [link.model_copy(update={"distance": link.distance / prepare.scale}) for link in walk.links],
        "distinct_rows": len(nodes),
        "n_neighbors": graph.k,
        "bandwidth": bandwidth and bandwidth / prepare.scale,
        "recall": graph.recall,
        "solver": pairs.solver,
        "passes": pairs.passes,
        "residuals": pairs.residuals[shown],
        "errors": pairs.errors[shown],
        "landmarks": found.count,
        "projection_error": found.error,
    }
    return Fitted(
        vectors=vectors, factors=factors, eigenvalues=eigenvalues, projector=found.record, report=report
    )


def _check_enough(count: int, what: str, settings: ModelSettings) -> None:
    if count == 1 and what != "rows":
        raise InputError("all rows are identical, so there is nothing to embed; check the input")
    for name in ("n_neighbors", "n_components"):
        if count <= getattr(settings, name):
            remedy = f"use more rows, or {name} of at most {count - 1}" if count > 2 else "use more rows"
            raise InputError(f"{count} {what} are too few for {name} = {getattr(settings, name)}; {remedy}")
    if isinstance(settings.landmarks, int) and settings.landmarks <= settings.n_neighbors:
        raise InputError(f"landmarks must exceed n_neighbors = {settings.n_neighbors}; keep more landmarks")


def _most_neighbors(n_rows: int, settings: ModelSettings) -> int:
    return min(MAX_NEIGHBORS, n_rows) if settings.bandwidth == "global" else settings.n_neighbors


def _row_cost(n_rows: int, n_features: int, settings: ModelSettings) -> int:
    """The most that any task holds per node of its block, in bytes."""
    k, width = _most_neighbors(n_rows, settings) + 1, block_width(settings.n_components)
    searching = 2.5 * (4 * n_features + 24 * k)  # the rest of such a task is guests and probes
    if settings.knn == "nndescent" or settings.metric == "manhattan":
        searching *= 4
    solving = 4 * width * (3 + 16) + 12 * k  # in data without structure, a node has many ghosts
    return int(max(searching, 80 * k, solving))


def _reusable_graph(job: Job) -> PreviousGraph | None:
    if job.previous is None or GRAPH + "lists" not in job.previous.manifest.arrays:
        return None
    if job.previous.manifest.settings.model_dump(include=_GRAPH_SETTINGS) != job.settings.model_dump(
        include=_GRAPH_SETTINGS
    ):
        return None
    previous = PreviousGraph(job.previous)
    regions = job.previous.manifest.arrays[GRAPH + "regions"].shape
    # Regions are kept from fit to fit, until the data has outgrown them.
    return previous if region_count(job.scan.n_distinct, regions[1]) <= 1.5 * regions[0] + 1 else None
