"""CSV and Parquet files, read by DuckDB. Numeric columns are the features; the rest are labels."""

import glob
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.extras import optional
from eigenfold_core.location import Folder, Location
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.inputs.labels import Input, SetAside
from eigenfold_workers.inputs.sources import Source, Tiles

_LOCAL_ONLY = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_ID_NAMES = ("id", "index", "unnamed: 0", "__index_level_0__")
_MISSING = ["", "NA", "N/A", "#N/A", "null", "NULL"]
_LOOKS_NUMERIC = r"^\W{0,3}\d[\d\s.,''’]*([eE][-+]?\d+)?\W{0,3}$"  # its quote is doubled for SQL


def open_table(location: Location, aside: SetAside) -> Input:
    if not (isinstance(location, Folder) and location.path.exists()):
        raise InputError(f"{location} is not a file on this machine; check the path, or download it first")
    table = _Table(location)
    aside = aside.among(table.titles, str(location))
    id_column = aside.id_column or next((name for name in table.usual_ids() if name not in aside), None)
    widths = {name: table.width_of(name) for name in table.names if name not in aside and name != id_column}
    features = {name: width for name, width in widths.items() if width}
    labels = [name for name in widths if name not in features]
    table.refuse_numbers_as_text(labels)
    if not features:
        raise InputError(f"{location} has no numeric column; save a header, then as many cells on every line")
    if labels:
        log.info("not features, as they are not numbers: %s", ", ".join(labels[:20]))
    if id_column is None and labels[:1] == table.names[:1] and table.is_unique(labels[0]):
        id_column = labels[0]

    source = _TableSource(table, features)
    columns = {name: partial(table.column, name) for name in table.names}
    if not table.has_header():
        _refuse_numbered_header(source)
    is_named = table.has_header() and source.n_features == len(features)
    return Input(source, list(features) if is_named else None, columns.get(id_column or ""), columns)


class _Table:
    """`titles` are all its columns, and `names` those that are not empty."""

    def __init__(self, file: Folder) -> None:
        self.file, self._duckdb = file, optional("duckdb", "tables")
        optional("pyarrow", "tables")
        self._connection = self._duckdb.connect(config={**_LOCAL_ONLY, "threads": 1, "temp_directory": ""})
        self.is_csv = not str(file).lower().endswith((".parquet", ".pq"))
        with self._explained():
            self._rows = self._read_csv() if self.is_csv else self._read_parquet()
            self._types = dict(zip(self._rows.columns, self._rows.types, strict=True))
            texts = [name for name, kind in self._types.items() if not _is_number(kind)]
            counted = ", ".join(["count(*)", *(f"count({_quoted(name)})" for name in texts)])
            self.n_rows, *counts = self._rows.aggregate(counted).fetchall()[0]
        self._filled = dict(zip(texts, counts, strict=True))
        self.titles = list(self._types)
        self.names = [name for name in self.titles if self._filled.get(name, 1)] or self.titles

    def has_header(self) -> bool:
        return not all(name.startswith("column") and name[6:].isdigit() for name in self.names)

    def usual_ids(self) -> list[str]:
        """The columns whose title, or lack of one, says that they name the rows."""
        is_unnamed = self.is_csv and self.has_header() and re.fullmatch("column0+", self.names[0])
        unnamed = self.names[:1] if is_unnamed else []
        return unnamed + [name for name in self.names if name.lower() in _ID_NAMES]

    def width_of(self, name: str) -> int:
        """How many features a column gives: one for numbers, and its length for a list of them."""
        kind = self._types[name]
        if kind.id in ("list", "array") and _is_number(kind.children[0][1]):
            with self._explained():
                lengths = self._rows.select(f"len({_quoted(name)}) AS width").filter("width > 0")
                return (lengths.limit(1).fetchall() or [[0]])[0][0]
        return int(_is_number(kind))

    def is_single_precision(self, name: str) -> bool:
        return str(self._types[name]).startswith("FLOAT")

    def is_unique(self, name: str) -> bool:
        """Judged on the first rows."""
        first = next(self.column(name, 10_000), np.empty(0))
        return len(set(first.tolist())) == len(first)

    def refuse_numbers_as_text(self, names: list[str]) -> None:
        """One stray value makes a whole column text, and it must not be dropped in silence."""
        for name in (name for name in names if self._types[name].id == "varchar"):
            value = _quoted(name)
            looks = f"regexp_matches({value}, '{_LOOKS_NUMERIC}')"
            is_not = f"try_cast({value} AS DOUBLE) IS NULL"
            with self._explained():
                query = f"count_if({looks}), first({value}) FILTER ({is_not} AND {value} IS NOT NULL)"
                numbers, stray = self._rows.aggregate(query).fetchall()[0]
            if (numbers or 0) > self._filled[name] / 2:
                found = f"values such as {stray[:40]!r}" if stray else "infinities, or numbers as text"
                raise InputError(
                    f"column {name!r} of {self.file} holds {found}; write one header line, then plain "
                    "numbers with a decimal point, or name it in --skip-columns or --id-column"
                )

    def column(self, name: str, step: int) -> Iterator[np.ndarray]:
        for batch in self.batches([name], step):
            yield batch[0].to_numpy(zero_copy_only=False)

    def batches(self, names: list[str], step: int) -> Iterator[list[Any]]:
        with self._explained():
            for batch in self._rows.select(", ".join(map(_quoted, names))).to_arrow_reader(step):
                yield batch.columns

    def _read_csv(self) -> Any:
        """Without the rows that hold nothing but delimiters."""
        self._copy = _without_blank_lines(self.file.path)  # deleted along with this object
        rows = self._connection.read_csv(glob.escape(str(self._copy)), sample_size=-1, na_values=_MISSING)
        return rows.filter(" OR ".join(f"{_quoted(name)} IS NOT NULL" for name in rows.columns))

    def _read_parquet(self) -> Any:
        within = "/**/*.parquet" if self.file.path.is_dir() else ""
        return self._connection.read_parquet(glob.escape(str(self.file)) + within)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._duckdb.Error, OSError, EOFError, UnicodeError) as error:
            cause = " ".join(line.strip() for line in str(error).splitlines()[:4])[:300]
            kind = "CSV in UTF-8, with the same columns on every line" if self.is_csv else "Parquet"
            raise InputError(f"cannot read {self.file} ({cause}); save it as {kind}") from None


