"""Projecting an input of any size into a Zarr group, within the memory budget."""

import math
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from eigenfold_core.arrays import StoredArray, write_group
from eigenfold_core.errors import InputError
from eigenfold_core.location import Location, locate
from eigenfold_core.projectors import PROJECTOR, Projector, load_projector
from eigenfold_core.result import check_width
from eigenfold_core.settings import RunSettings
from eigenfold_core.store import SCRATCH, Store, Version
from eigenfold_workers.execution.session import Session
from eigenfold_workers.inputs import Source, open_source

_OUTPUTS = {"coordinates": np.float32, "novelty": np.float32, "status": np.uint8}
_TASKS_PER_SLOT = 4
_loaded: WeakValueDictionary[str, Projector] = (
    WeakValueDictionary()
)  # one copy for all of a process's threads
_loading = threading.Lock()


@dataclass(frozen=True)
class Projected:
    version: str
    rows: int
    novel: int
    not_ok: int


def project_to_zarr(version: Version, data: Any, output: Location, settings: RunSettings) -> Projected:
    """The group's own zarr.json is written last, so an unfinished output does not open."""
    source, manifest = open_source(data, settings.allow_missing_chunks), version.manifest
    check_width(source.n_features, manifest.input.features)
    source.check_apart_from(output)
    if not set(output.children()) <= {*_OUTPUTS, SCRATCH}:
        raise InputError(f"{output} already exists; delete it, or choose another path")
    scratch = (
        locate(settings.scratch) / f"project-{Store.new_name()}" if settings.scratch else output / SCRATCH
    )
    model = sum(version.array(name).nbytes for name in manifest.arrays if name.startswith(PROJECTOR))
    with Session(settings) as session:
        budget, _ = session.budget(least_task=0, shared=model, check=source.check_budget)
        runner = session.runner(budget, scratch, output, source.reachability_check())
        try:
            source = source.in_slabs(runner)
            rows = (
                source.slab_starts(budget, extra_cost=24 * manifest.settings.n_components)[1]
                if source.n_rows
                else 1
            )
            shapes = {"coordinates": (source.n_rows, manifest.settings.n_components)}
            arrays = {
                name: StoredArray.plan(
                    output / name, shapes.get(name, (source.n_rows,)), dtype, rows, equal=False
                )
                for name, dtype in _OUTPUTS.items()
            }
            count = math.ceil(source.n_rows / rows)
            groups = np.array_split(np.arange(count), max(1, min(count, _TASKS_PER_SLOT * budget.slots)))
            found = np.sum(
                runner.map(_project_chunks, groups, version=version, source=source, arrays=arrays), axis=0
            )
        except BaseException:
            runner.close()
            for location in (*(output / name for name in _OUTPUTS), scratch):
                location.clear()
            output.remove_if_empty()
            raise
        scratch.clear()
    for array in arrays.values():
        array.finish([])
    output.flush()
    write_group(output, {"version": version.name})
    return Projected(version.name, source.n_rows, *map(int, found))


def _project_chunks(
    chunks: np.ndarray, version: Version, source: Source, arrays: dict[str, StoredArray]
) -> tuple[int, int]:
    with _loading:
        projector = _loaded.get(str(version.location)) or _loaded.setdefault(
            str(version.location), load_projector(version)
        )
    novel = not_ok = 0
    for chunk in chunks:
        result = projector.project(source.read(*arrays["status"].span(chunk)))
        for name, array in arrays.items():
            array.write_chunk(chunk, getattr(result, name))
        novel, not_ok = novel + result.is_novel.sum(), not_ok + (~result.ok).sum()
    return novel, not_ok
