"""A version being written. Tasks write its chunks; nobody sees it until its manifest is there."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from eigenfold_core.arrays import StoredArray
from eigenfold_core.errors import DamagedError
from eigenfold_core.location import Location
from eigenfold_core.manifest import ArrayRecord
from eigenfold_core.projectors import PROJECTOR
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table

_CHUNK_BYTES = 16_000_000
_LARGEST_SHARED = 16 * _CHUNK_BYTES  # a file of scratch that stands in for chunks; readers take it whole


def chunk_rows(row_bytes: int) -> int:
    return max(1, _CHUNK_BYTES // row_bytes)


@dataclass(frozen=True)
class Column:
    """One column of a table, whose blocks end to end have `size` rows."""

    table: Table
    name: str
    size: int | None = None  # by default one row for each of the table's
    dtype: type | None = None  # to store; by default the table's

    @property
    def file(self) -> Path | None:
        """One that can serve as the only chunk."""
        return None if self.dtype else self.table.file_of(self.name)

    def pieces(self, start: int, stop: int) -> Iterator[np.ndarray]:
        if self.size is None:
            return self.table.pieces(self.name, start, stop)
        return (self.table.get(block, self.name) for block in self.table.blocks)


@dataclass
class Draft:
    location: Location
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)

    def write(self, prefix: str, **arrays: np.ndarray) -> None:
        """Small arrays, each as one chunk."""
        for name, values in arrays.items():
            self.arrays[prefix + name] = StoredArray.write_whole(self.location / (prefix + name), values)

    def copy(self, runner: Runner, prefix: str, whole: bool, **columns: Column) -> None:
        """Columns of tables, in chunks or `whole`, as one chunk that a server can map."""
        planned = {}
        for name, column in columns.items():
            like, size = column.table.get(0, column.name, 0, 1), column.size or column.table.size
            is_shared = column.file and size * like.nbytes <= _LARGEST_SHARED
            most = size if whole or is_shared else chunk_rows(like.nbytes)
            planned[name] = StoredArray.plan(
                self.location / (prefix + name), (size, *like.shape[1:]), column.dtype or like.dtype, most
            )
        jobs = [
            (array, columns[name], chunk)
            for name, array in planned.items()
            for chunk in range(array.n_chunks)
        ]
        checksums = iter(runner.map(_copy_chunk, *zip(*jobs, strict=True)))
        for name, array in planned.items():
            self.arrays[prefix + name] = array.finish([next(checksums) for _ in range(array.n_chunks)])
        if sum(array.nbytes for array in planned.values()) > _CHUNK_BYTES:
            runner.start(self.location.sync)  # or the commit would wait for all of it

    def holds(self, arrays: dict[str, ArrayRecord]) -> bool:
        """Whether arrays that an earlier process wrote are whole. It had not flushed them yet."""
        try:
            for name, record in arrays.items():
                array = StoredArray(self.location / name, record)
                for chunk in range(array.n_chunks):
                    array.read_chunk(chunk)
        except DamagedError:
            return False
        return True

    def most_held(self, runner: Runner) -> int:
        """How many tasks may each hold the projector at once."""
        records = (record for name, record in self.arrays.items() if name.startswith(PROJECTOR))
        size = sum(StoredArray(self.location, record).nbytes for record in records)
        return max(1, min(runner.budget.slots, runner.budget.lone_task_bytes // int(1.05 * size)))

    def array(self, name: str) -> np.ndarray:
        """A single-chunk array."""
        return StoredArray(self.location / name, self.arrays[name], is_trusted=True).read_chunk(0)

    def read(self, prefix: str, only: Container[str] | None = None) -> dict[str, np.ndarray]:
        names = (name.removeprefix(prefix) for name in self.arrays if name.startswith(prefix))
        return {name: self.array(prefix + name) for name in names if only is None or name in only}


def _copy_chunk(array: StoredArray, column: Column, chunk: int) -> str:
    if array.n_chunks == 1 and column.file and array.location.link(array.key(0), column.file):
        return column.table.joined[column.name].checksum
    return array.write_chunk(chunk, *column.pieces(*array.span(chunk)))
