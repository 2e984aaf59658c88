"""The stages that every graph method shares, each kept in the journal, and what they need."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from eigenfold_core.errors import ConvergenceError, InputError
from eigenfold_core.manifest import ArrayRecord, NeighborRecord
from eigenfold_core.metrics import form_of
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.settings import MAX_NEIGHBORS, ModelSettings
from eigenfold_workers.draft import Column
from eigenfold_workers.execution.mail import gather
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import EdgeRule
from eigenfold_workers.graph.cells import Nodes, build_nodes, region_count
from eigenfold_workers.graph.neighbors import Graph, build_graph, survey
from eigenfold_workers.graph.previous import GRAPH, PreviousGraph
from eigenfold_workers.graph.probing import GUESTS_PER_NODE
from eigenfold_workers.graph.walk import Walk, build_walk
from eigenfold_workers.landmarks.choice import CODES_SHARE, MODEL_BYTES, Chosen, landmark_bytes
from eigenfold_workers.landmarks.subset import MOST_WEIGHTS
from eigenfold_workers.methods.base import ALL_IDENTICAL, SPARE, Job, Needs
from eigenfold_workers.preparing import SPACE, choose_preparation
from eigenfold_workers.solve.rounds import block_width


class Placed(BaseModel):
    """The outcome of a method's last stage, which writes the projector."""

    vectors: Table  # for every node
    record: NeighborRecord
    arrays: dict[str, ArrayRecord]
    report: dict[str, Any]
    eigenvalues: list[float] = []


