"""A version's per-row arrays, as Dask arrays, columns or files. Each chunk is checked as it is read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
from numpy.typing import DTypeLike

from eigenfold_core.arrays import StoredArray
from eigenfold_core.errors import InputError
from eigenfold_core.kernels.lists import nodes_in, squares_in
from eigenfold_core.location import Location
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.store import Version
from eigenfold_workers import outputs
from eigenfold_workers.graph.previous import GRAPH
from eigenfold_workers.inputs import Column, Input, open_column, open_input
from eigenfold_workers.inputs.labels import Labels, decoded_ids
from eigenfold_workers.inputs.sources import MemorySource

_NEIGHBORS_AT_ONCE = 1 << 24


def lazy_array(array: StoredArray) -> dask.array.Array:
    record = array.record
    return _lazy(str(array.location), partial(_copy, array), record.shape, record.chunk_rows, record.dtype)


def lazy_ids(version: Version) -> dask.array.Array:
    stored = version.array("ids")
    return _lazy(
        str(stored.location), partial(_ids, stored), stored.record.shape[:1], stored.record.chunk_rows, object
    )


def column_of(version: Version, values: Any) -> Column:
    """A value for each fitted row: `cluster`, a column of the fit's input, an array's path, or the array."""
    manifest, is_name = version.manifest, isinstance(values, str)
    if is_name and values == "cluster" and "clusters" in manifest.arrays:
        return _in_steps(version.array("clusters").read, manifest.input.rows)
    opened = Input(MemorySource(np.broadcast_to(0, (manifest.input.rows, 1))))
    if is_name and manifest.input.source and not (Path(values).exists() or "://" in values):
        opened = open_input(manifest.input.source, manifest.settings, True, manifest.settings.weights)
        labels = Labels.of(opened).digest
        if opened.source.n_rows != manifest.input.rows or labels not in manifest.input.fingerprint:
            raise InputError(
                f"the rows of {manifest.input.source} changed since the fit; re-fit, or pass an array"
            )
    return open_column(values, opened, "color")


def export(version: Version, output: Location) -> None:
    stored, n_rows = version.manifest.arrays, version.manifest.input.rows
    arrays = {"coordinates": version.array("embedding")} | {
        n: version.array(n) for n in ["clusters"] if n in stored
    }
    ids = _in_steps(partial(_ids, version.array("ids")), n_rows) if "ids" in stored else None
    if file := outputs.file_of(output):
        outputs.write_file(file, arrays, ids)
    elif output.children():
        raise outputs.exists(output)
    else:
        outputs.copy_to_group(output, arrays)
        outputs.finish_group(output, n_rows, ids, version.name)


def lazy_neighbors(version: Version) -> tuple[dask.array.Array, dask.array.Array]:
    k = version.manifest.report.n_neighbors or 0
    shape, step = (version.manifest.input.rows, k), _NEIGHBORS_AT_ONCE // k
    indices = _lazy(f"{version.location}/indices", partial(_indices, version, k), shape, step, np.int64)
    return indices, _lazy(
        f"{version.location}/distances", partial(_distances, version, k), shape, step, np.float64
    )


def _lazy(
    name: str, read: Callable[[int, int], np.ndarray], shape: tuple[int, ...], step: int, dtype: DTypeLike
) -> dask.array.Array:
    spans = [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
    graph = {
        (name, number, 0)[: 1 + len(shape)]: (partial(read, *span),) for number, span in enumerate(spans)
    }
    chunks = tuple(stop - start for start, stop in spans), shape[1:]
    return dask.array.Array(graph, name, chunks[: len(shape)], dtype)


def _in_steps(read: Callable[[int, int], np.ndarray], n_rows: int) -> Column:
    return lambda step: (read(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def _ids(stored: StoredArray, start: int, stop: int) -> np.ndarray:
    return decoded_ids(stored.read(start, stop))


def _copy(array: StoredArray, start: int, stop: int) -> np.ndarray:
    return np.array(array.read(start, stop))


def _lists(version: Version, start: int, stop: int) -> np.ndarray:
    return version.array(GRAPH + "lists").take(version.array(GRAPH + "node_of_row").read(start, stop))


def _indices(version: Version, k: int, start: int, stop: int) -> np.ndarray:
    nodes = nodes_in(_lists(version, start, stop))[:, :k]
    return version.array(GRAPH + "first_row").take(nodes.ravel()).reshape(nodes.shape)


def _distances(version: Version, k: int, start: int, stop: int) -> np.ndarray:
    return (
        np.sqrt(squares_in(_lists(version, start, stop))[:, :k]) / version.array(PROJECTOR + "scale").read()
    )
