"""Principal component analysis. It needs no graph."""

import math

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.manifest import LinearRecord
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors import PROJECTOR, raw_projector
from eigenfold_core.settings import ModelSettings
from eigenfold_workers import principal
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.landmarks.index import novelty_threshold
from eigenfold_workers.methods.base import SPARE, Fitted, Job, Needs, check_spread
from eigenfold_workers.preparing import choose_preparation


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    most, count = min(n_rows - 1, n_features), settings.n_components + SPARE
    if most < 1:
        raise InputError(f"{n_rows} rows are too few for {settings.method}; use more rows")
    if settings.n_components > most:
        raise InputError(
            f"{n_rows} rows of {n_features} features give at most {most} components; ask for fewer"
        )
    held, vectors = principal.bytes_needed(n_features, count), 4 * n_rows * count
    axes = 8 * n_features * (count + 1)
    return Needs(
        held, vectors + held // 5, 2 * vectors + axes, principal.core_seconds(n_rows, n_features, count)
    )


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> None:
    return None


def fit(job: Job) -> Fitted:
    runner, slabs, settings = job.runner, job.scan.slabs, job.settings
    # Principal axes in front of principal axes would change nothing.
    prepare = choose_preparation(runner, job.journal, job.scan, settings.model_copy(update={"pca": None}))
    count = min(settings.n_components + SPARE, slabs.source.n_rows - 1, prepare.width)

    with job.journal.timed("solve"):
        spare = count - settings.n_components
        found = principal.principal_axes(
            runner, slabs, prepare, count, settings.tolerance, settings.seed, spare
        )
        check_spread(math.sqrt(max(found.variances[0], 0)) / prepare.scale)
        left_out = (found.total - found.variances.sum()) / max(prepare.width - count, 1)
        variances = np.maximum([*found.variances, left_out], principal.NEGLIGIBLE * found.variances[0])
        arrays = {"axes": found.axes, "variances": variances, **found.centred.arrays()}
        threshold = _threshold(arrays, found.centred, job.scan.sample[:4096])

    with job.journal.timed("write"):
        job.draft.write(PROJECTOR, **arrays)
        vectors = principal.scores(runner, slabs, found)

    shown = slice(settings.n_components)
    report = {
        "solver": "randomized" if found.passes else "direct",
        "passes": found.passes,
        "residuals": found.residuals[shown] / prepare.scale**2,
        "errors": (found.residuals / variances[:-1])[shown],
    }
    return Fitted(
        vectors=vectors,
        factors=found.deviations / prepare.scale,
        eigenvalues=np.maximum(found.variances, 0) / prepare.scale**2,
        projector=LinearRecord(novelty_threshold=threshold),
        report=report,
    )


def _threshold(arrays: dict[str, np.ndarray], prepare: Preparation, sample: np.ndarray) -> float:
    uncalibrated = raw_projector(LinearRecord(novelty_threshold=1), arrays, prepare.metric)
    parts = np.array_split(sample, 1 + sample.size // (1 << 20))
    return novelty_threshold(np.concatenate([uncalibrated.extend(prepare(part)[0])[1] for part in parts]))
