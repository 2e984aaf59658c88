"""The prolongator B of the coarse level, held as a fixed number of (aggregate, weight) entries a row.

Unused entries have weight 0. Rows past the block's own are those of its ghosts.
"""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.edges import edges_of
from eigenfold_core.kernels.rows import add_scaled
from eigenfold_core.kernels.simd import prefetch

_AHEAD = np.uint64(32)  # edges between asking for a neighbour's entries and using them


@helper
def _add_row(
    aggregates: np.ndarray,
    weights: np.ndarray,
    row: int,
    factor: float,
    sums: np.ndarray,
    touched: np.ndarray,
    count: int,
) -> int:
    """Add a row of B into the sparse accumulator, in which an untouched place holds exactly 0."""
    for entry in range(aggregates.shape[1]):
        aggregate = aggregates[row, entry]
        if weights[row, entry] == 0:
            break
        touched[np.uint64(count)] = aggregate
        count += sums[aggregate] == 0
        total = sums[aggregate] + factor * weights[row, entry]
        sums[aggregate] = total if total != 0 else 1e-300
    return count


@helper
def _laplacian_row(
    indptr: np.ndarray,
    columns: np.ndarray,
    steps: np.ndarray,
    aggregates: np.ndarray,
    weights: np.ndarray,
    i: int,
    keep: float,
    factor: float,
    sums: np.ndarray,
    touched: np.ndarray,
) -> int:
    """Accumulate row i of keep B + factor A B, and return how many aggregates it touches."""
    count, leaving, last = 0, 0.0, np.uint64(len(columns) - 1)
    for e in edges_of(indptr, i):
        coming = columns[min(e + _AHEAD, last)]
        prefetch(aggregates, coming, 0)
        prefetch(weights, coming, 0)
        leaving += steps[e]
        count = _add_row(aggregates, weights, columns[e], -factor * steps[e], sums, touched, count)
    return _add_row(aggregates, weights, i, keep + factor * leaving, sums, touched, count)


@kernel
def smooth(
    indptr: np.ndarray,
    columns: np.ndarray,
    steps: np.ndarray,
    aggregates: np.ndarray,
    weights: np.ndarray,
    damping: float,
    n_traps: int,
    sums: np.ndarray,
    touched: np.ndarray,
    new_aggregates: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    """(I - damping A) B, cut to its largest entries and scaled so that each row sums to 1.

    What was cut, and neighbours that have no entries yet, count for the aggregates after the first `n_traps`.
    Were a trap to get their share, one row outside it could overstate its energy thirtyfold.
    """
    width = new_weights.shape[1]
    for i in range(len(new_weights)):
        count = _laplacian_row(indptr, columns, steps, aggregates, weights, i, 1.0, -damping, sums, touched)
        kept, trapped, others = 0, 0.0, 0.0
        while kept < min(width, count):
            best = kept
            for t in range(kept + 1, count):
                best = t if abs(sums[touched[t]]) > abs(sums[touched[best]]) else best
            touched[kept], touched[best] = touched[best], touched[kept]
            trapped += sums[touched[kept]] * (touched[kept] < n_traps)
            others += sums[touched[kept]] * (touched[kept] >= n_traps)
            kept += 1
        whole = 1.0 if weights[i, 0] != 0 else damping * steps[indptr[i] : indptr[i + 1]].sum()
        if abs(others) > 1e-3:
            of_traps, of_others = 1 / whole, (1 - trapped / whole) / others
        else:
            of_traps = of_others = 1 / (trapped + others) if trapped > whole / 2 else 0.0
        for entry in range(kept if of_traps else 0):
            aggregate = touched[entry]
            weight = sums[aggregate] * (of_traps if aggregate < n_traps else of_others)
            new_aggregates[i, entry], new_weights[i, entry] = aggregate, weight if weight else 1e-30
        for t in range(count):
            sums[touched[t]] = 0


@kernel
def galerkin(
    indptr: np.ndarray,
    columns: np.ndarray,
    steps: np.ndarray,
    mass: np.ndarray,
    aggregates: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    sums: np.ndarray,
    touched: np.ndarray,
    slots: np.ndarray,
    used: np.ndarray,
    products: np.ndarray,
) -> tuple[int, int]:
    """Add rows from `start` to the dense products[0] = Bᵀ M A B and products[1] = Bᵀ M B.

    Aggregate used[slot] has row and column `slot`, and slots[aggregate] is -1 until then. It stops at
    `stop` or when the slots run out, and returns the next row and the number of slots used.
    """
    n_used = 0
    for i in range(start, stop):
        count = _laplacian_row(indptr, columns, steps, aggregates, weights, i, 0.0, 1.0, sums, touched)
        fits = n_used + count <= len(used)
        for t in range(count if fits else 0):
            if slots[touched[t]] < 0:
                slots[touched[t]], used[n_used] = n_used, touched[t]
                n_used += 1
        for entry in range(aggregates.shape[1] if fits else 0):
            if weights[i, entry] == 0:
                break
            row, factor = slots[aggregates[i, entry]], mass[i] * weights[i, entry]
            for t in range(count):
                products[0, row, slots[touched[t]]] += factor * sums[touched[t]]
            for other in range(aggregates.shape[1]):
                if weights[i, other] != 0:
                    products[1, row, slots[aggregates[i, other]]] += factor * weights[i, other]
        for t in range(count):
            sums[touched[t]] = 0
        if not fits:
            return i, n_used
    return stop, n_used


@kernel
def restrict(
    aggregates: np.ndarray, weights: np.ndarray, factors: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """out += Bᵀ diag(factors) x"""
    for i in range(len(x)):
        for entry in range(aggregates.shape[1]):
            if weights[i, entry] != 0:
                add_scaled(out, aggregates[i, entry], factors[i] * weights[i, entry], x, i)


@kernel
def prolong(aggregates: np.ndarray, weights: np.ndarray, coarse: np.ndarray, out: np.ndarray) -> None:
    """out += B coarse"""
    for i in range(len(out)):
        for entry in range(aggregates.shape[1]):
            if weights[i, entry] != 0:
                add_scaled(out, i, weights[i, entry], coarse, aggregates[i, entry])
