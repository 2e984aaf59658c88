"""The solver's loop: correct on the coarse level, filter (or run Lanczos), measure, until converged."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from eigenfold_core.coarse import CoarseProblem, Correction, Projections
from eigenfold_core.convergence import CLUSTER, Estimate, estimate, unfinished
from eigenfold_core.errors import ConvergenceError, InputError
from eigenfold_core.kernels.product import LANES
from eigenfold_core.native import make_room_for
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
_WIDE_GAP = 0.01
_WARM_DEGREE, _WARM_CHURN = 10, 0.02  # from such a gap up, about the degree that so much churn needs
_BEYOND_LAST = 2.5  # the block ends near this many times the last stored gap
_SETTLING = 3  # times the usual first degree, for vectors that must then compete with traps


class Eigenpairs(BaseModel):
    vectors: Table  # of unit norm under the stationary distribution
    gaps: list[float]  # 1 - eigenvalue
    residuals: list[float]
    errors: list[float]
    solver: str
    passes: int
    top: float | None = None  # of the spectrum, unless it proved too low


@dataclass(frozen=True)
class Guess:
    """A previous version's eigenvectors."""

    vectors: Callable[[], Table]
    last_gap: float  # 1 - eigenvalue
    top: float | None
    churn: float  # the share of nodes that came or went, whichever is more

    @property
    def degree(self) -> int:
        """Of a first filter that is likely to be the last."""
        return min(round(_WARM_DEGREE * math.sqrt(max(self.churn / _WARM_CHURN, 1))), _MIN_DEGREE)

    @property
    def needs_only_filtering(self) -> bool:
        """Whether the shortest filter damps nearly all that lies outside the block."""
        return self.last_gap >= _WIDE_GAP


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
    runner: Runner, journal: Journal, nodes: Nodes, walk: Walk, settings: ModelSettings, guess: Guess | None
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

    is_rough, top = (guess.needs_only_filtering, guess.top) if guess else (False, None)
    level = journal.recall("coarse", CoarseLevel, [walk, width])
    level = level or build_coarse_level(runner, nodes, walk, width, is_rough, top)
    journal.record("coarse", [walk, width], level)
    coarse = CoarseProblem(*level.matrices(), size, width, settings.seed)
    space = Subspace(operator, level, nodes.table, width, _precision(coarse.start.values))
    tolerances = settings.tolerance * np.where(np.arange(count) < settings.n_components, 1, _SPARE_SLACK)
    solver, depends = _Solver(runner, settings, coarse, space, tolerances), [level, width, settings.solver]
    make_room_for(4 * size * width)
    if resumed := journal.recall("round", Round, depends):
        log.info("resumed after %d passes", resumed.passes)
    state, recorded = resumed or solver.start(guess), resumed

    while True:
        seen, passes = solver.measure(state.vectors), state.passes + 1
        if seen.excess > 1 and state.passes and not state.vectors.durable:  # the last round needs no record
            state = state.model_copy(update={"vectors": runner.made_durable(state.vectors)})
            journal.record("round", depends, state)
            if recorded:
                recorded.vectors.drop()
            recorded = state
        error = seen.excess * settings.tolerance
        log.info("pass %d: error %.2g, wanted %.2g", passes, error, settings.tolerance)
        if seen.excess <= 1:
            break
        if passes >= settings.max_passes:
            raise ConvergenceError(
                f"after {passes} passes the eigenvectors' error is {error:.2g}, not "
                f"{settings.tolerance}; raise max_passes or tolerance, or use more neighbors"
            )
        stale, state = state.vectors, solver.next_round(state, seen)
        if not stale.durable:
            stale.drop()

    vectors = solver.space.result(runner, state.vectors, seen.rotation[:, 1 : count + 1])
    if not state.vectors.durable:
        state.vectors.drop()
    return Eigenpairs(
        vectors=vectors,
        gaps=seen.values[1 : count + 1],
        residuals=seen.estimate.residuals,
        errors=seen.estimate.errors,
        solver=settings.solver,
        passes=passes,
        top=state.top if state.top < BOUND else None,
    )


class _Measured(NamedTuple):
    values: np.ndarray
    rotation: np.ndarray  # from the block to its Ritz vectors
    ritz: Projections
    correction: Correction  # of those
    estimate: Estimate
    excess: float


