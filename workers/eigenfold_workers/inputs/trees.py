"""Finding the rows in a Zarr or HDF5 hierarchy, with the names that AnnData or xarray keep beside them."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr

from eigenfold_core.errors import EigenfoldError, InputError
from eigenfold_core.extras import optional
from eigenfold_core.location import Folder, Location, locate
from eigenfold_workers.inputs.labels import Column, Input, as_text, sliced
from eigenfold_workers.inputs.sources import SlicedSource, Source
from eigenfold_workers.inputs.sparse_source import StoredSparseSource
from eigenfold_workers.inputs.zarr_source import CheckedArray, ZarrSource, open_node, open_zarr

_HDF5 = (".h5ad", ".h5", ".hdf5")
_NAN_IN_XARRAY = "AAAAAAAA+H8="


def open_tree(location: Location, allow_missing_chunks: bool) -> Input:
    if isinstance(location, Folder):
        for file in (location.path, *location.path.parents):
            if file.is_file():
                member = location.path.relative_to(file).as_posix().removeprefix(".")
                return _Tree(_open_file(file), str(file), False, allow_missing_chunks).rows_at(member)
    node = open_zarr(str(location))
    for depth in (1, 2):  # an array's names are in the group above it, or in the one above that
        root, *below = str(location).rsplit("/", depth)
        group = None
        with suppress(EigenfoldError):
            group = open_zarr(root) if root and (_is_array(node) or _is_sparse(node)) else None
        if isinstance(group, zarr.Group) and ("obs" in group or (depth == 1 and _dimensions(node))):
            return _Tree(group, root, True, allow_missing_chunks).rows_at("/".join(below), node)
    return _Tree(node, str(location), True, allow_missing_chunks).rows_at("")


def open_zarr_node(node: Any, allow_missing_chunks: bool) -> Input:
    is_local = isinstance(node.store, zarr.storage.LocalStore)
    name = str((node.store.root / node.path).absolute()) if is_local else None
    return _Tree(node, name, is_local, allow_missing_chunks).rows_at("")


@dataclass(frozen=True)
class _Tree:
    root: Any
    name: str | None
    is_location: bool  # whether `name` is a folder or URL, and not a single file
    allow_missing_chunks: bool

    def rows_at(self, member: str, node: Any = None) -> Input:
        if node is None:
            if member and member not in self.root:
                raise InputError(f"{self.name} holds no {member}; name an array in it{_choices(self.root)}")
            node = self.root[member] if member else self.root
        if not (_is_array(node) or _is_sparse(node)):
            member = str(PurePosixPath(member) / self._obvious_member(node, member))
            node = self.root[member]
        name = self.name and f"{self.name}/{member}".rstrip("/")
        if _is_array(node) and _dimensions(node) and _is_packed(node):
            return self._decoded_by_xarray(member, name)
        source = self._source(node, name)
        try:
            return self._labelled(source, member, node) if member else Input(source)
        except (KeyError, ValueError, OSError) as error:
            raise InputError(f"cannot read the names in {self.name} ({error}); save it again") from None

    def _obvious_member(self, group: Any, member: str) -> str:
        if "X" in group:
            return "X"
        if len(matrices := _matrices(group)) == 1:
            return matrices[0]
        name = f"{self.name or 'the input'}/{member}".rstrip("/")
        raise InputError(f"{name} is a group; name an array in it{_choices(group)}")

    def _source(self, node: Any, name: str | None) -> Source:
        if _is_sparse(node):
            parts = [node[part] for part in ("data", "indices", "indptr")]
            if isinstance(node, zarr.Group):
                parts = [CheckedArray(part, name, self.allow_missing_chunks) for part in parts]
            is_by_column = node.attrs["encoding-type"] == "csc_matrix"
            return StoredSparseSource(tuple(node.attrs["shape"]), parts, is_by_column, name)
        if isinstance(node, zarr.Array):
            location = locate(name) if name and self.is_location else None
            return ZarrSource(CheckedArray(node, name, self.allow_missing_chunks), location)
        return SlicedSource(node, name)

    def _labelled(self, source: Source, member: str, node: Any) -> Input:
        kind, ids, names = member.partition("/")[0], None, None
        columns: Mapping[str, Column] = {}
        if kind in ("X", "layers", "obsm", "raw") and "obs" in self.root:
            ids, columns = _frame(self.root["obs"])
            variables = "raw/var" if kind == "raw" else "var"
            names = _frame(self.root[variables])[0] if kind != "obsm" and variables in self.root else None
        elif dimensions := _dimensions(node):
            along = [self.root[name] if name and name in self.root else None for name in dimensions]
            columns = {
                name: sliced(array)
                for name, array in self.root.arrays()
                if _dimensions(array) == dimensions[:1]
            }
            is_time = along[0] is not None and "calendar" in along[0].attrs  # stored as bare numbers
            ids = None if is_time else columns.get(dimensions[0])
            names = sliced(along[1]) if len(along) == 2 and along[1] is not None else None
        features = as_text(next(names(source.n_features))) if names else None
        return Input(source, features, ids, columns)

    def _decoded_by_xarray(self, member: str, name: str | None) -> Input:
        from eigenfold_workers.inputs import open_xarray

        if not member:
            raise InputError(f"{name} holds packed or masked values; open it with xarray, and pass that")
        dataset = optional("xarray", "xarray").open_zarr(self.root.store, self.root.path, consolidated=False)
        opened = open_xarray(dataset[member])
        opened.source.name = name
        return opened


def _open_file(file: Path) -> Any:
    try:
        if file.suffix.lower() in _HDF5:
            return optional("h5py", "anndata").File(file, "r")
        if file.suffix.lower() == ".zip":
            with zipfile.ZipFile(file) as archive:  # most tools put the folder itself into the archive
                marks = [PurePosixPath(key) for key in archive.namelist()]
            top = min((p.parent for p in marks if p.name in ("zarr.json", ".zgroup", ".zarray")), key=str)
            return open_node(zarr.storage.ZipStore(file, mode="r"), str(top).removeprefix("."))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot open {file} as HDF5 or zipped Zarr ({error}); save it again") from None
    raise InputError(f"{file} is not a Zarr array; other inputs end in .zip, .h5ad, .npy, .parquet or .csv")


def _frame(node: Any) -> tuple[Column | None, Mapping[str, Column]]:
    """The index and the columns of an AnnData data frame."""
    if _is_array(node):  # before AnnData 0.7 it was one array of records
        fields = {name: sliced(node, lambda part, name=name: part[name]) for name in node.dtype.names or ()}  # type: ignore[misc]
        return fields.get("index"), fields
    names = [str(name) for name in node.attrs.get("column-order", ())]
    return _column(node, node.attrs["_index"]), {name: _column(node, name) for name in names}


def _column(frame: Any, name: str) -> Column:
    def read(step: int) -> Iterator[np.ndarray]:
        node = frame[name]
        if _is_array(node) and "categories" not in node.attrs:
            return sliced(node)(step)
        if _is_array(node):  # AnnData 0.7
            codes, categories = node, frame[f"__categories/{name}"]
        elif "codes" in node:
            codes, categories = node["codes"], node["categories"]
        else:
            masked = zip(sliced(node["values"])(step), sliced(node["mask"])(step), strict=True)
            return (np.where(mask, np.nan, values) if mask.any() else values for values, mask in masked)
        return sliced(codes, np.array([*as_text(categories[:]), ""], object).take)(step)  # -1 is missing

    return read


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _is_sparse(node: Any) -> bool:
    return node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


def _dimensions(node: Any) -> tuple[str, ...]:
    if not isinstance(node, zarr.Array):
        return ()
    return tuple(node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None) or ())  # type: ignore[arg-type]


def _is_packed(array: zarr.Array) -> bool:
    """Whether xarray would scale or mask the stored numbers."""
    if {"scale_factor", "add_offset", "missing_value"} & set(array.attrs):
        return True
    marker = array.fill_value if array.metadata.zarr_format == 2 else array.attrs.get("_FillValue")
    return marker is not None and marker == marker and marker != _NAN_IN_XARRAY


def _matrices(group: Any, depth: int = 2) -> list[str]:
    found = []
    with suppress(Exception):  # not every store can be listed
        for name in sorted(group):
            node = group[name]
            if _is_sparse(node) or (_is_array(node) and node.ndim >= 2):
                found.append(name)
            elif depth and not _is_array(node):
                found += [f"{name}/{inner}" for inner in _matrices(node, depth - 1)]
    return found


def _choices(group: Any) -> str:
    names = _matrices(group)
    return f", such as {', '.join(names[:8])}" if names else ""
