"""From a method's result to a finished version: align it, write its coordinates, and judge it."""

from datetime import UTC, datetime

import numpy as np

from eigenfold_core.alignment import ANCHORS, FRAME, Alignment
from eigenfold_core.arrays import StoredArray, write_group
from eigenfold_core.errors import DamagedError
from eigenfold_core.manifest import InputRecord, Manifest, ProjectorRecord, Report
from eigenfold_core.projectors import PROJECTOR, build_projector, load_projector
from eigenfold_core.settings import Metric, ModelSettings, Settings
from eigenfold_core.store import Version
from eigenfold_workers.draft import Draft, chunk_rows
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.gate import Served, failed_checks
from eigenfold_workers.methods.base import Fitted, Job

# With these unchanged, two fits estimate the same coordinates and can be aligned.
_MEANING = {"method", "n_components", "n_neighbors", "metric", "bandwidth", "alpha", "t"}


def finish(job: Job, fitted: Fitted, name: str, served: Served, settings: Settings) -> Manifest:
    """Write what the version still lacks, and return its manifest."""
    draft, source = job.draft, job.scan.slabs.source
    with job.journal.timed("align"):
        alignment, held_back = _align(job, fitted, served, settings.new_frame)
    with job.journal.timed("write"):
        draft.write(PROJECTOR, rotation=alignment.rotation, offset=alignment.offset)
        draft.write("", factors=np.array(fitted.factors))
        draft.write(FRAME, **alignment.frame)
        _write_coordinates(job, fitted, alignment)
        write_group(draft.location)
        for group in {array.partition("/")[0] for array in draft.arrays if "/" in array}:
            write_group(draft.location / group)

    report = Report(rows=source.n_rows, drift=alignment.drift, seconds=job.journal.seconds, **fitted.report)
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


def _align(job: Job, fitted: Fitted, served: Served, new_frame: bool) -> tuple[Alignment, list[str]]:
    """The alignment, and why there is none although a version is being served."""
    hashes, anchors = job.scan.sample_hashes[:ANCHORS], job.scan.sample[:ANCHORS]
    own_frame = Alignment.first(hashes, len(fitted.factors), job.settings.n_components)
    if (current := served.version) is None:
        return own_frame, [served.fault] if served.fault else []
    if new_frame:
        return own_frame, ["it starts a new frame, which moves all coordinates"]
    if changed := _changes(job.settings, anchors.shape[1], current.manifest):
        return own_frame, [f"its coordinates mean something other than those served: {changed} changed"]
    try:
        wanted = job.runner.one(_served_coordinates, current, anchors)
    except DamagedError:
        return own_frame, [f"the current version, {current.name}, is too damaged to align to"]
    if not np.isfinite(wanted).all():
        return own_frame, ["some of its rows are too large for the current version to place"]
    raw = job.runner.one(
        _raw_coordinates, job.draft, fitted.projector, job.settings.metric, len(fitted.factors), anchors
    )
    return Alignment.to(current, hashes, raw, wanted), []


def _changes(settings: ModelSettings, n_features: int, current: Manifest) -> str:
    names = [name for name in sorted(_MEANING) if getattr(settings, name) != getattr(current.settings, name)]
    return ", ".join(names + ["the number of features"] * (n_features != current.input.features))


def _served_coordinates(current: Version, anchors: np.ndarray) -> np.ndarray:
    return load_projector(current).project(anchors).coordinates.astype(np.float64)


def _raw_coordinates(
    draft: Draft, record: ProjectorRecord, metric: Metric, count: int, anchors: np.ndarray
) -> np.ndarray:
    arrays = draft.read(PROJECTOR) | {"rotation": np.eye(count), "offset": np.zeros(count)}
    return build_projector(record, arrays, metric).project(anchors).coordinates.astype(np.float64)


def _write_coordinates(job: Job, fitted: Fitted, alignment: Alignment) -> None:
    matrix = np.array(fitted.factors)[:, None] * alignment.rotation
    n_rows, most = fitted.vectors.size, chunk_rows(4 * len(matrix))
    arrays = {
        name: StoredArray.plan(job.draft.location / name, (n_rows, width), np.float32, most)
        for name, width in zip(("eigenvectors", "embedding"), matrix.shape, strict=True)
    }
    chunks = range(arrays["embedding"].n_chunks)
    found = job.runner.map(
        _write_chunk, chunks, vectors=fitted.vectors, matrix=matrix, offset=alignment.offset, **arrays
    )
    for (name, array), checksums in zip(arrays.items(), zip(*found, strict=True), strict=True):
        job.draft.arrays[name] = array.finish(list(checksums))


def _write_chunk(
    chunk: int,
    vectors: Table,
    matrix: np.ndarray,
    offset: np.ndarray,
    eigenvectors: StoredArray,
    embedding: StoredArray,
) -> tuple[str, str]:
    pieces = list(vectors.pieces("vectors", *embedding.span(chunk)))
    coordinates = [(piece @ matrix + offset).astype(np.float32) for piece in pieces]
    return eigenvectors.write_chunk(chunk, *pieces), embedding.write_chunk(chunk, *coordinates)
