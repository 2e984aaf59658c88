"""The kNN graph: search each row's own cell, probe the cells around it, refine until the recall is met."""

import numpy as np
from pydantic import BaseModel

from eigenfold_core.bandwidth import choose_global_bandwidth
from eigenfold_core.errors import ConvergenceError
from eigenfold_core.kernels.beam import SMALLEST_SCALE
from eigenfold_core.kernels.lists import EMPTY, empty_lists, squares_in
from eigenfold_core.metrics import form_of
from eigenfold_core.settings import MAX_NEIGHBORS, ModelSettings
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.builders import Builder, CellsBuilder, DescentBuilder
from eigenfold_workers.graph.cells import Cells, Nodes
from eigenfold_workers.graph.compare import Rows, compare, merged
from eigenfold_workers.graph.effort import MISSES_AIMED_AT, Effort, choose_effort
from eigenfold_workers.graph.known import KnownLists
from eigenfold_workers.graph.probing import Probing
from eigenfold_workers.graph.refine import is_affordable, mend, refine
from eigenfold_workers.graph.truth import Truth

_EXACT_WORK = 3e9  # pairs times features below which comparing all rows is as quick as tuning
_ATTEMPTS = 6
_TIES_FACTOR = 4  # lists grow to at most this many times k to hold the rows tied at the k-th distance


class Graph(BaseModel):
    lists: Table  # lists: the k nearest, those tied with the last of them, and the next
    truth: Table  # nodes and lists of the sample
    k: int
    global_bandwidth: float | None  # in prepared units
    recall: float


class Extent(BaseModel):
    """How many neighbours are needed, as the sample shows."""

    k: int
    width: int
    global_bandwidth: float | None


def survey(runner: Runner, nodes: Nodes, settings: ModelSettings) -> tuple[Truth, Extent]:
    k, form = settings.n_neighbors, form_of(settings.metric)
    wanted = MAX_NEIGHBORS + 1 if settings.bandwidth == "global" else k + 1
    truth = Truth.search(runner, nodes, min(wanted, len(nodes) - 1), form, settings.seed)
    bandwidth = None
    if settings.bandwidth == "global":
        bandwidth, k = choose_global_bandwidth(truth.distances, k, holds_all=len(nodes) - 1 <= wanted)

    def tied(truth: Truth) -> np.ndarray:
        return (truth.distances[:, k:] == truth.distances[:, k - 1 : k]).sum(axis=1)

    width = k + 1
    if np.count_nonzero(tied(truth)) > 0.005 * len(truth.nodes):
        if bandwidth is None:
            truth = Truth.search(runner, nodes, min(_TIES_FACTOR * k, len(nodes) - 1), form, settings.seed)
        width += int(tied(truth).max())
    return truth, Extent(k=k, width=min(width, len(nodes) - 1), global_bandwidth=bandwidth)


