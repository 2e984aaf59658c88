"""Users' rows, behind one interface that reads them in slabs of bounded size."""

import os
import sys
from typing import Any

from eigenfold_core.errors import InputError
from eigenfold_core.result import as_dense
from eigenfold_workers.inputs.sources import DaskSource, MemorySource, Source

__all__ = ["Source", "open_source"]


def open_source(data: Any, allow_missing_chunks: bool = False) -> Source:
    """A path, URL, Zarr, Dask or NumPy array. Only its metadata is read."""
    if isinstance(data, str | os.PathLike) or _is_zarr_node(data):
        from eigenfold_workers.inputs.zarr_source import ZarrSource

        return ZarrSource(data, allow_missing_chunks)
    if type(data).__module__.startswith("dask.array"):
        return DaskSource(data)
    rows = as_dense(data)
    if rows.ndim == 0:
        raise InputError(
            f"a {type(data).__name__} holds no rows; pass a path, or a Zarr, Dask or NumPy array"
        )
    return MemorySource(rows)


def _is_zarr_node(data: Any) -> bool:
    zarr = sys.modules.get("zarr")  # importing it is slow, and whoever holds one of its arrays has done so
    return zarr is not None and isinstance(data, zarr.Array | zarr.Group)