class _TableSource(Source):
    """It can only be read from the start, so it is copied to scratch."""

    def __init__(self, table: _Table, widths: dict[str, int]) -> None:
        self._table, self._widths = table, widths
        dtype = np.float32 if all(map(table.is_single_precision, widths)) else np.float64
        super().__init__((table.n_rows, sum(widths.values())), np.dtype(dtype))
        self.name = str(table.file)

    def needs_staging(self, budget: Budget) -> bool:
        return True

    def read(self, start: int, stop: int) -> np.ndarray:
        return next(self._slabs(stop), np.empty((0, self.n_features), self.dtype))[start:]

    def _staged(self, runner: Runner) -> Tiles:
        tiles, count = Tiles(runner.scratch.table("input", self.slab_starts(runner.budget)), self), 0
        total = last = np.zeros(self.n_features)
        for block, rows in enumerate(self._slabs(tiles.table.starts[1]) if self.n_rows else ()):
            tiles.put(rows, block, 0)
            count, total, last = count + len(rows), total + rows.sum(axis=0, dtype=float), rows[-1]
        if count != self.n_rows:
            raise InputError("the input changed during the fit; run it again once the input is complete")
        if count > 10 and np.count_nonzero(last) > 1 and np.allclose(total, 2 * last, rtol=1e-4, atol=0):
            raise InputError(f"the last row of {self.name} is the total of the others; remove it")
        return tiles

    def _slabs(self, step: int) -> Iterator[np.ndarray]:
        for columns in self._table.batches(list(self._widths), step):
            yield np.hstack(list(map(self._numbers, self._widths, columns)))

    def _numbers(self, name: str, column: Any) -> np.ndarray:
        """A missing number becomes NaN."""
        count, width = len(column), self._widths[name]
        if hasattr(column, "value_lengths"):
            if np.any(column.value_lengths().to_numpy(zero_copy_only=False) != width):
                raise InputError(f"the lists in column {name!r} differ in length; make them all {width} long")
            column = column.flatten()
        return column.cast(self.dtype.name, safe=False).to_numpy(zero_copy_only=False).reshape(count, width)


def _without_blank_lines(path: Path) -> Folder:
    """A temporary copy with one kind of line end, and no lines of white space.

    DuckDB gets past those only with options under which it also drops rows or misreads a title line.
    """
    copy, opener = Folder.temporary() / "rows.csv", gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines, copy.path.open("w", encoding="utf-8") as out:
        out.writelines(line for line in lines if line.strip())
    return copy


def _refuse_numbered_header(source: _TableSource) -> None:
    first = source.read(0, 1).ravel()
    if len(first) > 2 and any(np.array_equal(first, start + np.arange(len(first))) for start in (0, 1)):
        raise InputError(
            f"the first line of {source.name} counts up, so it may be a header; name the columns with letters"
        )


def _is_number(kind: Any) -> bool:
    return kind.id.endswith(("float", "double", "decimal", "boolean", "integer", "int"))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
