"""Projecting an input of any size into a file or a Zarr group, within the memory budget."""

import math
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from eigenfold_core.arrays import StoredArray
from eigenfold_core.location import Folder, Location, locate
from eigenfold_core.projectors import PROJECTOR, Projector, load_projector
from eigenfold_core.settings import ProjectSettings
from eigenfold_core.store import SCRATCH, Store, Version
from eigenfold_workers import outputs
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.session import Session
from eigenfold_workers.inputs import Input, Source, open_input

_OUTPUTS = {"coordinates": np.float32, "novelty": np.float32, "status": np.uint8, "clusters": np.int32}
_TASKS_PER_SLOT = 4
# One copy for all of a process's threads, for as long as somebody holds it.
_loaded: WeakValueDictionary[str, Projector] = WeakValueDictionary()
_loading = threading.Lock()


@dataclass(frozen=True)
class Projected:
    version: str
    rows: int
    novel: int
    not_ok: int
    coverage: float


@dataclass(frozen=True)
class _Asking:
    version: Version
    names: list[str] | None
    t: float | None

    def projector(self) -> tuple[Projector, Projector]:
        """The shared one, which must be kept for others to find it, and the one to use."""
        with _loading:
            key = str(self.version.location)
            shared = _loaded.get(key) or _loaded.setdefault(key, load_projector(self.version))
        return shared, shared.asked(self.names, self.t)

    def coverage(self, width: int) -> float:
        projector = self.projector()[1]
        projector.check_width(width)
        return projector.coverage


def project_to(version: Version, data: Any, output: Location, settings: ProjectSettings) -> Projected:
    opened, file = _open(version, data, settings), outputs.file_of(output)
    source, manifest, asking = opened.source, version.manifest, _Asking(version, opened.features, settings.t)
    source.check_apart_from(output)
    if not file and not set(output.children()) <= {*_OUTPUTS, "ids", SCRATCH}:
        raise outputs.exists(output)
    scratch = Folder(file.with_name(f".{file.name}.{SCRATCH}")) if file else output / SCRATCH
    scratch = locate(settings.scratch) / f"project-{Store.new_name()}" if settings.scratch else scratch
    group = scratch if file else output
    model = sum(version.array(name).nbytes for name in manifest.arrays if name.startswith(PROJECTOR))
    source.extra_cost = 24 * manifest.settings.n_components
    with Session(settings) as session:
        budget, _ = session.budget(least_task=0, shared=model, check=source.check_budget)
        runner = session.runner(budget, scratch, group, source.reachability_check())
        try:
            _kept = None if budget.is_cluster else asking.projector()  # or each task would load it again
            coverage = runner.one(asking.coverage, source.n_features)
            arrays, counts = _project(runner, source.in_slabs(runner), asking, group)
            if file:
                outputs.write_file(file, arrays, opened.ids)
        except BaseException:
            runner.close()
            for location in (*(group / name for name in _OUTPUTS), scratch):
                location.clear()
            group.remove_if_empty()
            raise
        scratch.clear()
    if not file:
        outputs.finish_group(output, source.n_rows, opened.ids, version.name)
    return Projected(version.name, source.n_rows, *counts, coverage)


def _open(version: Version, data: Any, settings: ProjectSettings) -> Input:
    """A table is read like the fit's where it has the same columns."""
    is_told = bool(settings.id_column or settings.skip_columns)
    columns = settings if is_told else version.manifest.settings
    return open_input(data, columns, settings.allow_missing_chunks, columns_required=is_told)


def _project(
    runner: Runner, source: Source, asking: _Asking, group: Location
) -> tuple[dict[str, StoredArray], tuple[int, int]]:
    settings = asking.version.manifest.settings
    rows = source.slab_starts(runner.budget)[1] if source.n_rows else 1
    shapes = {"coordinates": (source.n_rows, settings.n_components)}
    arrays = {
        name: StoredArray.plan(group / name, shapes.get(name, (source.n_rows,)), dtype, rows, equal=False)
        for name, dtype in _OUTPUTS.items()
        if name != "clusters" or settings.clusters
    }
    count = math.ceil(source.n_rows / rows)
    groups = np.array_split(np.arange(count), max(1, min(count, _TASKS_PER_SLOT * runner.budget.slots)))
    written, novel, not_ok = zip(
        *runner.map(_project_chunks, groups, asking=asking, source=source, arrays=arrays), strict=True
    )
    finished = {
        name: StoredArray(
            array.location, array.finish([checksum for part in written for checksum in part[name]])
        )
        for name, array in arrays.items()
    }
    return finished, (sum(novel), sum(not_ok))


def _project_chunks(
    chunks: np.ndarray, asking: _Asking, source: Source, arrays: dict[str, StoredArray]
) -> tuple[dict[str, list[str]], int, int]:
    _kept, projector = asking.projector()
    checksums: dict[str, list[str]] = {name: [] for name in arrays}
    novel = not_ok = 0
    for chunk in chunks:
        result = projector.project(source.read(*arrays["status"].span(chunk)))
        for name, array in arrays.items():
            checksums[name].append(array.write_chunk(chunk, getattr(result, name)))
        novel, not_ok = novel + int(result.is_novel.sum()), not_ok + int((~result.ok).sum())
    return checksums, novel, not_ok
