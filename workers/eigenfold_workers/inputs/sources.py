"""The row interface, and its forms for arrays in memory, Dask arrays and tiles in scratch."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.grouping import starts_of
from eigenfold_core.location import Location
from eigenfold_core.result import as_dense
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table

MAX_ROWS = 4_000_000_000  # node ids are 32 bits without a sign
MAX_FEATURES = 262_144
_SLAB_BYTES = 32_000_000  # larger slabs are no faster
_SLABS_PER_SLOT = 64


class Source(ABC):
    """A matrix of numbers. It travels to tasks, so it holds references and no rows."""

    name: str | None = None  # the path or URL, where there is one
    chunk_rows = 1  # slabs start at multiples of this

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        if len(shape) != 2:
            raise InputError(f"the input has shape {tuple(shape)}; reshape it to (rows, features)")
        if dtype.kind not in "fiub":
            raise InputError(f"the input holds {dtype}; convert it to floats or integers")
        self.n_rows, self.n_features = map(int, shape)
        self.dtype = dtype
        if not 1 <= self.n_features <= MAX_FEATURES:
            raise InputError(f"the input has {self.n_features:,} features; it needs 1 to {MAX_FEATURES:,}")
        if self.n_rows > MAX_ROWS:
            raise InputError(f"the input has {self.n_rows:,} rows; the most is {MAX_ROWS:,}")

    @property
    def row_cost(self) -> int:
        """Bytes that a task holds per row of a slab: stored, decoded, converted, prepared and sorted."""
        return self.n_features * (3 * self.dtype.itemsize + 20) + 128

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...

    def reachability_check(self) -> Callable[[], object]:
        """A light function that raises in a process that cannot reach the rows."""
        return tuple

    def check_apart_from(self, *outputs: Location) -> None:
        """Refuse to write into the input."""
        for output in outputs:
            if self.name and f"{_resolved(str(output))}/".startswith(f"{_resolved(self.name)}/"):
                raise InputError(
                    f"{output} is inside the input, which is never written to; choose another path"
                )

    def staged_bytes(self, budget: Budget) -> int:
        """The size of the copy that `in_slabs` makes, if it makes one."""
        return self.n_rows * self.n_features * self.dtype.itemsize if self.needs_staging(budget) else 0

    def needs_staging(self, budget: Budget) -> bool:
        return False

    def check_budget(self, budget: Budget) -> None:  # noqa: B027
        """Raise if the rows cannot be read within the budget."""

    def in_slabs(self, runner: Runner) -> "Source":
        """This source, or a copy in scratch if tasks cannot read it slab by slab."""
        return self._staged(runner) if self.needs_staging(runner.budget) else self

    def _staged(self, runner: Runner) -> "Tiles":
        tiles = Tiles(runner.scratch.table("input", self.slab_starts(runner.budget)), self)
        for block in tiles.table.blocks:
            tiles.put(self.read(*tiles.table.span(block)), block, 0)
        return tiles

    def slab_starts(self, budget: Budget, extra_cost: int = 0) -> list[int]:
        """Slabs of equal size but for the last. `extra_cost` is what else a task holds per row."""
        wanted = max(_SLAB_BYTES // (4 * self.n_features), self.n_rows // (_SLABS_PER_SLOT * budget.slots), 1)
        count = math.ceil(self.n_rows / wanted)
        if self.n_rows * self.n_features > 1 << 20:
            count = math.ceil(count / budget.slots) * budget.slots
        rows = min(math.ceil(self.n_rows / max(count, 1)), budget.rows_within(self.row_cost + extra_cost))
        rows = max(rows // self.chunk_rows, 1) * self.chunk_rows
        return [*range(0, self.n_rows, rows), self.n_rows]


class MemorySource(Source):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self._array = array

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._array[start:stop]

    def needs_staging(self, budget: Budget) -> bool:
        return budget.is_cluster


class DaskSource(Source):
    """Its graph is run once, into scratch: it may be costly, and may not repeat its values."""

    def __init__(self, array: Any) -> None:
        if any(math.isnan(size) for size in array.shape):
            raise InputError("the Dask array's size is unknown; call its compute_chunk_sizes() first")
        super().__init__(array.shape, array.dtype)
        self._array = array

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self._array[start:stop])

    def needs_staging(self, budget: Budget) -> bool:
        return True

    def check_budget(self, budget: Budget) -> None:
        size = math.prod(self._array.chunksize) * self.dtype.itemsize * 3
        if size > budget.task_bytes:
            raise budget.refusal(
                f"a Dask chunk of {self._array.chunksize}", size * budget.threads, "use smaller chunks"
            )

    def _staged(self, runner: Runner) -> "Tiles":
        rows, columns = self._array.chunks
        tiles = Tiles(runner.scratch.table("input", starts_of(rows)), self, len(columns))
        put, chunks = dask.delayed(_put_chunk, pure=False), np.ndenumerate(self._array.to_delayed())
        runner.compute([put(tiles, chunk, (rows[i], columns[j]), i, j) for (i, j), chunk in chunks])
        return tiles


def _put_chunk(tiles: "Tiles", chunk: Any, shape: tuple[int, int], down: int, across: int) -> None:
    """Dask does not check that a computed chunk is what the array declares."""
    values = as_dense(chunk)
    if values.shape != shape:
        raise InputError(
            f"a chunk of the Dask array has shape {values.shape}, not the declared {shape}; "
            "call its compute_chunk_sizes() first"
        )
    tiles.put(values, down, across)


class Tiles(Source):
    """Rows in scratch, where block b of the table has the tiles `0`, `1`, ... side by side."""

    def __init__(self, table: Table, like: Source, across: int = 1) -> None:
        super().__init__((table.size, like.n_features), like.dtype)
        self.name = like.name
        self.table = table
        self._across = across

    def put(self, tile: np.ndarray, down: int, across: int) -> None:
        self.table.put(down, **{str(across): np.asarray(tile)})

    def read(self, start: int, stop: int) -> np.ndarray:
        strips = [list(self.table.pieces(str(across), start, stop)) for across in range(self._across)]
        if len(list(itertools.chain(*strips))) == 1:
            return strips[0][0]
        return np.block([list(band) for band in zip(*strips, strict=True)])


def _resolved(name: str) -> str:
    return name if "://" in name else os.path.realpath(name)
