"""The solver's loop: correct on the coarse level, filter (or run Lanczos), measure, until converged."""

import math
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from eigenfold_core.coarse import CoarseProblem, Correction
from eigenfold_core.convergence import CLUSTER, Estimate, estimate
from eigenfold_core.errors import ConvergenceError, InputError
from eigenfold_core.kernels.product import LANES
from eigenfold_core.ritz import ritz_pairs
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.walk import Walk
from eigenfold_workers.solve.aggregation import CoarseLevel, build_coarse_level
from eigenfold_workers.solve.chebyshev import DAMPING, filtered, lowest_damped
from eigenfold_workers.solve.direct import solve_directly
from eigenfold_workers.solve.lanczos import MAX_BLOCKS, lanczos
from eigenfold_workers.solve.operator import Operator
from eigenfold_workers.solve.subspace import Subspace
from eigenfold_workers.solve.top import BOUND

SPARE = 4  # vectors beyond those asked for, which absorb a swap at the cut in a re-fit
_SPARE_SLACK = 4  # their tolerance, relative to the others'
_DIRECT_UP_TO = 400
_FLOAT32_FROM = 2e-7  # for smaller eigenvalues, rounding the vectors to float32 hides their error
_MIN_DEGREE = 16  # a round's other work is worth about 6 passes
_MAX_DEGREE = 400
_SETTLING = 3  # times the usual first degree, for vectors that must then compete with traps


class Eigenpairs(BaseModel):
    vectors: Table  # of unit norm under the stationary distribution
    gaps: list[float]  # 1 - eigenvalue
    residuals: list[float]
    errors: list[float]
    solver: str
    passes: int


class Round(BaseModel):
    """All that a killed solver needs to go on."""

    vectors: Table
    top: float
    passes: int = 0
    degree_limit: int = 0
    excess: float = 1e300  # the worst error over its tolerance, before this round


def block_width(n_components: int) -> int:
    """The constant, the wanted vectors, and guards that open a gap above them."""
    wanted = n_components + SPARE
    return LANES * math.ceil((1 + wanted + max(8, wanted // 3)) / LANES)


def solve(
    runner: Runner, journal: Journal, nodes: Nodes, walk: Walk, settings: ModelSettings, guess: Table | None
) -> Eigenpairs:
    operator, size = Operator(walk.table, walk.total_mass), len(nodes) - walk.island_nodes
    count, width = min(settings.n_components + SPARE, size - 1), block_width(settings.n_components)
    if count < settings.n_components:
        raise InputError(f"{size} connected rows give at most {size - 1} components; ask for fewer")
    if size <= max(_DIRECT_UP_TO, 4 * width):
        out = walk.table.like("vectors", durable=True)
        gaps, residuals = runner.one(solve_directly, count, operator=operator, out=out)
        errors = residuals / (CLUSTER * np.maximum(gaps, 1e-12))
        return Eigenpairs(
            vectors=out, gaps=gaps, residuals=residuals, errors=errors, solver="direct", passes=0
        )

    level = journal.recall("coarse", CoarseLevel, walk) or build_coarse_level(runner, nodes, walk)
    journal.record("coarse", walk, level)
    coarse = CoarseProblem(*level.matrices(), size, width, settings.seed)
    space = Subspace(operator, level, nodes.table, width, _precision(coarse.start.values))
    tolerances = settings.tolerance * np.where(np.arange(count) < settings.n_components, 1, _SPARE_SLACK)

    def improve(start: Table, degree: int, above: float, top: float) -> tuple[Table, int]:
        """`above` is the largest Ritz value; a short filter cannot damp anything that low."""
        if settings.solver == "lanczos":
            return lanczos(runner, operator, start, width, min(degree, MAX_BLOCKS)), min(degree, MAX_BLOCKS)
        low = min(max(above, lowest_damped(degree, top)), 0.9 * top)
        return filtered(runner, operator, start, degree, low, top), degree

    depends = [level, width, settings.solver]
    if state := journal.recall("round", Round, depends):
        log.info("resumed after %d passes", state.passes)
    else:
        # No estimate of the error can see a vector that the block lacks, so the start must miss none.
        widespread = coarse.start_beside_traps(level.n_traps)
        known = None if widespread else guess
        state = Round(vectors=space.start(runner, widespread or coarse.start, known), top=level.top)
        if guess:
            guess.drop()
        if not known:  # known vectors are smooth already, and need the coarse correction first
            degree = _degree_to_reach(coarse.typical_energy, level.top) * (_SETTLING if widespread else 1)
            vectors, passes = improve(state.vectors, min(degree, settings.max_passes), 0, level.top)
            state = Round(vectors=vectors, passes=passes, top=level.top)
            journal.record("round", depends, state)

    while True:
        measured = space.measure(runner, state.vectors)
        values, rotation = ritz_pairs(measured.stiffness, measured.gram, width)
        ritz, passes = measured.of(rotation), state.passes + 1
        correction = coarse.correct(ritz, values)
        found = estimate(
            ritz, values, correction.values, coarse.resolution(ritz, values), coarse.stiffening(values), count
        )
        excess = float((found.errors / tolerances).max())
        log.info("pass %d: error %.2g, wanted %.2g", passes, excess * settings.tolerance, settings.tolerance)
        if excess <= 1:
            break
        if passes >= settings.max_passes:
            raise ConvergenceError(
                f"after {passes} passes the eigenvectors' error is {excess * settings.tolerance:.2g}, not "
                f"{settings.tolerance}; raise max_passes or tolerance, or use more neighbors"
            )
        # If the top was put too low, the filter has made the vectors above it grow.
        top = BOUND if values[-1] > 0.8 * state.top else state.top
        limit = max(state.degree_limit, _degree_to_reach(found.resolution, top))
        limit = min(limit * (2 if excess > state.excess / 4 else 1), _MAX_DEGREE)
        degree = max(2, min(limit, _degree_needed(found, tolerances, top), settings.max_passes - passes))
        space = replace(space, dtype=_precision(correction.values))
        combined = Correction(correction.values, rotation @ correction.rotation, correction.coefficients)
        vectors, spent = improve(
            space.corrected(runner, state.vectors, combined, passes), degree, correction.values[-1], top
        )
        stale, state = (
            state.vectors,
            Round(vectors=vectors, passes=passes + spent, top=top, degree_limit=limit, excess=excess),
        )
        journal.record("round", depends, state)
        stale.drop()

    return Eigenpairs(
        vectors=space.result(runner, state.vectors, rotation[:, 1 : count + 1]),
        gaps=values[1 : count + 1],
        residuals=found.residuals,
        errors=found.errors,
        solver=settings.solver,
        passes=passes,
    )


def _precision(values: np.ndarray) -> type[np.floating]:
    return np.float64 if np.any(values[1:] < _FLOAT32_FROM) else np.float32


def _degree_to_reach(low: float, top: float) -> int:
    return min(max(math.ceil(DAMPING * math.sqrt(top / max(low, 1e-12))), _MIN_DEGREE), _MAX_DEGREE)


def _degree_needed(found: Estimate, tolerances: np.ndarray, top: float) -> int:
    """The degree at which the filter alone would finish, short of making the vectors dependent."""
    needed = np.arccosh(np.maximum(1.2 * found.errors / tolerances, 1)) / (2 * np.sqrt(found.gaps / top))
    return math.ceil(min(needed.max(), 4.5 * math.sqrt(top / found.above)))
