"""Classical MDS and kernel PCA, from the similarities of every row to at most a few thousand landmarks.

The landmarks' centred similarity matrix gives eigenvectors, which the Nyström formula carries to all
rows (de Silva and Tenenbaum, 2004). Twice as many as are wanted are carried, and then turned onto
the principal axes of all the rows. Where every row is a landmark, this is the exact method.
"""

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import eigsh

from eigenfold_core.alignment import relative_error
from eigenfold_core.errors import InputError
from eigenfold_core.manifest import GramRecord
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors import PROJECTOR, raw_projector
from eigenfold_core.projectors.gram import GramProjector, similarities
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Slabs
from eigenfold_workers.landmarks.index import novelty_threshold
from eigenfold_workers.methods.base import SPARE, Fitted, Job, Needs, check_spread, skewed_positive
from eigenfold_workers.preparing import choose_preparation
from eigenfold_workers.principal import decorrelated

USUAL_LANDMARKS, MOST_LANDMARKS = 2048, 4096
_SMALLEST_VALUE = 1e-6  # of the largest: below this an eigenvalue is the rounding of float32 distances
_DENSE_UP_TO = 512
_SCALE_RANK = 8


def carried(n_components: int) -> int:
    return 2 * (n_components + SPARE) + 8


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    if n_rows <= settings.n_components:
        raise InputError(
            f"{n_rows} rows are too few for n_components = {settings.n_components}; use more rows"
        )
    if settings.metric == "precomputed" and n_rows != n_features:
        raise InputError(
            f"precomputed distances must be square, not {n_rows} x {n_features}; check the input"
        )
    count, width = _count(n_rows, settings), carried(settings.n_components)
    model, seconds = count * 4 * (n_features + 2 * width), n_rows * count * (n_features * 4e-11 + 6e-9)
    return Needs(24 * count**2, 6 * n_rows * width, 4 * n_rows * width + model, seconds + 1)


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    return _count(n_rows, settings)


def fit(job: Job) -> Fitted:
    runner, scan, settings = job.runner, job.scan, job.settings
    prepare = choose_preparation(runner, job.journal, scan, settings)
    count = _count(len(scan.sample), settings)
    check_spread(count - 1)
    rows, numbers = prepare(scan.sample[:count])[0], scan.sample_rows[:count]
    arrays = prepare.arrays() | ({"columns": numbers} if settings.metric == "precomputed" else {"rows": rows})

    with job.journal.timed("solve"):
        record, solved, residuals = runner.one(_solve, rows, arrays, prepare.scale, settings)
        arrays |= solved
        rough = runner.scratch.table("carried", scan.slabs.starts)
        runner.map(
            _carry, rough.blocks, slabs=scan.slabs, record=record, arrays=arrays, prepare=prepare, out=rough
        )
        raw = min(settings.n_components + SPARE, len(residuals))
        vectors, deviations, affine = decorrelated(runner, rough, raw)
        rough.drop()

    unit = 1 if record.bandwidth else prepare.scale
    check_spread(deviations[0] / unit)
    arrays["coefficients"] = followed_by(arrays["coefficients"], affine) / unit
    job.draft.write(PROJECTOR, **arrays)
    shown = slice(settings.n_components)
    projected = raw_projector(record, arrays, settings.metric).extend(rows[:256])[0]
    fitted = vectors.take("vectors", numbers[:256]) * deviations / unit
    report = {
        "solver": "direct",
        "residuals": residuals[shown],
        "errors": residuals[shown],
        "landmarks": count,
        "bandwidth": record.bandwidth / prepare.scale or None,
        "projection_error": relative_error(projected[:, shown], fitted[:, shown]),
    }
    factors = deviations / unit
    return Fitted(vectors=vectors, factors=factors, eigenvalues=factors**2, projector=record, report=report)


