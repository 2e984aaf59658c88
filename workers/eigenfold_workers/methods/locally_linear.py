"""Locally linear embedding (Roweis and Saul, 2000) and tangent space alignment (Zhang and Zha, 2004).

Both take the lowest eigenvectors of a sum of local projections M. Its eigenvalues fall like n⁻², to
1e-11 at 20,000 rows, so more rows add rounding and no accuracy: M is built on that many landmarks, in
float64, and factorised as a band, whose size is known beforehand. Coordinates have unit variance.
"""

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from eigenfold_core.errors import ConvergenceError, InputError
from eigenfold_core.kernels.lists import nodes_in
from eigenfold_core.local import barycentric_weights, batches, tangent_bases
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.landmarks.choice import Chosen, landmark_count
from eigenfold_workers.methods.base import SPARE, Fitted, Job, Needs, skewed_positive, sparse_rows
from eigenfold_workers.methods.laid_out import Layout, fit_landmarks
from eigenfold_workers.methods.stages import Stages, graph_needs

_USUAL_LANDMARKS = 20_000
_USUAL_BAND_BYTES = 400_000_000  # about five seconds of factorising
_FEWEST_LANDMARKS = 2048  # whose band fits any task
_DENSE_UP_TO = 300
_SHIFT = 1e-14  # of M's largest entry: just enough to make it definite
_BYTES_PER_ENTRY = 48


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    if settings.n_neighbors <= settings.n_components + (settings.method == "ltsa"):
        raise InputError(
            f"{settings.method} needs n_neighbors well above n_components; raise one or lower the other"
        )
    if settings.n_components > n_features:
        raise InputError(f"{n_features} features give at most as many components; ask for fewer")
    least = _FEWEST_LANDMARKS * (
        8 * _FEWEST_LANDMARKS + 4 * n_features + _entries(settings) * _BYTES_PER_ENTRY
    )
    return graph_needs(n_rows, n_features, settings, 0) + Needs(least, 0, 0, 5 + n_rows * 1e-5)


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    count = landmark_count(n_rows, n_features, settings.n_neighbors, settings, budget)
    each = 4 * n_features + _entries(settings) * _BYTES_PER_ENTRY
    if settings.landmarks == "auto":
        return min(count, _USUAL_LANDMARKS, max(_FEWEST_LANDMARKS, budget.lone_task_bytes // (2 * each)))
    if count * each > budget.lone_task_bytes:
        raise budget.refusal(
            f"{settings.method} on {count:,} landmarks", count * each, "keep fewer landmarks"
        )
    return count


def fit(job: Job) -> Fitted:
    runner, settings = job.runner, job.settings.model_copy(update={"bandwidth": "adaptive"})
    stages, room = Stages(job, settings), int(0.8 * runner.budget.lone_task_bytes)
    is_auto = settings.landmarks == "auto"

    def lay_out(chosen: Chosen) -> Layout | None:
        found = runner.one(_solve, chosen, settings, min(room, _USUAL_BAND_BYTES) if is_auto else room)
        if isinstance(found, Layout):
            return found
        if is_auto:
            return None
        what = f"{settings.method} on {len(chosen.nodes):,} landmarks"
        raise runner.budget.refusal(what, int(found / 0.8), "keep fewer landmarks")

    count = landmarks(len(stages.nodes), stages.nodes.n_features, settings, runner.budget)
    return fit_landmarks(stages, count, "barycentric", lay_out)


def _entries(settings: ModelSettings) -> int:
    """About how many entries a row of M has."""
    return min(12 * settings.n_neighbors, _FEWEST_LANDMARKS)


def _solve(chosen: Chosen, settings: ModelSettings, room: int) -> Layout | int:
    """The layout or, if it is more than `room`, the bytes that the band would take."""
    rows = chosen.nodes.table.whole("rows")
    near = nodes_in(chosen.graph.lists.whole("lists"))[:, : chosen.graph.k].astype(np.int32)
    matrix = _lle(rows, near) if settings.method == "lle" else _ltsa(rows, near, settings.n_components)
    size, count = len(rows), min(settings.n_components + SPARE, len(rows) - 1)
    if size <= max(_DENSE_UP_TO, 4 * count):
        lifted = matrix.toarray() + matrix.diagonal().sum() / size  # the constant now lies above the rest
        values, vectors = scipy.linalg.eigh(lifted, subset_by_index=(0, count - 1))
    else:
        order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
        lower = sparse.tril(matrix[order][:, order], format="coo")
        if (needed := 8 * size * int((lower.row - lower.col).max() + 1)) > room and size > _FEWEST_LANDMARKS:
            return needed
        values, vectors = _lowest(lower, count, settings.seed)
        vectors = vectors[np.argsort(order)]
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)[: settings.n_components]
    errors = residuals / max(values[-1] - values[settings.n_components - 1], 1e-12)
    report = {"solver": "direct", "residuals": residuals.tolist(), "errors": errors.tolist()}
    return Layout(skewed_positive(vectors) * np.sqrt(size), report, values.tolist())


def _lle(rows: np.ndarray, near: np.ndarray) -> sparse.csr_array:
    """(I - W)ᵀ (I - W)"""
    misfit = sparse.eye_array(len(rows)) - sparse_rows(barycentric_weights(rows, rows, near), near, len(rows))
    return sparse.csr_array(misfit.T @ misfit)


def _ltsa(rows: np.ndarray, near: np.ndarray, dimension: int) -> sparse.csr_array:
    """The sum over patches of I - G Gᵀ, where G spans the constant and the tangent coordinates."""
    size, k = near.shape
    is_unlisted = np.bincount(near.ravel(), minlength=size) == 0
    near[is_unlisted, -1] = np.flatnonzero(is_unlisted)  # in no patch, a row would be free to fly off
    total = sparse.csr_array(sparse.diags_array(np.bincount(near.ravel(), minlength=size).astype(float)))
    for some in batches(size, k * (dimension + 1)):
        bases = tangent_bases(rows, near[some], dimension).mT
        bases = np.concatenate([np.full((len(bases), 1, k), k**-0.5), bases], axis=1)
        spans = sparse_rows(bases, np.repeat(near[some], dimension + 1, axis=0), size)
        total = total - spans.T @ spans
    return sparse.csr_array(total)


def _lowest(lower: sparse.coo_array, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest eigenpairs besides the constant, by Lanczos on the inverse."""
    size, shift = lower.shape[0], _SHIFT * lower.data.max()
    while True:
        band = np.zeros(((lower.row - lower.col).max() + 1, size), order="F")
        band[lower.row - lower.col, lower.col] = lower.data
        band[0] += shift
        try:
            band = scipy.linalg.cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
            break
        except scipy.linalg.LinAlgError:
            del band
            shift *= 100

    def inverse(vector: np.ndarray) -> np.ndarray:
        solved = scipy.linalg.cho_solve_banded((band, True), vector - vector.mean(), check_finite=False)
        return solved - solved.mean()

    start = np.random.default_rng(seed).normal(size=size)
    try:
        operator = LinearOperator((size, size), inverse, dtype=float)
        inverses, vectors = eigsh(operator, count, tol=1e-7, v0=start - start.mean(), maxiter=200)
    except ArpackNoConvergence:
        raise ConvergenceError("the local fits leave the embedding undecided; use more neighbors") from None
    return 1 / inverses[::-1] - shift, vectors[:, ::-1]
