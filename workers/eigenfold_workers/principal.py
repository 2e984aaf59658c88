"""Principal axes of an input's rows.

Narrow rows give their covariance matrix in one pass. For wide ones it is only ever applied: a random
block grows into a Krylov space, one pass a step, until the residuals are small (the block Krylov form
of the randomized SVD; Musco and Musco, 2015). Sparse rows stay sparse in those passes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.product import LANES
from eigenfold_core.kernels.scatter import scatter_times
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_core.krylov import BLOCKS, largest_by_krylov
from eigenfold_core.preparation import Preparation
from eigenfold_core.result import Matrix, is_sparse
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Slabs
from eigenfold_workers.inputs.sources import Tiles
from eigenfold_workers.solve.operator import strips

NEGLIGIBLE = 1e-12  # of the largest variance: below this it is float32 rounding
_NARROW = 2048  # features
_GRADED = 1e-8  # a ratio of features' variances
_GUARDS = 12
_ROWS_IN_FLOAT32 = 4096


@dataclass(frozen=True)
class Principal:
    """In prepared units."""

    centred: Preparation  # the one given, which now also removes the mean
    variances: np.ndarray
    axes: np.ndarray
    total: float  # the variance in all directions
    residuals: np.ndarray
    passes: int  # 0 for a direct solve

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.variances, NEGLIGIBLE * self.variances[0]))


def bytes_needed(n_features: int, count: int) -> int:
    return 40 * n_features**2 if n_features <= _NARROW else 32 * n_features * BLOCKS * (count + _GUARDS)


def core_seconds(n_rows: int, n_features: int, count: int) -> float:
    work = n_features if n_features <= _NARROW else 40 * (count + _GUARDS)
    return n_rows * n_features * (work * 2e-11 + 8e-9) + min(n_features, _NARROW) ** 3 * 1e-10


def principal_axes(
    runner: Runner,
    slabs: Slabs,
    prepare: Preparation,
    count: int,
    tolerance: float = 0.01,
    seed: int = 0,
    spare: int = 0,
) -> Principal:
    """The first `count`, of which the last `spare` need not meet the tolerance."""
    n_rows, passes = slabs.source.n_rows, 0
    if prepare.width <= _NARROW:
        centre = runner.one(_first_mean, slabs, prepare)
        sums, squares = _summed(runner, slabs, _scatter, prepare=prepare, centre=centre)
        squares -= np.outer(sums, sums / n_rows)
        squares /= n_rows - 1
        mean, total = centre + sums / n_rows, float(np.trace(squares))
        variances, axes = _largest_eigenpairs(squares, count)
        residuals = np.linalg.norm(squares @ axes - axes * variances, axis=0)
    else:
        mean, spreads = column_moments(runner, slabs, prepare)
        total = float(spreads.sum() * n_rows / (n_rows - 1))
    centred = replace(prepare, shift=prepare.shift + mean / prepare.scale)
    if prepare.width > _NARROW:
        times_covariance = partial(_times_covariance, runner, slabs, centred)
        start = np.random.default_rng(seed).normal(size=(count + _GUARDS, prepare.width))
        variances, rows, residuals, passes = largest_by_krylov(
            times_covariance, start, count, count - spare, tolerance
        )
        axes = np.ascontiguousarray(rows.T)
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)])  # scikit-learn's signs
    return Principal(centred, variances, axes, total, residuals, passes)


def column_moments(
    runner: Runner, slabs: Slabs, prepare: Preparation | None
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each feature; without a preparation, of the rows as they come."""
    centre = runner.one(_first_mean, slabs, prepare)
    sums, squares = _summed(runner, slabs, _moments, prepare=prepare, centre=centre)
    offset = sums / slabs.source.n_rows
    return centre + offset, np.maximum(squares / slabs.source.n_rows - offset**2, 0)


def scores(runner: Runner, slabs: Slabs, principal: Principal) -> Table:
    """The column `vectors`: each row on the axes, at unit variance."""
    out, prepare = runner.scratch.table("scores", slabs.starts), principal.centred
    front = principal.axes / principal.deviations
    runner.map(_score, slabs.numbers, slabs=slabs, prepare=replace(prepare, front=front), out=out)
    return out


def decorrelated(runner: Runner, table: Table, count: int) -> tuple[Table, np.ndarray, np.ndarray]:
    """Turn the column `0` onto its principal axes: the scores, their deviations, and the affine map.

    The map gives scores times deviations, and its last row is the constant term.
    """
    width = table.get(0, "0", 0, 1).shape[1]
    slabs = Slabs(Tiles.of_floats(table, width), table.starts)
    principal = principal_axes(runner, slabs, Preparation.unchanged(width), count)
    affine = np.vstack([principal.axes, -principal.centred.shift @ principal.axes])
    return scores(runner, slabs, principal), principal.deviations, affine