def graph_needs(n_rows: int, n_features: int, settings: ModelSettings, solving: int) -> Needs:
    """`solving` is the scratch that the method's own solver holds for each row, in bytes."""
    check_enough(n_rows, "rows", settings)
    k, raw = _most_neighbors(n_rows, settings), settings.n_components + SPARE
    row, lists, width = 4 * n_features, 8 * (k + 1), block_width(settings.n_components)
    searching, solving = GUESTS_PER_NODE * row + 3 * lists, 18 * k + 100 + solving + 12 * raw
    each = landmark_bytes(n_features, settings.n_components, k)
    model = n_rows * each if settings.landmarks == "all" else min(n_rows * each, MODEL_BYTES)
    subset = 0 if settings.landmarks == "all" or model < MODEL_BYTES else model // each
    subset = min(settings.landmarks, n_rows) if isinstance(settings.landmarks, int) else subset
    equations = min(n_rows, 20 * subset, MOST_WEIGHTS // k) * (18 * k + 4 * raw)
    largest_region = min(n_rows, 4 * n_rows // region_count(n_rows, n_features))
    return Needs(
        least_task=largest_region * row_cost(n_rows, n_features, settings),
        scratch=n_rows * (row + 28 + lists + max(searching, solving))
        + subset * (2 * row + 30 * k)
        + equations,
        store=int(1.05 * (n_rows * (lists + 20 + 8 * raw) + model * (1 + CODES_SHARE))),
        core_seconds=n_rows * 1e-6 * (3 + 0.03 * n_features + 0.01 * k * width) * max(n_rows / 1e6, 1) ** 0.3,
    )


def check_enough(count: int, what: str, settings: ModelSettings) -> None:
    if what != "rows" and count == 1:
        raise InputError(ALL_IDENTICAL)
    for name in ("n_neighbors", "n_components"):
        if count <= getattr(settings, name):
            remedy = f"use more rows, or {name} of at most {count - 1}" if count > 2 else "use more rows"
            raise InputError(f"{count} {what} are too few for {name} = {getattr(settings, name)}; {remedy}")
    if isinstance(settings.landmarks, int) and settings.landmarks <= settings.n_neighbors:
        raise InputError(f"landmarks must exceed n_neighbors = {settings.n_neighbors}; keep more landmarks")


def row_cost(n_rows: int, n_features: int, settings: ModelSettings) -> int:
    """The most that any task holds per node of its block, in bytes."""
    k, width = _most_neighbors(n_rows, settings) + 1, block_width(settings.n_components)
    searching = 2.5 * (4 * n_features + 24 * k)  # the rest of such a task is guests and probes
    if settings.knn == "nndescent" or settings.metric == "manhattan":
        searching *= 4
    solving = 4 * width * (3 + 16) + 12 * k  # in data without structure, a node has many ghosts
    return int(max(searching, 80 * k, solving))


class Stages:
    """`settings` are the job's, but for what the method fixes. A stage runs when first asked for."""

    def __init__(self, job: Job, settings: ModelSettings) -> None:
        self.job, self.settings = job, settings
        if job.scan.n_distinct <= len(job.scan.sample):
            check_enough(job.scan.n_distinct, "distinct rows", settings)
        self.previous = _reusable_graph(job)
        self.prepare = (
            self.previous.preparation()
            if self.previous
            else choose_preparation(job.runner, job.journal, job.scan, settings)
        )
        self._walks: dict[bool, Walk] = {}
        self.row_cost = row_cost(job.scan.slabs.source.n_rows, self.prepare.width, settings)

    def given(self, *names: str) -> object:
        return self.settings.model_dump(include=set(names))

    @cached_property
    def nodes(self) -> Nodes:
        job, previous = self.job, self.previous
        nodes = job.journal.stage(
            "cells",
            Nodes,
            [self.given(*SPACE), self.prepare.shift.sum(), self.row_cost, previous and previous.version.name],
            lambda: build_nodes(
                job.runner, job.scan, self.prepare, self.settings.seed, self.row_cost, previous
            ),
        )
        check_enough(len(nodes), "distinct rows", self.settings)
        return nodes

    @cached_property
    def graph(self) -> Graph:
        runner, nodes, settings = self.job.runner, self.nodes, self.settings
        known = self.previous.lists(nodes.renumbered) if self.previous and nodes.renumbered else None
        return self.job.journal.stage(
            "graph",
            Graph,
            [nodes, self.given("n_neighbors", "knn", "recall"), settings.bandwidth == "global"],
            lambda: build_graph(runner, nodes, settings, *survey(runner, nodes, settings), known),
        )

    @cached_property
    def rule(self) -> EdgeRule:
        given = self.settings.bandwidth
        return EdgeRule(
            bandwidth=self.graph.global_bandwidth if isinstance(given, str) else given * self.prepare.scale,
            mutual=self.settings.edges == "mutual",
            with_lengths=self.settings.method == "isomap",
        )

    def everything(self, joined: bool = True) -> Chosen:
        """All nodes, with their graph and the walk on it."""
        runner, nodes, graph, settings = self.job.runner, self.nodes, self.graph, self.settings
        joining = settings.n_neighbors if joined else None
        self._walks[joined] = walk = self._walks.get(joined) or self.job.journal.stage(
            "kernel",
            Walk,
            [graph, settings.alpha, self.rule, joining],
            lambda: build_walk(
                runner, nodes, graph, settings.alpha, self.rule, form_of(settings.metric), joining
            ),
        )
        return Chosen(nodes, graph, walk)

    def last(self, stage: str, depends: object, run: Callable[[], Placed]) -> Placed:
        draft = self.job.draft
        draft.write(PROJECTOR, **self.prepare.arrays())
        depends = [depends, self.settings, str(draft.location)]
        placed = self.job.journal.stage(
            stage, Placed, depends, run, lambda earlier: draft.holds(earlier.arrays)
        )
        draft.arrays.update(placed.arrays)
        return placed

    @contextmanager
    def meanwhile(self, *steps: Callable[[], object]) -> Iterator[None]:
        """Where there is room, take steps that write to the draft early, so that the disk keeps up.

        The caller must take them again afterwards, and they must then return at once.
        """
        budget, draft = self.job.runner.budget, self.job.draft
        is_roomy = 2 * len(self.nodes) * self.row_cost <= budget.lone_task_bytes
        if budget.is_cluster or budget.slots == 1 or not is_roomy:
            yield
            return
        try:
            with ThreadPoolExecutor(1) as pool:
                taken = [pool.submit(step) for step in steps]
                yield
                for step in taken:
                    step.result()
        except ConvergenceError:
            draft.location.clear()
            raise

    def write_graph(self) -> None:
        job, nodes = self.job, self.nodes
        if GRAPH + "lists" not in job.draft.arrays:
            job.draft.write(GRAPH, **vars(nodes.cells()))
            columns = {name: Column(nodes.table, name) for name in ("hashes", "first_row")}
            columns |= {
                "lists": Column(self.graph.lists, "lists"),
                "node_of_row": Column(nodes.of_rows, "node"),
            }
            job.draft.copy(job.runner, GRAPH, False, **columns)

    def by_row(self, vectors: Table, with_graph: bool = True) -> Table:
        """The nodes' vectors in input order. The graph goes into the version."""
        with self.job.journal.timed("write"):
            if with_graph:
                self.write_graph()
            return gather(self.job.runner, vectors, "vectors", self.nodes.of_rows, "node")

    def report(self, of: Chosen) -> dict[str, Any]:
        """Pieces and links name input rows, so they are listed only where `of` is all the nodes."""
        scale, walk = self.prepare.scale, of.walk
        fields = {"distinct_rows": len(self.nodes), "n_neighbors": of.graph.k, "recall": of.graph.recall}
        fields |= {"n_pieces": walk.n_pieces, "n_islands": walk.n_islands}
        if of.picked is not None:
            return fields
        links = [link.model_dump() | {"distance": link.distance / scale} for link in walk.links]
        bandwidth = self.rule.bandwidth and self.rule.bandwidth / scale
        return (
            fields | walk.model_dump(include={"pieces", "islands"}) | {"links": links, "bandwidth": bandwidth}
        )


def _most_neighbors(n_rows: int, settings: ModelSettings) -> int:
    return min(MAX_NEIGHBORS, n_rows) if settings.bandwidth == "global" else settings.n_neighbors


def _reusable_graph(job: Job) -> PreviousGraph | None:
    if job.previous is None or GRAPH + "lists" not in job.previous.manifest.arrays:
        return None
    manifest, deciding = job.previous.manifest, {*SPACE, "knn"}
    if manifest.settings.model_dump(include=deciding) != job.settings.model_dump(include=deciding):
        return None
    if job.settings.recall == 1 > manifest.settings.recall:  # no sample can show that it is exact
        return None
    regions = manifest.arrays[GRAPH + "regions"].shape
    # Regions are kept from fit to fit, until the data has outgrown them.
    is_large_enough = region_count(job.scan.n_distinct, regions[1]) <= 1.5 * regions[0] + 1
    return PreviousGraph(job.previous) if is_large_enough else None
