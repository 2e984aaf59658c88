"""Principal component analysis, from the covariance matrix in float64. It needs no graph."""

import math

import numpy as np
import scipy.linalg

from eigenfold_core.errors import InputError
from eigenfold_core.manifest import LinearRecord
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.projectors.linear import LinearProjector
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Slabs
from eigenfold_workers.landmarks.index import NOVEL_SHARE
from eigenfold_workers.methods.base import Fitted, Job, Needs
from eigenfold_workers.solve.operator import strips
from eigenfold_workers.solve.rounds import SPARE

MAX_FEATURES = 16_384
_NEGLIGIBLE = 1e-12  # of the largest variance: below this it is float32 rounding
_GRADED = 1e-8  # a ratio of features' variances
_WIDEST = 1e32  # leaves coordinates a factor of a million to either end of float32's range


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    most = min(n_rows - 1, n_features)
    if most < 1:
        raise InputError(f"{n_rows} rows are too few for pca; use more rows")
    if settings.n_components > most:
        raise InputError(
            f"{n_rows} rows of {n_features} features give at most {most} components; ask for fewer"
        )
    if n_features > MAX_FEATURES:
        raise InputError(f"pca takes at most {MAX_FEATURES:,} features, not {n_features:,}; select fewer")
    raw = 4 * (settings.n_components + SPARE)
    seconds = n_rows * n_features * (n_features * 2e-11 + 8e-9) + n_features**3 * 1e-10
    return Needs(40 * n_features**2, n_rows * raw + 8 * n_features**2, 2 * n_rows * raw, seconds)


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> None:
    return None


def fit(job: Job) -> Fitted:
    runner, slabs, settings = job.runner, job.scan.slabs, job.settings
    prepare = Preparation.choose(job.scan.sample[:512], settings.metric)
    sample, n_rows = prepare(job.scan.sample[:4096])[0], slabs.source.n_rows
    count = min(settings.n_components + SPARE, n_rows - 1, sample.shape[1])

    with job.journal.timed("solve"):
        centre, moments = sample.mean(axis=0, dtype=np.float64), runner.scratch.table("moments")
        groups = np.array_split(np.array(slabs.numbers), min(runner.budget.slots, len(slabs.numbers)))
        runner.map(
            _add_moments, range(len(groups)), groups, slabs=slabs, prepare=prepare, centre=centre, out=moments
        )
        offset, variances, axes, total, residuals = runner.one(
            _principal_axes, moments, len(groups), n_rows, count
        )
        moments.drop()
        _check_spread(variances[0], prepare.scale)
        floor, left_out = _NEGLIGIBLE * variances[0], (total - variances.sum()) / max(len(axes) - count, 1)
        arrays = {
            "mean": centre + offset,
            "axes": axes,
            "variances": np.maximum([*variances, left_out], floor),
            **prepare.arrays(),
        }
        identity = {"rotation": np.eye(count), "offset": np.zeros(count)}
        uncalibrated = LinearProjector(LinearRecord(novelty_threshold=1), arrays | identity, settings.metric)
        threshold = float(np.quantile(uncalibrated.extend(sample)[1], 1 - NOVEL_SHARE)) * (1 + 1e-4)

    with job.journal.timed("write"):
        job.draft.write(PROJECTOR, **arrays)
        deviations, vectors = np.sqrt(arrays["variances"][:-1]), runner.scratch.table("scores", slabs.starts)
        runner.map(
            _score,
            slabs.numbers,
            slabs=slabs,
            prepare=prepare,
            mean=arrays["mean"],
            axes=axes / deviations,
            out=vectors,
        )

    errors = (residuals / np.maximum(variances, floor))[: settings.n_components]
    report = {
        "solver": "direct",
        "residuals": residuals[: settings.n_components] / prepare.scale**2,
        "errors": errors,
    }
    return Fitted(
        vectors=vectors,
        factors=deviations / prepare.scale,
        eigenvalues=np.maximum(variances, 0) / prepare.scale**2,
        projector=LinearRecord(novelty_threshold=threshold),
        report=report,
    )


def _check_spread(variance: float, scale: float) -> None:
    """`variance` is the largest, in prepared units."""
    if variance <= 0:
        raise InputError("all rows are identical, so there is nothing to embed; check the input")
    if not 1 / _WIDEST < (deviation := math.sqrt(variance) / scale) < _WIDEST:
        raise InputError(
            f"the rows' spread of {deviation:.0e} does not suit float32 coordinates; rescale them"
        )


def _add_moments(
    group: int, numbers: np.ndarray, slabs: Slabs, prepare: Preparation, centre: np.ndarray, out: Table
) -> None:
    sums, squares = np.zeros(len(centre)), np.zeros((len(centre), len(centre)))
    for slab in numbers:
        rows = slabs.prepared(slab, prepare)
        for strip in strips(len(rows)):
            centred = rows[strip] - centre
            sums += centred.sum(axis=0)
            squares += centred.T @ centred
    out.put(group, sums=sums, squares=squares)


def _principal_axes(
    moments: Table, n_groups: int, n_rows: int, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, np.ndarray]:
    """The mean less the centre, the variances, the axes, the total variance and the residuals."""
    offset = np.sum([moments.get(group, "sums") for group in range(n_groups)], axis=0) / n_rows
    covariance = -n_rows * np.outer(offset, offset)
    for group in range(n_groups):
        covariance += moments.get(group, "squares")
    covariance /= n_rows - 1
    variances, axes = _largest_eigenpairs(covariance, count)
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)])  # scikit-learn's signs
    residuals = np.linalg.norm(covariance @ axes - axes * variances, axis=0)
    return offset, variances, axes, float(np.trace(covariance)), residuals


def _largest_eigenpairs(covariance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a feature dwarfs the others, only a full solve with the largest first keeps their digits."""
    size, order = len(covariance), np.argsort(-covariance.diagonal())
    is_graded = covariance.diagonal()[order[count - 1]] < _GRADED * covariance.diagonal().max()
    values, vectors = scipy.linalg.eigh(
        covariance[np.ix_(order, order)].T,  # in LAPACK's layout, so that it is not copied again
        overwrite_a=True,
        subset_by_index=None if is_graded else (size - count, size - 1),
    )
    return values[::-1][:count], vectors[:, ::-1][np.argsort(order), :count]


def _score(
    slab: int, slabs: Slabs, prepare: Preparation, mean: np.ndarray, axes: np.ndarray, out: Table
) -> None:
    rows = slabs.prepared(slab, prepare)
    scores = np.empty((len(rows), axes.shape[1]), np.float32)
    for strip in strips(len(rows)):
        scores[strip] = (rows[strip] - mean) @ axes
    out.put(slab, vectors=scores)