def triangulation(similar: np.ndarray, least: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The affine map from a row's similarities to its coordinates, and each one's relative residual.

    `similar` holds those of the landmarks to each other, and is overwritten.
    """
    size, means = len(similar), similar.mean(axis=0)
    similar -= means
    similar -= (means - means.mean())[:, None]
    most = min(most, size - 1)
    if size <= max(_DENSE_UP_TO, 8 * most):
        values, vectors = scipy.linalg.eigh(similar, subset_by_index=(size - most, size - 1))
    else:
        values, vectors = eigsh(similar, most, which="LA", tol=1e-8, v0=np.cos(np.arange(size) ** 2))
    order = np.argsort(-values)[: np.sum(values > _SMALLEST_VALUE * max(values.max(), 1e-200))]
    if len(order) < least:
        raise InputError(f"these distances give at most {len(order)} components; ask for fewer")
    values, vectors = values[order], vectors[:, order] - vectors[:, order].mean(axis=0)
    vectors = skewed_positive(vectors)
    linear = vectors / np.sqrt(values)
    return np.vstack([linear, -means @ linear]), np.linalg.norm(similar @ vectors / values - vectors, axis=0)


def followed_by(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two affine maps as one. The last row of each is its constant term."""
    both = first @ second[:-1]
    both[-1] += second[-1]
    return both


def _count(n_rows: int, settings: ModelSettings) -> int:
    wanted = {"auto": USUAL_LANDMARKS, "all": n_rows}.get(str(settings.landmarks)) or int(settings.landmarks)
    if min(wanted, n_rows) > MOST_LANDMARKS:
        raise InputError(f"{settings.method} takes at most {MOST_LANDMARKS:,} landmarks; keep fewer")
    return min(wanted, n_rows)


def _solve(
    rows: np.ndarray, arrays: dict[str, np.ndarray], scale: float, settings: ModelSettings
) -> tuple[GramRecord, dict[str, np.ndarray], np.ndarray]:
    measuring = raw_projector(GramRecord(novelty_threshold=1, bandwidth=0), arrays, settings.metric)
    assert isinstance(measuring, GramProjector)
    squares = measuring.squares(rows)
    if "columns" in arrays:
        _check_distances(rows[:, arrays["columns"]])
    squares = (squares + squares.T) / 2
    np.fill_diagonal(squares, np.inf)
    ranked = np.sqrt(np.sort(squares, axis=1)[:, :-1])
    scales = np.maximum(ranked[:, min(_SCALE_RANK, len(rows) - 1) - 1], 1e-15)
    threshold = novelty_threshold(ranked[:, 0] / scales[squares.argmin(axis=1)])
    bandwidth = 0.0
    if settings.method == "kernel-pca":
        typical = float(np.median(ranked[:, len(rows) // 2 - 1]))
        bandwidth = typical if isinstance(settings.bandwidth, str) else settings.bandwidth * scale
    del ranked
    np.fill_diagonal(squares, 0)
    coefficients, residuals = triangulation(
        similarities(squares, bandwidth), settings.n_components, carried(settings.n_components)
    )
    record = GramRecord(novelty_threshold=threshold, bandwidth=bandwidth)
    return record, {"coefficients": coefficients, "scales": scales}, residuals


def _check_distances(matrix: np.ndarray) -> None:
    slack = 1e-3 * np.abs(matrix).max()
    if matrix.min() < -slack or matrix.diagonal().max() > slack or np.abs(matrix - matrix.T).max() > slack:
        raise InputError(
            "precomputed distances must be symmetric, not negative, and 0 on the diagonal; "
            "pass distances, not similarities"
        )


def _carry(
    slab: int,
    slabs: Slabs,
    record: GramRecord,
    arrays: dict[str, np.ndarray],
    prepare: Preparation,
    out: Table,
) -> None:
    raw = raw_projector(record, arrays, prepare.metric).extend(slabs.prepared(slab, prepare))[0]
    out.put(slab, **{"0": raw.astype(np.float32)})
