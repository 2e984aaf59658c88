"""The coarse level by smoothed aggregation (Vaněk, Mandel and Brezina, 1996), with cells as aggregates.

Departures: a cell is split where the graph does not hold it together, traps are aggregates too,
the smoother is a polynomial since cells are many edges wide, and the prolongator
keeps only each row's largest entries.
"""

import math

import numpy as np
from pydantic import BaseModel
from scipy import sparse

from eigenfold_core.grouping import distinct
from eigenfold_core.kernels import prolongator as kernels
from eigenfold_core.kernels.compile import read_only
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.walk import Walk
from eigenfold_workers.solve.operator import Operator
from eigenfold_workers.solve.top import estimate_top
from eigenfold_workers.solve.traps import TRAP, find_traps

_STRONG = 5  # a kernel value, in percent, that holds an aggregate together
_ENTRIES, _ROUGH_ENTRIES = 6, 3  # of the prolongator, in each row
_TRAP_CELLS = 4  # a larger group is well enough held by its cells
_CLUMPED = 0.6  # the chance of stepping to an old row, below which a new row is in a clump
_SLOTS = 1280  # aggregates in one dense piece of the Galerkin product
_DENSE_FROM = 0.3  # the leak at which the coarse problem fills in, and must be kept small


class CoarseLevel(BaseModel):
    prolongator: Table  # aggregates, weights; and each block's share of the coarse matrices
    size: int
    n_traps: int  # they are the first aggregates
    top: float  # an estimate from above of A's largest eigenvalue

    def matrices(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Bᵀ M A B and Bᵀ M B."""
        totals = [sparse.csr_array((self.size, self.size))] * 2
        for block in self.prolongator.blocks:
            places, values = (self.prolongator.get(block, column) for column in ("places", "products"))
            totals = [
                total + sparse.coo_array((part, places), total.shape)
                for total, part in zip(totals, values, strict=True)
            ]
        return totals[0], totals[1]

    def read(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        return self.prolongator.get(block, "aggregates"), self.prolongator.get(block, "weights")


def build_coarse_level(
    runner: Runner, nodes: Nodes, walk: Walk, width: int, is_rough: bool, top: float | None
) -> CoarseLevel:
    """For `width` vectors. `top` is estimated unless it is given.

    A rough level goes with a previous version's vectors. It is smoothed once only, and knows the new rows.
    """
    operator, blocks = Operator(walk.table, walk.total_mass), walk.table.blocks
    most = min(max(len(nodes) // 1000, 256), 2048)
    if walk.leak < _DENSE_FROM:
        most = 65_536 if walk.leak < _DENSE_FROM / 2 else 8192
    degree = min(max(round(0.4 / max(walk.leak, 1e-3)), 2), 24)  # 1 / leak is about a cell's width in steps
    degree, entries = (1, _ROUGH_ENTRIES) if is_rough else (degree, _ENTRIES)
    n_cells, top = len(nodes.cells().centres), top or estimate_top(runner, operator, nodes.table)
    # Where the walk seldom leaves any cell, a group must be tighter to stand out.
    together, strictness = math.ceil(n_cells / most), min(walk.leak / _DENSE_FROM, 1)
    largest = len(nodes) / n_cells * max(together, strictness * _TRAP_CELLS)
    traps, n_traps = find_traps(runner, operator, nodes.table, top, strictness * TRAP, int(largest), width)
    seeds, current = walk.table.like("seeds"), walk.table.like("prolongator")
    given = {"nodes": nodes, "operator": operator, "together": together, "traps": traps}
    counts = runner.map(_aggregate, blocks, is_rough=is_rough, seeds=seeds, **given)
    size = n_traps + sum(counts)
    runner.map(
        _number, blocks, np.cumsum([n_traps, *counts[:-1]]), operator=operator, seeds=seeds, out=current
    )
    for table in filter(None, (seeds, traps)):
        table.drop()
    for step, root in enumerate(_smoother_roots(degree), 1):
        rough, current = current, current.like("prolongator", durable=step == degree)
        shared = {"damping": 1 / (top * root), "size": size, "n_traps": n_traps, "entries": entries}
        runner.map(_smooth, blocks, operator=operator, rough=rough, out=current, **shared)
        rough.drop()
    runner.map(_galerkin, blocks, operator=operator, prolongator=current, size=size)
    return CoarseLevel(prolongator=current, size=size, n_traps=n_traps, top=top)


def _smoother_roots(degree: int) -> list[float]:
    """The roots in (0, 1) of the polynomial that leaves the least energy.

    They come in Leja's order, each as far as can be from those before; in others, rounding grows.
    """
    left = [math.sin(step * math.pi / (2 * degree + 1)) ** 2 for step in range(1, degree + 1)]
    ordered: list[float] = []
    while left:
        ordered.append(max(left, key=lambda root: root * math.prod(abs(root - before) for before in ordered)))
        left.remove(ordered[-1])
    return ordered


def _aggregate(
    block: int,
    nodes: Nodes,
    operator: Operator,
    together: int,
    traps: Table | None,
    is_rough: bool,
    seeds: Table,
) -> int:
    """Number the block's aggregates from 0. A row of none gets -1, and takes its neighbours' later."""
    cells, (start, stop) = nodes.cells(), seeds.span(block)
    mine = np.array(cells.within(start, stop))
    in_region = mine - cells.region_starts[np.searchsorted(cells.region_starts, mine, side="right") - 1]
    starts = np.append(cells.starts[mine[in_region % together == 0]], stop) - start
    roots = Adjacency.read(operator.table, block, "strength").components(_STRONG, starts)
    trap = traps.get(block, "trap") if traps else np.full(stop - start, -1)
    mass, count = operator.mass(block) * (trap < 0), stop - start
    clump = (
        _clumps(block, nodes.table, operator, roots, mass, len(starts)) if is_rough else np.full(count, -1)
    )
    volumes, sizes = np.bincount(roots, mass * (clump < 0), count), np.bincount(roots, minlength=count)
    is_small = 4 * sizes < np.repeat(np.maximum.reduceat(sizes, starts[:-1]), np.diff(starts))
    outflows = np.bincount(roots, mass * operator.matrix(block).leaving(roots, is_small[roots]), count)
    is_kept = (volumes > 0) & (~is_small | (outflows < TRAP * volumes))
    aggregate = np.where(is_kept, np.cumsum(is_kept) - 1, -1)[roots]
    seeds.put(block, aggregate=np.where(clump < 0, aggregate, is_kept.sum() + clump), trap=trap)
    return int(is_kept.sum() + clump.max() + 1)


def _clumps(
    block: int, nodes: Table, operator: Operator, roots: np.ndarray, mass: np.ndarray, most: int
) -> np.ndarray:
    """Each row's clump, or -1: the new rows of a component that are loosely tied to the old ones.

    One may carry an eigenvector that the previous vectors lack, and that a short filter would not bring out.
    """
    steps = operator.matrix(block)
    is_new = steps.with_ghosts(nodes, block, "origin") < 0
    to_old = steps.leaving(is_new, is_new[: len(steps)])
    members = np.flatnonzero(is_new[: len(steps)] & (to_old < _CLUMPED) & (mass > 0))
    firsts, ranks = distinct(roots[members])
    chances = np.bincount(ranks, (mass * to_old)[members]) / np.bincount(ranks, mass[members])
    best = np.argsort(chances, kind="stable")[:most]
    numbers, clump = np.full(len(firsts), -1), np.full(len(steps), -1)
    numbers[best] = np.arange(len(best))
    clump[members] = numbers[ranks]
    return clump


def _number(block: int, first: int, operator: Operator, seeds: Table, out: Table) -> None:
    aggregate, trap = seeds.get(block, "aggregate"), seeds.get(block, "trap")
    numbered = np.where((trap < 0) & (aggregate >= 0), first + aggregate, trap)[:, None]
    weights = (numbered >= 0).astype(np.float32)
    operator.share(out, block, aggregates=np.maximum(numbered, 0).astype(np.uint32), weights=weights)


def _with_ghosts(block: int, operator: Operator, table: Table) -> tuple[np.ndarray, np.ndarray]:
    own = {column: table.get(block, column) for column in ("aggregates", "weights")}
    aggregates, weights = (
        np.vstack([rows, operator.ghosts(table, block, name, rows)]) for name, rows in own.items()
    )
    return aggregates, weights


def _smooth(
    block: int,
    operator: Operator,
    rough: Table,
    damping: float,
    size: int,
    n_traps: int,
    entries: int,
    out: Table,
) -> None:
    matrix = operator.matrix(block)
    aggregates, weights = (np.zeros((len(matrix), entries), dtype) for dtype in (np.uint32, np.float32))
    accumulator = np.zeros(size), np.empty(size + 1, np.uint32)
    kernels.smooth(
        *matrix.csr,
        *_with_ghosts(block, operator, rough),
        damping,
        n_traps,
        *accumulator,
        aggregates,
        weights,
    )
    operator.share(out, block, aggregates=aggregates, weights=weights)


def _galerkin(block: int, operator: Operator, prolongator: Table, size: int) -> None:
    matrix, entries = operator.matrix(block), _with_ghosts(block, operator, prolongator)
    fixed = (*matrix.csr, read_only(operator.mass(block)), *entries)
    accumulator, slots = (np.zeros(size), np.empty(size + 1, np.uint32)), np.full(size, -1, np.int32)
    room, row, places, products = (size + 256 if size < 2 * _SLOTS else _SLOTS), 0, [], []
    while row < len(matrix):
        used, dense = np.empty(room, np.int32), np.zeros((2, room, room))
        reached, count = kernels.galerkin(*fixed, row, len(matrix), *accumulator, slots, used, dense)
        room *= 2 if reached == row else 1  # a hub touches more aggregates than there are slots
        slots[used[:count]], row = -1, reached
        down, across = np.nonzero((dense[0, :count, :count] != 0) | (dense[1, :count, :count] != 0))
        places.append(used[np.stack([down, across])])
        products.append(dense[:, down, across])
    prolongator.put(block, places=np.hstack(places), products=np.hstack(products))
