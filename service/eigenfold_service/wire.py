"""NumPy arrays to messages and back, for the server and the client alike."""

from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.result import Matrix, Projection, dense
from eigenfold_service.v1 import embedder_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Embedder"].full_name

_FLOAT32, _FLOAT64, _INDEX = np.dtype("<f4"), np.dtype("<f8"), np.dtype("<u4")
_DTYPES: dict[int, np.dtype] = {
    pb.DTYPE_UNSPECIFIED: _FLOAT32,
    pb.DTYPE_FLOAT32: _FLOAT32,
    pb.DTYPE_FLOAT64: _FLOAT64,
}


def wire_dtype(rows: np.ndarray) -> np.dtype:
    """float32, or float64 for types whose digits float32 could lose."""
    return _FLOAT32 if np.can_cast(rows.dtype, _FLOAT32) else _FLOAT64


def pack_rows(rows: Matrix, names: list[str] | None = None) -> dict[str, Any]:
    """The fields of a `Rows`. As a message they would be copied twice more on the way into a request."""
    return _pack_values(dense(rows), rows.shape[1], names)


def pack_sparse_rows(rows: Matrix, names: list[str] | None = None) -> dict[str, Any]:
    """The fields of a `SparseRows`."""
    columns, counts = (part.astype(_INDEX).tobytes() for part in (rows.indices, np.diff(rows.indptr)))
    return _pack_values(rows.data, rows.shape[1], names) | {"columns": columns, "counts": counts}


def sparse_row_bytes(rows: Matrix) -> np.ndarray:
    """What each row takes in a `SparseRows`."""
    return _INDEX.itemsize + np.diff(rows.indptr) * np.int64(wire_dtype(rows).itemsize + _INDEX.itemsize)


def _pack_values(values: np.ndarray, width: int, names: list[str] | None) -> dict[str, Any]:
    dtype = wire_dtype(values)
    return {
        "values": values.astype(dtype, copy=False).tobytes(),
        "width": width,
        "dtype": pb.DTYPE_FLOAT32 if dtype is _FLOAT32 else pb.DTYPE_FLOAT64,
        "names": names,
    }


def rows_in(request: pb.ProjectBatchRequest | pb.ProjectStreamRequest) -> pb.Rows | pb.SparseRows:
    if not (isinstance(request, pb.ProjectBatchRequest) and request.HasField("sparse_rows")):
        return request.rows
    if request.HasField("rows"):
        raise InputError("the request has both rows and sparse_rows; set one of them")
    return request.sparse_rows


def unpack_rows(message: pb.Rows | pb.SparseRows) -> Matrix:
    values, width, dtype = message.values, message.width, _DTYPES.get(message.dtype)
    if dtype is None:
        raise InputError(f"rows.dtype {message.dtype} is unknown; use DTYPE_FLOAT32 or DTYPE_FLOAT64")
    if not width:
        raise InputError("rows.width is 0; set it to the number of features in a row")
    if len(message.names) not in (0, width):
        raise InputError(f"rows.names has {len(message.names)} names for {width} columns; name all or none")
    if isinstance(message, pb.SparseRows):
        return _unpack_sparse(values, message.columns, message.counts, width, dtype)
    if len(values) % (width * dtype.itemsize):
        raise InputError(
            f"rows.values has {len(values)} bytes, which is not a whole number of rows of "
            f"{width} {dtype.name} values; check rows.width and rows.dtype"
        )
    return np.frombuffer(values, dtype).reshape(-1, width)


def _unpack_sparse(values: bytes, columns: bytes, counts: bytes, width: int, dtype: np.dtype) -> Matrix:
    """SciPy trusts its indices, so all are checked here."""
    from scipy import sparse

    if len(counts) % _INDEX.itemsize:
        raise InputError(f"sparse_rows.counts has {len(counts)} bytes; send one uint32 for each row")
    starts = np.append(0, np.frombuffer(counts, _INDEX).cumsum(dtype=np.int64))
    if (len(values), len(columns)) != (starts[-1] * dtype.itemsize, starts[-1] * _INDEX.itemsize):
        raise InputError(
            f"sparse_rows.counts add up to {starts[-1]}; send as many {dtype.name} values and uint32 columns"
        )
    places = np.frombuffer(columns, _INDEX).astype(np.int64)
    if places.max(initial=0) >= width:
        raise InputError(f"sparse_rows.columns holds {places.max()}; number them from 0 to {width - 1}")
    return sparse.csr_array((np.frombuffer(values, dtype), places, starts), (len(starts) - 1, width))


def pack_projection(result: Projection, rows: slice = slice(None)) -> pb.Projection:
    return pb.Projection(
        coordinates=result.coordinates[rows].tobytes(),
        n_components=result.coordinates.shape[1],
        novelty=result.novelty[rows].tobytes(),
        status=result.status[rows].tobytes(),
        version=result.version,
        clusters=None if result.clusters is None else result.clusters[rows].tobytes(),
        coverage=result.coverage,
    )


def unpack_projection(message: pb.Projection) -> Projection:
    """The arrays are writable, like those of a projection in process."""
    return Projection(
        np.frombuffer(bytearray(message.coordinates), _FLOAT32).reshape(-1, message.n_components),
        np.frombuffer(bytearray(message.novelty), _FLOAT32),
        np.frombuffer(bytearray(message.status), np.uint8),
        message.version,
        np.frombuffer(bytearray(message.clusters), "<i4") if message.HasField("clusters") else None,
        message.coverage,
    )
