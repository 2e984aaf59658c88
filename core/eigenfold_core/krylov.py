"""The largest eigenpairs of a covariance that is only ever applied, by block Krylov iteration with restarts.

Vectors are rows here, the layout in which BLAS multiplies them fastest.
"""

import logging
from collections.abc import Callable

import numpy as np

from eigenfold_core.convergence import CLUSTER
from eigenfold_core.errors import ConvergenceError
from eigenfold_core.ritz import whitening

BLOCKS = 6  # of the basis, before it restarts from its best vectors
_MOST_PASSES = 200
_ROUNDING = 1e-6  # of a residual, relative to the largest variance

log = logging.getLogger("eigenfold")


def largest_by_krylov(
    apply: Callable[[np.ndarray], np.ndarray], fresh: np.ndarray, count: int, wanted: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Values, vectors, residuals and passes. Each step adds the residuals that are still too large."""
    width, size = len(fresh), 0
    basis, products = (np.empty((BLOCKS * width, fresh.shape[1])) for _ in range(2))
    reduced = np.zeros((BLOCKS * width,) * 2)  # its upper triangle
    for passes in range(1, _MOST_PASSES + 1):
        # Residuals are orthogonal to the basis but for rounding, which the first whitening magnifies.
        fresh = _orthonormal(fresh)
        fresh = _orthonormal(fresh - (fresh @ basis[:size].T) @ basis[:size])
        added, size = slice(size, size + len(fresh)), size + len(fresh)
        basis[added], products[added] = fresh, apply(fresh)
        reduced[:size, added] = basis[:size] @ products[added].T
        values, rotation = (part.T[::-1].copy() for part in np.linalg.eigh(reduced[:size, :size], "U"))
        if size > (BLOCKS - 1) * width:
            for rows in (basis, products):
                rows[: 2 * width] = rotation[: 2 * width] @ rows[:size]
            size, rotation = 2 * width, np.eye(2 * width)
            reduced[:size, :size] = np.diag(values[:size])
        values, rotation = values[:width], rotation[:width]
        vectors = rotation @ basis[:size]
        fresh = rotation @ products[:size] - values[:, None] * vectors
        residuals = np.linalg.norm(fresh, axis=1)
        gaps = np.maximum(CLUSTER * values, values - values[-1])
        is_open = residuals > np.maximum(tolerance * gaps, _ROUNDING * values[0])
        log.info("pass %d: %d of %d axes found", passes, np.sum(~is_open[:wanted]), wanted)
        if not is_open[:wanted].any():
            return values[:count], vectors[:count], residuals[:count], passes
        fresh = fresh[is_open]
    raise ConvergenceError(f"the principal axes had not settled after {_MOST_PASSES} passes; raise tolerance")


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    return whitening(rows @ rows.T).T @ rows
