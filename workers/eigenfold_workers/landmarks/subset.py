"""Making a subset of landmarks place the other rows well, by what a sample of those rows should get.

The subset's own kernel is wider than the fit's. That is harmless on a smooth manifold, but it reaches across
gaps that the full graph does not, so it is sharpened as far as helps. Where the sample outnumbers the
landmarks, their values are then fitted by least squares.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from eigenfold_core.grouping import starts_of
from eigenfold_core.manifest import ArrayRecord
from eigenfold_core.projectors import PROJECTOR
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.landmarks.choice import ranks_in_cells, spread_over
from eigenfold_workers.landmarks.index import sharpen
from eigenfold_workers.landmarks.values import Valuation

_SHARPNESSES = (1, 2, 4, 8, 16)
_RIDGE = 0.2  # the pull of a landmark's own value, in rows
_FIT_STEPS = 8
MOST_WEIGHTS = 3_000_000  # sampled rows times k
_STRIP = 1 << 19  # weights listed at once


def fit_subset(runner: Runner, valuation: Valuation, vectors: Table, eigenvalues: np.ndarray) -> Valuation:
    """Write the landmarks' values and their sharpened scales."""
    chosen = valuation.chosen
    assert chosen.quotas is not None
    rest = np.diff(valuation.nodes.cells().starts) - chosen.quotas
    size = _sample_size(int(rest.sum()), len(chosen.nodes), valuation.record.n_neighbors, runner.budget)
    valuation, sample = replace(valuation, sampled=spread_over(rest, size)), vectors.like("equations")
    shared = {"valuation": valuation, "vectors": vectors}
    runner.map(_list_equations, valuation.groups(runner), eigenvalues=eigenvalues, out=sample, **shared)
    sharpness, valuation.draft.arrays[PROJECTOR + "values"] = runner.one(_solve, sample, **shared)
    sample.drop()
    log.info("the landmarks' kernel is sharpened %d times", sharpness)
    return replace(valuation, record=sharpen(runner, chosen, valuation.draft, valuation.record, sharpness))


def _sample_size(rest: int, landmarks: int, k: int, budget: Budget) -> int:
    """Some rows are always left over, to measure the error on."""
    most = min(min(MOST_WEIGHTS, budget.lone_task_bytes // 100) // k, int(0.8 * rest), 20 * landmarks)
    return most if most >= landmarks else min(most, max(rest // 16, 4096))


def _list_equations(
    blocks: np.ndarray, valuation: Valuation, vectors: Table, eigenvalues: np.ndarray, out: Table
) -> None:
    """For each sampled node, its weights on the landmarks and the average that it should get."""
    index, nodes, quotas = valuation.index(), valuation.nodes, valuation.chosen.quotas
    assert quotas is not None
    width = 4 * valuation.record.n_neighbors + 16
    for block in blocks:
        is_sampled = ranks_in_cells(nodes, block, quotas + valuation.sampled) < 0
        sample = np.flatnonzero(is_sampled & (ranks_in_cells(nodes, block, quotas) >= 0))
        rows, parts = nodes.table.get(block, "rows"), []
        for some in np.array_split(sample, 1 + len(sample) * width // _STRIP):
            found = index.average(rows[some], recorded=width)
            is_used = found.shares > 1e-4 * found.shares.sum(axis=1, keepdims=True)
            terms = np.column_stack([np.log(found.shares[is_used]), found.exponents[is_used]])
            parts.append((is_used.sum(axis=1), found.chosen[is_used].astype(np.int32), np.float32(terms)))
        counts, chosen, terms = map(np.concatenate, zip(*parts, strict=True))
        targets = vectors.get(block, "vectors")[sample] * eigenvalues.astype(np.float32)
        out.put(block, counts=counts, chosen=chosen, terms=terms, targets=targets)


def _solve(sample: Table, valuation: Valuation, vectors: Table) -> tuple[int, ArrayRecord]:
    counts, chosen, terms, targets = map(sample.whole, ("counts", "chosen", "terms", "targets"))
    values, indptr = valuation.of_landmarks(vectors, "vectors"), starts_of(counts).astype(np.int32)

    def weights(sharpness: int) -> sparse.csr_array:
        logs = terms[:, 0] - (sharpness - 1) * terms[:, 1]
        shares = np.exp(np.maximum(logs - np.repeat(np.maximum.reduceat(logs, indptr[:-1]), counts), -30))
        shares /= np.repeat(np.add.reduceat(shares, indptr[:-1]), counts)
        return sparse.csr_array((shares, chosen, indptr), (len(counts), len(values)))

    best = min(_SHARPNESSES, key=lambda sharpness: np.linalg.norm(weights(sharpness) @ values - targets))
    if len(counts) >= len(values):
        _least_squares(weights(best), targets, values)
    return best, valuation.store_values(values)


def _least_squares(weights: sparse.csr_array, targets: np.ndarray, values: np.ndarray) -> None:
    """Conjugate gradients on |weights v - targets|² + ridge |v - values|², in place, for all columns."""

    def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.maximum(np.einsum("ij,ij->j", left, right, dtype=np.float64), 1e-300)

    residual = weights.T @ (targets - weights @ values)
    direction, size = residual.copy(), dots(residual, residual)
    for _ in range(_FIT_STEPS):
        product = weights.T @ (weights @ direction) + _RIDGE * direction
        length = (size / dots(direction, product)).astype(np.float32)
        values += length * direction
        residual -= length * product
        size, before = dots(residual, residual), size
        direction = residual + (size / before).astype(np.float32) * direction