@dataclass
class _Solver:
    runner: Runner
    settings: ModelSettings
    coarse: CoarseProblem
    space: Subspace
    tolerances: np.ndarray

    def start(self, guess: Guess | None) -> Round:
        """No estimate of the error can see a vector that the block lacks, so the start must miss none."""
        runner, coarse, space, top = self.runner, self.coarse, self.space, self.space.coarse.top
        degree, above = _degree_to_reach(coarse.typical_energy, top), 0.0
        if mixed := coarse.start_beside_traps(space.coarse.n_traps):
            vectors, degree = space.start(runner, mixed), _SETTLING * degree
        elif guess:
            known = guess.vectors()
            vectors = space.start(runner, coarse.start_around(space.restricted(runner, known)), known)
            known.drop()
            if not guess.needs_only_filtering:  # they are smooth already, and need the correction first
                return Round(vectors=vectors, top=top)
            degree, above = guess.degree, _BEYOND_LAST * guess.last_gap
        else:
            vectors = space.start(runner, coarse.start)
        vectors, passes = self._improve(vectors, min(degree, self.settings.max_passes), above, top)
        return Round(vectors=vectors, passes=passes, top=top)

    def measure(self, vectors: Table) -> _Measured:
        coarse, measured = self.coarse, self.space.measure(self.runner, vectors)
        values, rotation = ritz_pairs(measured.stiffness, measured.gram, self.space.width)
        ritz, count = measured.of(rotation), len(self.tolerances)
        correction, resolution = coarse.correct(ritz, values), coarse.resolution(ritz, values)
        found = estimate(ritz, values, correction.values, resolution, coarse.stiffening(values), count)
        return _Measured(values, rotation, ritz, correction, found, (found.errors / self.tolerances).max())

    def next_round(self, state: Round, seen: _Measured) -> Round:
        # If the top was put too low, the filter has made the vectors above it grow.
        top, passes = BOUND if seen.values[-1] > 0.8 * state.top else state.top, state.passes + 1
        limit = max(state.degree_limit, _degree_to_reach(seen.estimate.resolution, top))
        limit = min(limit * (2 if seen.excess > state.excess / 4 else 1), _MAX_DEGREE)
        needed = _degree_needed(seen.estimate, self.tolerances, top)
        degree, correction = max(2, min(limit, needed, self.settings.max_passes - passes)), seen.correction
        self.space = space = replace(self.space, dtype=_precision(correction.values))

        # A pass over fewer vectors is cheaper, so finished ones sit out for as long as that makes progress.
        overlaps = correction.rotation + seen.ritz.restricted.T @ correction.coefficients
        active = unfinished(overlaps, seen.estimate.errors / self.tolerances, LANES)
        may_rest = self.settings.solver != "lanczos" and seen.excess < state.excess
        is_partial = may_rest and overlaps.shape == (space.width, space.width) and 0 not in active
        combined = replace(correction, rotation=seen.rotation @ correction.rotation)
        if is_partial:
            space, combined = replace(space, width=len(active)), combined.only(active)
        vectors = space.corrected(self.runner, state.vectors, combined, passes)
        vectors, spent = self._improve(vectors, degree, correction.values[-1], top)
        if is_partial:  # the others go without their correction, which is rough until filtered
            resting = seen.rotation @ np.delete(overlaps, active, axis=1)
            vectors = self.space.rejoined(self.runner, state.vectors, resting, vectors)
        return Round(vectors=vectors, passes=passes + spent, top=top, degree_limit=limit, excess=seen.excess)

    def _improve(self, start: Table, degree: int, above: float, top: float) -> tuple[Table, int]:
        """`above` is the largest Ritz value; a short filter cannot damp anything that low."""
        if self.settings.solver == "lanczos":
            steps = min(degree, MAX_BLOCKS)
            return lanczos(self.runner, self.space.operator, start, self.space.width, steps), steps
        low = min(max(above, lowest_damped(degree, top)), 0.9 * top)
        return filtered(self.runner, self.space.operator, start, degree, low, top), degree


def _precision(values: np.ndarray) -> type[np.floating]:
    return np.float64 if np.any(values[1:] < _FLOAT32_FROM) else np.float32


def _degree_to_reach(low: float, top: float) -> int:
    return min(max(math.ceil(DAMPING * math.sqrt(top / max(low, 1e-12))), _MIN_DEGREE), _MAX_DEGREE)


def _degree_needed(found: Estimate, tolerances: np.ndarray, top: float) -> int:
    """The degree at which the filter alone would finish, short of making the vectors dependent."""
    needed = np.arccosh(np.maximum(1.2 * found.errors / tolerances, 1)) / (2 * np.sqrt(found.gaps / top))
    return math.ceil(min(needed.max(), 4.5 * math.sqrt(top / found.above)))
