"""Users' rows, behind one interface that reads them in slabs of bounded size."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.location import Folder, locate
from eigenfold_core.result import as_matrix, named_rows
from eigenfold_core.settings import InputSettings
from eigenfold_workers.inputs.labels import Column, Input, SetAside, sliced
from eigenfold_workers.inputs.sources import DaskSource, MemorySource, NpySource, Source

__all__ = ["Column", "Input", "Source", "open_column", "open_input"]

_TABLES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", ".parquet", ".pq")
_NOTHING_SET = InputSettings()


def open_input(
    data: Any,
    settings: InputSettings = _NOTHING_SET,
    allow_missing_chunks: bool = False,
    label: str | None = None,
    columns_required: bool = True,
) -> Input:
    """A path, a URL or an object in memory. No rows are read, except that a CSV file is checked.

    Should a table have a column named `label`, that is not a feature either. Without `columns_required`,
    the settings apply only to a table that has all the columns they name.
    """
    aside = SetAside(settings.id_column, settings.skip_columns or (), label, columns_required)
    if isinstance(data, str | os.PathLike):
        return _open_path(data, aside, allow_missing_chunks)
    if hasattr(data, "select_dtypes"):
        return _open_frame(data, aside.among(list(data.columns)))
    aside.among(None)
    if _is_zarr_node(data):
        from eigenfold_workers.inputs.trees import open_zarr_node

        return open_zarr_node(data, allow_missing_chunks)
    if hasattr(data, "var_names"):
        return _open_anndata(data)
    if hasattr(data, "dims") and hasattr(data, "coords"):
        return open_xarray(data)
    return Input(_source_of(data))


def open_column(values: Any, of: Input, what: str) -> Column:
    """One value for each row: the name of a column of the input, the path of an array, or the array."""
    if isinstance(values, str | os.PathLike):
        if values in of.columns:
            return of.columns[str(values)]
        values = _array_at(os.fspath(values), of, what)
    elif not _is_zarr_node(values):
        values = np.asarray(values)
    if getattr(values, "shape", None) != (of.source.n_rows,):
        raise InputError(f"{what} must hold one value for each of the {of.source.n_rows:,} rows")
    return sliced(values)


def open_xarray(array: Any) -> Input:
    """Rows lie along the first dimension, whose coordinates become their ids and columns."""
    if hasattr(array, "data_vars"):
        choices = [name for name, variable in array.data_vars.items() if variable.ndim >= 2]
        if len(choices) != 1:
            raise InputError(f"the dataset has no single matrix; pass one of {', '.join(map(str, choices))}")
        array = array[choices[0]]
    source, along = _source_of(array.data), array.dims[0]
    columns = {str(name): sliced(c.values) for name, c in array.coords.items() if c.dims == (along,)}
    is_named = array.ndim == 2 and array.dims[1] in array.coords
    features = [str(name) for name in array[array.dims[1]].values] if is_named else None
    return Input(source, features, columns.get(along), columns)


def _open_path(path: Any, aside: SetAside, allow_missing_chunks: bool) -> Input:
    location = locate(path)
    is_file = isinstance(location, Folder) and location.path.is_file()
    if str(location).lower().endswith(_TABLES):
        from eigenfold_workers.inputs.tables import open_table

        return open_table(location, aside)
    aside.among(None)
    if is_file and str(location).lower().endswith(".npy"):
        return Input(NpySource(Path(str(location))))
    from eigenfold_workers.inputs.trees import open_tree

    return open_tree(location, allow_missing_chunks)


def _source_of(data: Any) -> Source:
    if type(data).__module__.startswith("dask.array"):
        return DaskSource(data)
    rows = as_matrix(data)
    if rows.ndim == 0:
        raise InputError(f"a {type(data).__name__} holds no rows; pass a path, an array, a table or AnnData")
    return MemorySource(rows)


def _open_anndata(data: Any) -> Input:
    if data.isbacked and not data.is_view:
        return open_input(data.filename)
    columns = {str(name): sliced(column.to_numpy()) for name, column in data.obs.items()}
    return Input(
        _source_of(data.X), list(map(str, data.var_names)), sliced(data.obs_names.to_numpy()), columns
    )


def _open_frame(frame: Any, aside: SetAside) -> Input:
    rest = frame.drop(columns=[name for name in frame.columns if name in aside])
    for name, column in rest.select_dtypes(["object", "string"]).items():
        if sys.modules["pandas"].to_numeric(column, errors="coerce").notna().mean() > 0.5:
            raise InputError(f"column {name!r} holds numbers as text; convert it, or name it in skip_columns")
    rows, features = named_rows(rest)
    columns = {str(name): sliced(column.to_numpy()) for name, column in frame.items()}
    is_counted = type(frame.index).__name__ == "RangeIndex" and frame.index.start == frame.index.step - 1 == 0
    ids = None if is_counted else sliced(frame.index.to_numpy())
    return Input(MemorySource(rows), features, columns.get(aside.id_column or "", ids), columns)


def _array_at(path: str, of: Input, what: str) -> Any:
    location = locate(path)
    if isinstance(location, Folder) and not location.path.exists():
        choices = f", such as {', '.join(list(of.columns)[:5])}" if of.columns else ""
        raise InputError(f"{what} {path!r} is not found; name a file, or a column of the input{choices}")
    if path.lower().endswith(".npy"):
        return NpySource.mapped(Path(str(location)))
    from eigenfold_workers.inputs.zarr_source import open_zarr

    return open_zarr(str(location))


def _is_zarr_node(data: Any) -> bool:
    zarr = sys.modules.get("zarr")  # importing it is slow, and whoever holds one of its arrays has done so
    return zarr is not None and isinstance(data, zarr.Array | zarr.Group)
