"""Which nodes are landmarks, and the graph among them."""

from dataclasses import dataclass, replace

import numpy as np

from eigenfold_core.grouping import starts_of
from eigenfold_core.metrics import form_of
from eigenfold_core.preparation import Preparation
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import EdgeRule
from eigenfold_workers.graph.cells import Nodes, build_nodes
from eigenfold_workers.graph.known import KnownLists, todays_nodes
from eigenfold_workers.graph.neighbors import Graph, build_graph, survey
from eigenfold_workers.graph.walk import Walk, build_walk
from eigenfold_workers.inputs.scan import scan
from eigenfold_workers.inputs.sources import Tiles
from eigenfold_workers.solve.rounds import SPARE

MODEL_BYTES = 512_000_000
CODES_SHARE = 1 / 3  # the most that the search's codes add to a model
_LEAST_HEAVY = 16  # a mean square that the ends of an ordinary vector do not reach
_PER_CELL = 2  # landmarks that every cell keeps, so that rare groups stay


@dataclass(frozen=True)
class Chosen:
    """Landmarks as nodes with a graph of their own, which is the fit's where they are all the nodes."""

    nodes: Nodes
    graph: Graph
    walk: Walk
    picked: Table | None = None  # node: the fit's node for each row that the landmarks were built from
    quotas: np.ndarray | None = None  # the first so many nodes of each of the fit's cells were picked

    def origins(self, block: int) -> np.ndarray:
        """The fit's node for each landmark of a block."""
        if self.picked is None:
            return np.arange(*self.nodes.table.span(block))
        return self.picked.take("node", self.nodes.table.get(block, "first_row"))


def landmark_bytes(n_features: int, n_components: int, k: int) -> int:
    """A row, its values, its radii, and about 1.5 k edges."""
    return 4 * (n_features + n_components + SPARE) + 24 + 6 * k


