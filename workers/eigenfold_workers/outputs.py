"""Writing per-row results where users want them: Zarr, .npy, Parquet or CSV. None is ever half there."""

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from eigenfold_core.arrays import StoredArray, bytes_of, write_group
from eigenfold_core.errors import InputError, StoreError
from eigenfold_core.extras import optional
from eigenfold_core.location import Folder, Location
from eigenfold_workers.inputs.labels import IDS_AT_ONCE, Column, as_text

_FILES = (".npy", ".parquet", ".csv")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def file_of(output: Location) -> Path | None:
    """The single file that `output` names, once it is known to be possible. None for a Zarr group."""
    name = str(output).lower()
    if name.endswith((".h5ad", ".tsv", ".xlsx", ".gz", ".zip", ".npz", ".json", ".txt")):
        raise InputError(f"{output} is not a format that can be written; use .zarr, .npy, .parquet or .csv")
    if not name.endswith(_FILES):
        return None
    if not isinstance(output, Folder):
        raise InputError(
            f"only Zarr is written to an object store; give {output} a local path, or end it in .zarr"
        )
    if output.path.exists():
        raise exists(output)
    if not name.endswith(".npy"):
        optional("pyarrow", "tables")
    return output.path


def exists(output: Location) -> InputError:
    return InputError(f"{output} already exists; delete it, or choose another path")


def write_file(
    path: Path, arrays: Mapping[str, StoredArray], ids: Column | None, names: list[str] | None = None
) -> None:
    """`arrays` have equal chunks. The first is a matrix with columns `names`; .npy holds only that."""
    matrix = next(iter(arrays.values()))
    names = names or [f"coordinate_{number + 1}" for number in range(matrix.record.shape[1])]
    with replacing(path) as partial:
        if path.suffix.lower() == ".npy":
            with partial.open("wb") as file:
                header = {
                    "descr": np.dtype(matrix.record.dtype).str,
                    "fortran_order": False,
                    "shape": matrix.record.shape,
                }
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(bytes_of(matrix.read_chunk(chunk)) for chunk in range(matrix.n_chunks))
            return
        is_csv = path.suffix.lower() == ".csv"
        tables = _tables(arrays, ids, names, _inert if is_csv else str)
        library, first = optional("pyarrow.csv" if is_csv else "pyarrow.parquet", "tables"), next(tables)
        with (library.CSVWriter if is_csv else library.ParquetWriter)(str(partial), first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def copy_to_group(output: Location, arrays: Mapping[str, StoredArray]) -> None:
    for name, array in arrays.items():
        copy = StoredArray(output / name, array.record)
        copy.finish([copy.write_chunk(chunk, array.read_chunk(chunk)) for chunk in range(array.n_chunks)])


def finish_group(output: Location, n_rows: int, ids: Column | None, version: str) -> None:
    """The group's own zarr.json is written last, so an unfinished output does not open."""
    if ids:
        import zarr

        store = (output / "ids").zarr_store(read_only=False)
        array = zarr.create_array(store, shape=(n_rows,), chunks=(IDS_AT_ONCE,), dtype=str, overwrite=True)
        for number, batch in enumerate(ids(IDS_AT_ONCE)):
            array[number * IDS_AT_ONCE : number * IDS_AT_ONCE + len(batch)] = np.array(as_text(batch), "T")
    output.flush()
    write_group(output, {"version": version})


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once the block has ended well."""
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from None


def _tables(
    arrays: Mapping[str, StoredArray], ids: Column | None, names: list[str], guard: Callable[[str], str]
) -> Iterator[Any]:
    arrow, (matrix, *others) = optional("pyarrow", "tables"), arrays.values()
    batches = ids(matrix.record.chunk_rows) if ids and matrix.n_chunks else None
    titles = [*map(guard, names), *(name.replace("clusters", "cluster") for name in list(arrays)[1:])]
    for span in map(matrix.span, range(max(matrix.n_chunks, 1))):
        table = arrow.table([*matrix.read(*span).T, *(array.read(*span) for array in others)], titles)
        yield table.add_column(0, "id", [list(map(guard, as_text(next(batches))))]) if batches else table


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, however it is quoted."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
