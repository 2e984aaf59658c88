"""NumPy arrays to messages and back, for the server and the client alike."""

from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.result import Matrix, Projection, dense
from eigenfold_service.v1 import embedder_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Embedder"].full_name

_FLOAT32, _FLOAT64 = np.dtype("<f4"), np.dtype("<f8")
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
    dtype, rows = wire_dtype(rows), dense(rows)
    return {
        "values": rows.astype(dtype, copy=False).tobytes(),
        "width": rows.shape[1],
        "dtype": pb.DTYPE_FLOAT32 if dtype is _FLOAT32 else pb.DTYPE_FLOAT64,
        "names": names,
    }


def unpack_rows(message: pb.Rows) -> np.ndarray:
    values, width, dtype = message.values, message.width, _DTYPES.get(message.dtype)
    if dtype is None:
        raise InputError(f"rows.dtype {message.dtype} is unknown; use DTYPE_FLOAT32 or DTYPE_FLOAT64")
    if not width:
        raise InputError("rows.width is 0; set it to the number of features in a row")
    if len(message.names) not in (0, width):
        raise InputError(f"rows.names has {len(message.names)} names for {width} columns; name all or none")
    if len(values) % (width * dtype.itemsize):
        raise InputError(
            f"rows.values has {len(values)} bytes, which is not a whole number of rows of "
            f"{width} {dtype.name} values; check rows.width and rows.dtype"
        )
    return np.frombuffer(values, dtype).reshape(-1, width)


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