def landmark_count(n_nodes: int, n_features: int, k: int, settings: ModelSettings, budget: Budget) -> int:
    """`k` is that of the fit's graph, which serves where all nodes are landmarks."""
    each = landmark_bytes(n_features, settings.n_components, k)
    each_of_fewer = landmark_bytes(n_features, settings.n_components, settings.n_neighbors)
    if settings.landmarks == "auto":
        room = min(MODEL_BYTES, budget.lone_task_bytes // 2)
        fewer = max(room // each_of_fewer, 4 * settings.n_neighbors)
        return n_nodes if n_nodes * each <= room else min(fewer, int(0.9 * n_nodes))
    count = n_nodes if settings.landmarks == "all" else min(settings.landmarks, n_nodes)
    needed = count * (int((1.2 + CODES_SHARE) * each) if count == n_nodes else 2 * each_of_fewer)
    if needed > budget.lone_task_bytes:
        raise budget.refusal(f"a model of {count:,} landmarks", needed, "keep fewer landmarks")
    return count


def spread_over(sizes: np.ndarray, count: int) -> np.ndarray:
    """Whole numbers that sum to `count`, in proportion to `sizes`."""
    return np.diff(np.cumsum([0, *sizes]) * count // max(sizes.sum(), 1))


def ranks_in_cells(nodes: Nodes, block: int, per_cell: np.ndarray) -> np.ndarray:
    """Each node's place in its cell, less that cell's `per_cell`. Within a cell, the order is random."""
    cells, (start, stop) = nodes.cells(), nodes.table.span(block)
    mine = cells.within(start, stop)
    return np.arange(start, stop) - np.repeat(
        (cells.starts[:-1] + per_cell)[mine], np.diff(cells.starts)[mine]
    )


def choose_landmarks(
    runner: Runner,
    among: Chosen | Nodes,
    count: int,
    settings: ModelSettings,
    row_cost: int,
    joined: bool = False,
    vectors: Table | None = None,
) -> Chosen | None:
    """About `count` of the nodes, from every cell, and the islands of any walk. None if that is all.

    An eigenvector among `vectors` may sit on a few nodes. Those come first, up to half of the count.
    """
    of, walk = (among.nodes, among.walk) if isinstance(among, Chosen) else (among, None)
    if count >= len(of):
        return None
    heavy, sizes = max(2 * len(of) / count, _LEAST_HEAVY), np.diff(of.cells().starts)
    if vectors:
        carriers = sum(runner.map(_count_carriers, vectors.blocks, vectors=vectors, heavy=heavy))
        vectors, count = (vectors, count - carriers) if carriers <= count // 2 else (None, count)
    least = np.minimum(sizes, min(_PER_CELL, count // (2 * len(sizes))))
    quotas = least + spread_over(sizes - least, count - least.sum())
    picked, islands = (
        of.table.like("picked"),
        walk.table if walk and walk.island_nodes <= count // 4 else None,
    )
    shared = {
        "of": of,
        "quotas": quotas,
        "islands": islands,
        "vectors": vectors,
        "heavy": heavy,
    }
    found = runner.map(_pick, picked.blocks, out=picked, **shared)
    picked, cell_sizes = picked.sized([part.sum() for part in found]), np.concatenate(found)

    settings = settings.model_copy(update={"bandwidth": "adaptive"})  # a fixed one would not span their gaps
    if isinstance(among, Chosen) and 2 * count >= len(of) and cell_sizes.all():
        nodes, known = _thinned(runner, among, picked, cell_sizes)
    else:
        nodes, known = _regrouped(runner, of, picked, settings.seed, row_cost), None
    graph = build_graph(runner, nodes, settings, *survey(runner, nodes, settings), known)
    joining = settings.n_neighbors if joined else None
    walk = build_walk(runner, nodes, graph, settings.alpha, EdgeRule(), form_of(settings.metric), joining)
    return Chosen(nodes, graph, walk, picked, quotas)


def _thinned(runner: Runner, of: Chosen, picked: Table, cell_sizes: np.ndarray) -> tuple[Nodes, KnownLists]:
    """Where most nodes are picked, they keep their cells, and what is left of their neighbours."""
    table, layout, lists = picked.like("nodes"), picked.like("layout"), of.graph.lists
    runner.map(_copy_nodes, picked.blocks, of=of.nodes.table, picked=picked, out=table)
    replace(of.nodes.cells(), starts=starts_of(cell_sizes)).write(layout)
    renumbered = todays_nodes(runner, table, lists.starts)
    nodes = Nodes(table=table, of_rows=table, layout=layout, renumbered=None, n_features=of.nodes.n_features)
    return nodes, KnownLists(
        lists, lists.get(0, "lists", 0, 0).shape[1], renumbered, least_left=0.1, through=6
    )


def _copy_nodes(block: int, of: Table, picked: Table, out: Table) -> None:
    origin, numbers = picked.get(block, "node"), np.arange(*out.span(block))
    out.put(block, rows=of.take("rows", origin), hashes=of.take("hashes", origin), origin=origin)
    out.put(block, copies=np.ones(len(origin)), first_row=numbers, node=numbers)


def _regrouped(runner: Runner, of: Nodes, picked: Table, seed: int, row_cost: int) -> Nodes:
    """The picked rows as an input like any other, already prepared."""
    tiles = picked.like("tiles")
    runner.map(_copy_rows, picked.blocks, of=of.table, picked=picked, out=tiles)
    scanned = scan(runner, Tiles.of_floats(tiles, of.n_features), needs_direction=False)
    return build_nodes(runner, scanned, Preparation.unchanged(of.n_features), seed, row_cost, None)


def _copy_rows(block: int, of: Table, picked: Table, out: Table) -> None:
    out.put(block, **{"0": of.take("rows", picked.get(block, "node"))})


def _carriers(block: int, vectors: Table, heavy: float) -> np.ndarray:
    """The vectors have a mean square of 1, so about 1 / heavy of the nodes at most are above `heavy`."""
    values = vectors.get(block, "vectors")
    return np.einsum("ij,ij->i", values, values) > heavy * values.shape[1]


def _count_carriers(block: int, vectors: Table, heavy: float) -> int:
    return int(_carriers(block, vectors, heavy).sum())


def _pick(
    block: int,
    of: Nodes,
    quotas: np.ndarray,
    islands: Table | None,
    vectors: Table | None,
    heavy: float,
    out: Table,
) -> np.ndarray:
    """Returns how many of each cell."""
    is_picked = ranks_in_cells(of, block, quotas) < 0
    if vectors:
        is_picked |= _carriers(block, vectors, heavy)
    rows = np.flatnonzero(is_picked | (islands.get(block, "mass") == 0) if islands else is_picked)
    cells, (start, stop) = of.cells(), of.table.span(block)
    mine = cells.within(start, stop)
    out.put(block, node=start + rows)
    return np.diff(np.searchsorted(start + rows, cells.starts[mine.start : mine.stop + 1]))
