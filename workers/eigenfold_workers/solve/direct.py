"""A dense solve, for graphs so small that it is quicker than any iteration."""

import numpy as np
import scipy.linalg
from scipy import sparse

from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.operator import Operator


def solve_directly(count: int, operator: Operator, out: Table) -> tuple[np.ndarray, np.ndarray]:
    """Store the lowest `count` non-trivial vectors, and return their values and residuals."""
    table, bands = operator.table, []
    for block in table.blocks:
        matrix = operator.matrix(block)
        columns = matrix.nodes(table.starts[block])[matrix.columns]
        bands.append(
            sparse.csr_array((matrix.values, columns, matrix.indptr), (len(matrix), table.size), float)
        )
    mass = np.concatenate([operator.mass(block) for block in table.blocks])
    linked = np.flatnonzero(mass)
    mass, roots = mass[linked], np.sqrt(mass[linked])
    flows = sparse.vstack(bands, format="csr")[linked][:, linked].toarray() * mass[:, None]
    flows = (flows + flows.T) / 2
    laplacian = (np.diag(flows.sum(axis=1)) - flows) / roots / roots[:, None]
    # Lifting the trivial vector above the spectrum keeps it apart from eigenvalues near zero.
    values, vectors = scipy.linalg.eigh(
        laplacian + 3 * np.outer(roots, roots), subset_by_index=(0, count - 1)
    )
    residuals = np.linalg.norm(laplacian @ vectors - vectors * values, axis=0)
    vectors /= roots[:, None]
    everywhere = np.zeros((table.size, count), np.float32)
    everywhere[linked] = vectors * np.where(mass @ vectors**3 < 0, -1, 1)
    for block in table.blocks:
        out.put(block, vectors=everywhere[slice(*table.span(block))])
    return values, residuals