def build_graph(
    runner: Runner,
    nodes: Nodes,
    settings: ModelSettings,
    truth: Truth,
    extent: Extent,
    known: KnownLists | None,
) -> Graph:
    k, form, blocks = extent.k, form_of(settings.metric), nodes.table.blocks
    cells = merged(nodes.cells(), 2 * extent.width)
    layout, lists, radii = (nodes.table.like(name) for name in ("layout", "lists", "radii"))
    cells.write(layout)
    is_exact = settings.recall == 1 or len(nodes) ** 2 * (nodes.n_features + 32) < _EXACT_WORK
    may_refine = not is_exact and is_affordable(nodes.table)
    started = _reused(runner, nodes.table, known, extent.width, form, may_refine) if known else None
    shared = {"nodes": nodes.table, "layout": layout, "form": form, "width": extent.width, "started": started}
    active = sum(runner.map(_search_own_cells, blocks, lists=lists, radii=radii, **shared)) / len(nodes)
    if started:
        started.drop()
        log.info("reusing the neighbours of %.1f%% of the rows", 100 * (1 - active))

    if is_exact:
        effort = Effort.exhaustive(len(cells.centres), len(blocks))
    else:
        effort = choose_effort(
            truth, nodes.table, radii, cells, k, settings.recall, mutual=active == 1, may_refine=may_refine
        )

    aim = 1 - (1 - settings.recall) * MISSES_AIMED_AT

    def measure() -> tuple[float, bool]:
        recall, error = truth.recall(lists.take("lists", truth.nodes), k)
        log.info("recall %.4f", recall)
        return recall, recall - 2 * error >= settings.recall

    for attempt in range(_ATTEMPTS):
        if active:
            builder = _builder(settings, attempt, runner)
            lists = Probing(nodes.table, radii, layout, effort, builder).run(runner, lists, active)
        recall, is_enough = measure()
        for _ in range(2 if may_refine and not is_enough else 0):
            lists = refine(runner, nodes.table, lists, form, truth, k, aim)
            recall, is_enough = measure()
            if is_enough:
                break
        if is_enough and all(runner.map(_is_full, blocks, lists=lists)):
            for table in (layout, radii):
                table.drop()
            final = runner.made_durable(lists, join="lists")
            sample = runner.scratch.table("truth", durable=True)
            sample.put(0, nodes=truth.nodes, lists=truth.lists)
            return Graph(
                lists=final, truth=sample, k=k, global_bandwidth=extent.global_bandwidth, recall=recall
            )
        effort = effort.doubled(len(cells.centres))
        if active < 1:  # what was reused has worn too thin, so now every row probes
            worn, radii, active = radii, radii.like("radii"), 1
            runner.map(_activate, blocks, radii=worn, out=radii)
            worn.drop()
    found = "left some rows short of neighbours" if is_enough else f"reached a recall of only {recall:.3f}"
    raise ConvergenceError(f"the neighbour search {found}; lower recall, or set it to 1 for an exact search")


def _builder(settings: ModelSettings, attempt: int, runner: Runner) -> Builder:
    form = form_of(settings.metric)
    if (settings.metric == "manhattan" or settings.knn == "nndescent") and settings.recall < 1:
        threads = 1 if runner.budget.is_cluster else runner.budget.slots
        return DescentBuilder(form, 1.5 + attempt, threads, settings.seed)
    return CellsBuilder(form)


def _reused(runner: Runner, nodes: Table, known: KnownLists, width: int, form: int, may_mend: bool) -> Table:
    lists = nodes.like("lists")
    runner.map(_start_lists, nodes.blocks, nodes=nodes, width=width, known=known, out=lists)
    if may_mend and width <= known.width:
        return mend(runner, nodes, lists, form, known.least_left, known.through)
    return lists


def _start_lists(block: int, nodes: Table, width: int, known: KnownLists, out: Table) -> None:
    out.put(block, lists=known.lists(block, nodes, width))


def _search_own_cells(
    block: int,
    nodes: Table,
    layout: Table,
    form: int,
    width: int,
    started: Table | None,
    lists: Table,
    radii: Table,
) -> int:
    """Rows whose lists are not full search their own cell, which gives them a radius. Returns how many."""
    cells, (start, stop) = Cells.read(layout), nodes.span(block)
    found = started.for_update(block, "lists") if started else empty_lists(stop - start, width)
    active, mine = found[:, -1] == EMPTY, cells.within(start, stop)
    cell_starts, rows = cells.starts[mine.start : mine.stop + 1], Rows.of_block(nodes, block, found)
    probes = np.column_stack([np.arange(len(rows)), np.repeat(np.arange(len(mine)), np.diff(cell_starts))])
    # Where every row searches, each finds its own neighbours and need not be told of others.
    hosts = Rows(rows.values, rows.nodes, found[:0]) if active.all() else rows
    compare(rows, probes.compress(active, axis=0), hosts, cell_starts, form)
    lists.put(block, lists=found)
    radii.put(block, radius=np.maximum(np.sqrt(squares_in(found)[:, -1]), SMALLEST_SCALE), active=active)
    return int(active.sum())


def _activate(block: int, radii: Table, out: Table) -> None:
    radius = radii.get(block, "radius")
    out.put(block, radius=radius, active=np.ones(len(radius), bool))


def _is_full(block: int, lists: Table) -> bool:
    return bool((lists.get(block, "lists")[:, -1] != EMPTY).all())
