"""Users' rows, behind one interface that reads them in slabs of bounded size."""

import os
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_workers.inputs.sources import DaskSource, MemorySource, Source

__all__ = ["Source", "open_source"]


def open_source(data: Any, allow_missing_chunks: bool = False) -> Source:
    """A path, URL, Zarr, Dask or NumPy array. Only its metadata is read."""
    if isinstance(data, str | os.PathLike) or type(data).__module__.startswith("zarr."):
        from eigenfold_workers.inputs.zarr_source import ZarrSource

        return ZarrSource(data, allow_missing_chunks)
    if type(data).__module__.startswith("dask.array"):
        return DaskSource(data)
    if hasattr(data, "tocsr"):
        raise InputError("the input is a sparse matrix; pass dense rows, such as its principal components")
    if np.ma.is_masked(data):
        raise InputError("the input has masked values; fill them or remove their rows")
    try:
        return MemorySource(np.asarray(data))
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError("the input's rows have different lengths; pass a (rows, features) matrix") from None
