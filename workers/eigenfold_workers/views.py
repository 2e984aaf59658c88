"""A version's arrays as Dask arrays. Each chunk is checked against its checksum as it is read."""

from collections.abc import Callable
from functools import partial

import dask.array
import numpy as np
from numpy.typing import DTypeLike

from eigenfold_core.arrays import StoredArray
from eigenfold_core.kernels.lists import nodes_in, squares_in
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.store import Version
from eigenfold_workers.graph.previous import GRAPH

_NEIGHBORS_AT_ONCE = 1 << 24


def lazy_array(array: StoredArray) -> dask.array.Array:
    record = array.record
    return _lazy(str(array.location), partial(_copy, array), record.shape, record.chunk_rows, record.dtype)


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
    graph = {(name, number, 0): (partial(read, *span),) for number, span in enumerate(spans)}
    return dask.array.Array(graph, name, (tuple(stop - start for start, stop in spans), shape[1:]), dtype)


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
