"""The largest eigenvalue of A = I - P, which sets the interval that polynomials must damp.

It is at most 2, but on kNN graphs it is nearer 1.2, and knowing that saves a quarter of the passes.
"""

import math

import numpy as np
import scipy.linalg

from eigenfold_core.grouping import scramble
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.operator import Operator

BOUND = 2.0
_STEPS = 8
_MARGIN = 1.08


def estimate_top(runner: Runner, operator: Operator, nodes: Table) -> float:
    """From a few Lanczos steps within each block; the top eigenvectors sit on a handful of rows."""
    found = max(runner.map(_top_of_block, nodes.blocks, operator=operator, nodes=nodes))
    return min(math.ceil(20 * _MARGIN * max(found, 1)) / 20, BOUND)


def _top_of_block(block: int, operator: Operator, nodes: Table) -> float:
    matrix, mass = operator.matrix(block), operator.mass(block)
    count = len(matrix)
    padded = np.ones(count + len(matrix.ghosts))
    leaving = matrix @ padded
    padded[count:] = 0
    vector, earlier = scramble(nodes.get(block, "hashes"), 0).view(np.int64) / 2.0**63, np.zeros(count)
    diagonal, beside = [], []
    for _ in range(_STEPS):
        length = math.sqrt(mass @ vector**2)
        if length < 1e-9:
            break
        padded[:count] = vector / length
        vector = leaving * padded[:count] - matrix @ padded - length * earlier
        earlier = padded[:count].copy()
        diagonal.append((mass * earlier) @ vector)
        beside.append(length)
        vector -= diagonal[-1] * earlier
    return float(scipy.linalg.eigvalsh_tridiagonal(diagonal, beside[1:])[-1]) if diagonal else 0