def _summed(runner: Runner, slabs: Slabs, part: Callable[..., Any], **shared: Any) -> list[np.ndarray]:
    """The totals over all slabs of the arrays that `part` returns. They travel through scratch."""
    groups, out = _groups(runner, slabs), runner.scratch.table("sums")
    count = runner.map(_add_up, range(len(groups)), groups, part=part, out=out, slabs=slabs, **shared)[0]
    totals = [sum(out.get(group, str(place)) for group in range(len(groups))) for place in range(count)]
    out.drop()
    return totals  # type: ignore[return-value]


def _add_up(group: int, numbers: np.ndarray, part: Callable[..., Any], out: Table, **shared: Any) -> int:
    totals = part(numbers[0], **shared)
    for slab in numbers[1:]:
        for total, more in zip(totals, part(slab, **shared), strict=True):
            total += more
    out.put(group, **{str(place): total for place, total in enumerate(totals)})
    return len(totals)


def _read(slab: int, slabs: Slabs, prepare: Preparation | None) -> tuple[Matrix, Any]:
    return slabs.before_front(slab, prepare) if prepare else (slabs.read(slab), 0.0)


def _first_mean(slabs: Slabs, prepare: Preparation | None) -> np.ndarray:
    """Near enough to the mean that sums of squares about it keep their digits."""
    rows, offset = _read(0, slabs, prepare)
    return rows[:4096].astype(np.float64).mean(axis=0) - offset


def _moments(slab: int, slabs: Slabs, prepare: Preparation | None, centre: np.ndarray) -> list[np.ndarray]:
    rows, offset = _read(slab, slabs, prepare)
    centre = centre + offset
    if not is_sparse(rows):
        centred = rows - centre
        return [centred.sum(axis=0), np.einsum("ij,ij->j", centred, centred)]
    zeros, stored = (
        rows.shape[0] - np.bincount(rows.indices, minlength=len(centre)),
        rows.data - centre[rows.indices],
    )
    return [np.bincount(rows.indices, stored**p, len(centre)) + zeros * (-centre) ** p for p in (1, 2)]


def _scatter(slab: int, slabs: Slabs, prepare: Preparation, centre: np.ndarray) -> list[np.ndarray]:
    rows, sums, squares = slabs.prepared(slab, prepare), np.zeros(len(centre)), np.zeros((len(centre),) * 2)
    for strip in strips(len(rows)):
        centred = rows[strip] - centre
        sums += np.ones(len(centred)) @ centred
        squares += centred.T @ centred
    return [sums, squares]


def _scatter_times(group: int, numbers: np.ndarray, slabs: Slabs, prepare: Preparation, work: Table) -> None:
    """Products are in float32, and go into the float64 total before their sums grow long."""
    block = work.get(0, "vectors")
    total, part, waiting = np.zeros(block.shape), aligned_empty(block.shape, np.float32), 0
    part[:], along_total, less = 0, np.zeros(block.shape[1]), None
    for slab in numbers:
        rows, offset = slabs.before_front(slab, prepare)
        if is_sparse(rows):
            less = (offset @ block)[None].astype(np.float32) if less is None else less
            along, values = (
                np.empty((rows.shape[0], block.shape[1]), np.float32),
                rows.data.astype(np.float32),
            )
            scatter_times(read_only(rows.indptr), read_only(rows.indices), values, block, less, along, part)
        else:
            along = rows @ block
            part += rows.T @ along
        along_total, waiting = along_total + along.sum(axis=0, dtype=np.float64), waiting + len(along)
        if waiting >= _ROWS_IN_FLOAT32 or slab == numbers[-1]:
            total += part
            part[:], waiting = 0, 0
    work.put(group, product=total - np.outer(offset, along_total))


def _times_covariance(runner: Runner, slabs: Slabs, centred: Preparation, block: np.ndarray) -> np.ndarray:
    work, groups, count = runner.scratch.table("products"), _groups(runner, slabs), len(block)
    padded = aligned_empty((block.shape[1], -(-count // LANES) * LANES), np.float32)
    padded[:, :count], padded[:, count:] = block.T, 0
    work.put(0, vectors=padded)
    runner.map(_scatter_times, range(len(groups)), groups, slabs=slabs, prepare=centred, work=work)
    product = sum(work.get(group, "product")[:, :count] for group in range(len(groups)))
    work.drop()
    return np.divide(product, slabs.source.n_rows - 1).T


def _groups(runner: Runner, slabs: Slabs) -> list[np.ndarray]:
    return np.array_split(np.array(slabs.numbers), min(runner.budget.slots, len(slabs.numbers)))


def _score(slab: int, slabs: Slabs, prepare: Preparation, out: Table) -> None:
    out.put(slab, vectors=slabs.prepared(slab, prepare))


def _largest_eigenpairs(covariance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a feature dwarfs the others, only a full solve with the largest first keeps their digits."""
    size, order = len(covariance), np.argsort(-covariance.diagonal())
    is_graded = covariance.diagonal()[order[count - 1]] < _GRADED * covariance.diagonal().max()
    values, vectors = scipy.linalg.eigh(
        covariance[np.ix_(order, order)].T,  # in LAPACK's layout, so that it is not copied again
        overwrite_a=True,
        subset_by_index=None if is_graded else (size - count, size - 1),
    )
    return values[::-1][:count], vectors[:, ::-1][np.argsort(order), :count]
