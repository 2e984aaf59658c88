"""From a method's result to a finished version: align it, write its coordinates, and judge it."""

from datetime import UTC, datetime
from functools import partial
from operator import call
from typing import Any

import numpy as np

from eigenfold_core import quality
from eigenfold_core.alignment import ANCHORS, FRAME, Alignment
from eigenfold_core.arrays import write_group
from eigenfold_core.errors import DamagedError, InputError
from eigenfold_core.features import feature_arrays
from eigenfold_core.manifest import InputRecord, Manifest, ProjectorRecord, Quality, Report
from eigenfold_core.metrics import form_of
from eigenfold_core.preparation import ARRAYS, Preparation
from eigenfold_core.projectors import PROJECTOR, load_projector, raw_projector
from eigenfold_core.result import Projection
from eigenfold_core.settings import SPECTRAL, Metric, ModelSettings, Settings
from eigenfold_core.store import Version
from eigenfold_workers.clustering import find_discriminants, relabelled
from eigenfold_workers.coordinates import Totals, write_coordinates
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.gate import Served, failed_checks
from eigenfold_workers.inputs.labels import Labels
from eigenfold_workers.methods.base import Fitted, Job

_JUDGED_VALUES = 1 << 20
# With these unchanged, two fits estimate the same coordinates and can be aligned.
_MEANING = {
    *("method", "n_components", "n_neighbors", "edges", "metric", "standardize", "pca"),
    *("bandwidth", "alpha", "t", "perplexity", "min_dist", "clusters"),
}


def finish(
    job: Job, fitted: Fitted, labels: Labels, name: str, served: Served, settings: Settings
) -> Manifest:
    """Write what the version still lacks, and return its manifest."""
    draft, source, factors = job.draft, job.scan.slabs.source, np.array(fitted.factors)
    with job.journal.timed("write"):  # first, so that the disk is busy during the alignment
        draft.copy(job.runner, "", False, eigenvectors=Column(fitted.vectors, "vectors", dtype=np.float32))
    with job.journal.timed("align"):
        alignment, anchors, held_back = _align(
            job, fitted, labels.opened.features, served, settings.new_frame
        )
    discriminants = None
    if settings.clusters:
        with job.journal.timed("clusters"):
            discriminants = job.runner.one(
                find_discriminants, fitted.vectors, factors, settings.clusters, settings.seed
            )
            discriminants = relabelled(discriminants, *anchors) if anchors else discriminants
            draft.write(PROJECTOR, discriminants=discriminants)
    with job.journal.timed("write"):
        draft.write(PROJECTOR, rotation=alignment.rotation, offset=alignment.offset)
        draft.write("", factors=factors)
        draft.write(FRAME, **alignment.frame)
        _write_labels(job, labels)
        totals = write_coordinates(job, fitted, alignment, discriminants)
        write_group(draft.location)
        for group in {array.partition("/")[0] for array in draft.arrays if "/" in array}:
            write_group(draft.location / group)
    with job.journal.timed("judge"):
        measured: dict[str, Any] = {
            "quality": _quality(job, fitted, alignment, totals),
            "cluster_sizes": totals.cluster_sizes,
        }
        measured["gaps"] = _gaps(np.array(fitted.eigenvalues), settings)

    report = Report(
        rows=source.n_rows, drift=alignment.drift, seconds=job.journal.seconds, **measured, **fitted.report
    )
    if served.version and alignment.drift:
        held_back = failed_checks(report, served.version.manifest.report, settings.max_drift)
    return Manifest(
        version=name,
        created=datetime.now(UTC),
        settings=job.settings,
        input=InputRecord(
            source=source.name,
            rows=source.n_rows,
            features=source.n_features,
            fingerprint=job.scan.fingerprint,
        ),
        eigenvalues=fitted.eigenvalues,
        projector=fitted.projector,
        arrays=draft.arrays,
        report=report.model_copy(update={"held_back": held_back}),
    )


def _align(
    job: Job, fitted: Fitted, names: list[str] | None, served: Served, new_frame: bool
) -> tuple[Alignment, tuple[np.ndarray, np.ndarray] | None, list[str]]:
    """The alignment, the anchors' raw coordinates and served clusters, and what kept it from aligning."""
    hashes, anchors = job.scan.sample_hashes[:ANCHORS], job.scan.sample[:ANCHORS]
    own_frame = Alignment.first(hashes, len(fitted.factors), job.settings.n_components)
    if (current := job.previous or served.version) is None:
        return own_frame, None, [served.fault] if served.fault else []
    if new_frame:
        return own_frame, None, ["it starts a new frame, which moves all coordinates"]
    other = "its coordinates mean something other than those served: {} changed"
    if changed := [
        n for n in sorted(_MEANING) if getattr(job.settings, n) != getattr(current.manifest.settings, n)
    ]:
        return own_frame, None, [other.format(", ".join(changed))]
    calls: list[Any] = [
        partial(_as_served, current, anchors, names),
        partial(_raw_coordinates, job.draft, fitted.projector, job.settings.metric, anchors),
    ]
    both_fit = all(
        d.most_held(job.runner) > 1 for d in (job.draft, Draft(current.location, current.manifest.arrays))
    )
    try:
        wanted, raw = (
            job.runner.map(call, calls) if both_fit else (job.runner.one(call, each) for each in calls)
        )
    except DamagedError:
        return own_frame, None, [f"the current version, {current.name}, is too damaged to align to"]
    except InputError:
        return own_frame, None, [other.format("the names or the number of features")]
    if not np.isfinite(wanted.coordinates).all():
        return own_frame, None, ["some of its rows are too large for the current version to place"]
    clusters = None if wanted.clusters is None else (raw, wanted.clusters)
    return Alignment.to(current, hashes, raw, wanted.coordinates.astype(np.float64)), clusters, []


def _as_served(current: Version, anchors: np.ndarray, names: list[str] | None) -> Projection:
    return load_projector(current).asked(names).project(anchors)


def _raw_coordinates(
    draft: Draft, record: ProjectorRecord, metric: Metric, anchors: np.ndarray
) -> np.ndarray:
    projector = raw_projector(record, draft.read(PROJECTOR), metric)
    return projector.extend(projector.prepare(anchors)[0])[0]


def _write_labels(job: Job, labels: Labels) -> None:
    if names := labels.opened.features:
        job.draft.write(PROJECTOR, **feature_arrays(names, job.scan.sample.mean(axis=0, dtype=np.float64)))
    if labels.opened.ids:
        job.draft.arrays["ids"] = labels.write_ids(job.draft.location / "ids")


def _quality(job: Job, fitted: Fitted, alignment: Alignment, totals: Totals) -> Quality | None:
    scan, metric = job.scan, job.settings.metric
    if metric == "precomputed":
        return None
    some = slice(min(quality.SAMPLE, max(256, _JUDGED_VALUES // scan.sample.shape[1])))
    rows = Preparation.stored(job.draft.read(PROJECTOR, ARRAYS), metric)(scan.sample[some])[0]
    coordinates = fitted.vectors.take("vectors", scan.sample_rows[some]) * fitted.factors @ alignment.rotation
    localised = quality.localised(totals.squares, totals.fourths, scan.slabs.source.n_rows)
    return quality.judge(rows, coordinates, form_of(metric), localised)


def _gaps(eigenvalues: np.ndarray, settings: ModelSettings) -> list[float]:
    values = np.abs(1 - eigenvalues if settings.method in SPECTRAL else eigenvalues)[
        : settings.n_components + 1
    ]
    return (np.abs(np.diff(values)) / np.maximum(np.maximum(values[:-1], values[1:]), 1e-300)).tolist()
