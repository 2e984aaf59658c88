"""Block Lanczos with full reorthogonalisation, restarted from its Ritz vectors in each round.

The Gram matrices are measured, not assumed, so lost orthogonality cannot give a wrong result.
"""

import numpy as np

from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_core.ritz import ritz_pairs, whitening
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.operator import Operator, strips, weighted

MAX_BLOCKS = 16  # of the basis, all kept in scratch


def lanczos(runner: Runner, operator: Operator, vectors: Table, width: int, steps: int) -> Table:
    """The best vectors of the Krylov space of `vectors`, in a new table. `vectors` is dropped."""
    basis, gram, stiffness = [vectors], np.zeros((0, 0)), np.zeros((0, 0))
    while True:
        product = vectors.like("product")
        found = runner.map(_extend, vectors.blocks, operator=operator, basis=basis, product=product)
        inner, squares = (np.sum(parts, axis=0) for parts in zip(*found, strict=True))
        gram, stiffness = _grown(gram, inner[:, :width]), _grown(stiffness, inner[:, width:])
        if len(basis) == steps:
            break
        unit = whitening(gram)
        along = unit @ (unit.T @ inner[:, width:])
        normalise = whitening(squares - inner[:, width:].T @ along, np.diag(squares))
        coefficients = np.vstack([-along, np.eye(width)]) @ normalise
        basis.append(_combination(runner, operator, [*basis, product], coefficients, width))
        product.drop()
    best = _combination(runner, operator, basis, ritz_pairs(stiffness, gram, width)[1], width)
    for table in (*basis, product):
        table.drop()
    return best


def _grown(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A symmetric matrix with further columns."""
    return np.hstack([np.vstack([matrix, columns[: len(matrix)].T]), columns])


def _extend(
    block: int, operator: Operator, basis: list[Table], product: Table
) -> tuple[np.ndarray, np.ndarray]:
    """With V the newest block: basisᵀ M [V, A V], and (A V)ᵀ M A V."""
    newest, applied = operator.apply(block, basis[-1])
    product.put(block, x=applied)
    roots = np.sqrt(operator.mass(block))

    def against(x: np.ndarray) -> np.ndarray:
        return sum(weighted(roots, s, x).T @ weighted(roots, s, newest, applied) for s in strips(len(x)))  # type: ignore[return-value]

    return np.vstack([against(table.get(block, "x")) for table in basis]), against(applied)[
        :, newest.shape[1] :
    ]


def _combination(
    runner: Runner, operator: Operator, tables: list[Table], coefficients: np.ndarray, width: int
) -> Table:
    out, padded = tables[0].like("x"), np.pad(coefficients, ((0, 0), (0, width - coefficients.shape[1])))
    runner.map(_combine, out.blocks, operator=operator, tables=tables, coefficients=padded, out=out)
    return out


def _combine(
    block: int, operator: Operator, tables: list[Table], coefficients: np.ndarray, out: Table
) -> None:
    total = np.zeros(tables[0].get(block, "x").shape)
    for table, part in zip(tables, np.split(coefficients, len(tables)), strict=True):
        x = table.get(block, "x")
        for strip in strips(len(x)):
            total[strip] += x[strip] @ part
    combined = aligned_empty(x.shape, x.dtype)
    combined[:] = total
    operator.share(out, block, x=combined)
