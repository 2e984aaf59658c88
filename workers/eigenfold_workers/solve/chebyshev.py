"""The Chebyshev filter: the polynomial in A that is 1 at 0 and smallest on [low, top].

It needs no reduction between passes (Zhou and Saad, 2007).
"""

from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.operator import Operator

DAMPING = 2.2  # a filter shrinks all above its low end by cosh(2 * this), which is 40


def lowest_damped(degree: int, top: float) -> float:
    return top * (DAMPING / degree) ** 2


def filtered(
    runner: Runner, operator: Operator, vectors: Table, degree: int, low: float, top: float
) -> Table:
    """The filtered vectors, in a new table. `vectors` is dropped."""
    centre, ratio = (top + low) / 2, ((top - low) / (top + low)) ** 2
    earlier, momentum = None, 1.0
    for step in range(1, degree + 1):
        out, terms = vectors.like("x"), (-momentum / centre, 1, momentum - 1)
        runner.map(
            _pass, vectors.blocks, operator=operator, vectors=vectors, earlier=earlier, terms=terms, out=out
        )
        if earlier:
            earlier.drop()
        earlier, vectors = vectors, out
        momentum = 1 / (1 - ratio * momentum / (2 if step == 1 else 4))
    if earlier:
        earlier.drop()
    return vectors


def _pass(
    block: int,
    operator: Operator,
    vectors: Table,
    earlier: Table | None,
    terms: tuple[float, float, float],
    out: Table,
) -> None:
    operator.share(out, block, earlier, x=operator.apply(block, vectors, earlier, terms)[1])
