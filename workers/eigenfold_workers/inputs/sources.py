"""The row interface, and its forms for arrays in memory, .npy files, Dask arrays and tiles in scratch."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import dask
import numpy as np
from scipy import sparse

from eigenfold_core.errors import InputError
from eigenfold_core.grouping import starts_of
from eigenfold_core.location import Location
from eigenfold_core.result import Matrix, as_matrix, as_rows, is_sparse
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
    is_sparse = False
    extra_cost = 0  # what else a task holds per row of a slab, in bytes
    chunk_rows = 1  # slabs start at multiples of this

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        if len(shape) < 2:
            raise InputError(f"the input has shape {tuple(shape)}; reshape it to (rows, features)")
        if dtype.kind not in "fiub":
            raise InputError(f"the input holds {dtype}; convert it to floats or integers")
        self.n_rows, self.n_features = int(shape[0]), math.prod(map(int, shape[1:]))
        self.dtype = dtype
        if not 1 <= self.n_features <= MAX_FEATURES:
            raise InputError(f"the input has {self.n_features:,} features; it needs 1 to {MAX_FEATURES:,}")
        if self.n_rows > MAX_ROWS:
            raise InputError(f"the input has {self.n_rows:,} rows; the most is {MAX_ROWS:,}")

    @property
    def row_cost(self) -> int:
        """Bytes that a task holds per row of a slab: stored, decoded, converted, prepared and sorted."""
        return self.n_features * (3 * self.dtype.itemsize + 20) + 128 + self.extra_cost

    @abstractmethod
    def read(self, start: int, stop: int) -> Matrix: ...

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

    def slab_starts(self, budget: Budget) -> list[int]:
        """Slabs of equal size but for the last."""
        wanted = max(_SLAB_BYTES // (4 * self.n_features), self.n_rows // (_SLABS_PER_SLOT * budget.slots), 1)
        count = math.ceil(self.n_rows / wanted)
        if self.n_rows * self.n_features > 1 << 20:
            count = math.ceil(count / budget.slots) * budget.slots
        rows = min(math.ceil(self.n_rows / max(count, 1)), budget.rows_within(self.row_cost))
        rows = max(rows // self.chunk_rows, 1) * self.chunk_rows
        return [*range(0, self.n_rows, rows), self.n_rows]


class SlicedSource(Source):
    """An array that only this process can read."""

    def __init__(self, array: Any, name: str | None = None) -> None:
        super().__init__(array.shape, array.dtype)
        self.name, self.is_sparse, self._array = name, is_sparse(array), array

    def read(self, start: int, stop: int) -> Matrix:
        try:
            return as_rows(self._array[start:stop])
        except OSError as error:
            raise self._unreadable(error) from None

    def needs_staging(self, budget: Budget) -> bool:
        return budget.is_cluster or self.is_sparse  # a slice of a sparse matrix is a copy, so make it once

    def staged_bytes(self, budget: Budget) -> int:
        return 12 * self._array.nnz + 8 * self.n_rows if self.is_sparse else super().staged_bytes(budget)

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"cannot read {self.name} ({error}); check that it is undamaged")


class MemorySource(SlicedSource):
    """One that cannot change during a fit."""


class NpySource(SlicedSource):
    """Its header is parsed once: NumPy does that with `ast`, which fails under threads in Python 3.11.7."""

    def __init__(self, path: Path) -> None:
        array = self.mapped(path)
        super().__init__(array, str(path))
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        self._map_again = partial(np.memmap, path, array.dtype, "r", array.offset, array.shape, order)

    @staticmethod
    def mapped(path: Path) -> np.memmap:
        try:
            return np.lib.format.open_memmap(path, "r")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path} ({error}); save numbers with numpy.save") from None

    def read(self, start: int, stop: int) -> Matrix:
        """Mapped anew each time, so that the pages read do not stay resident."""
        try:
            array = self._map_again()
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None
        return as_rows(np.array(array[start:stop], order="C"))


class DaskSource(Source):
    """Its graph is run once, into scratch: it may be costly, and may not repeat its values."""

    def __init__(self, array: Any) -> None:
        if any(math.isnan(size) for size in array.shape):
            raise InputError("the Dask array's size is unknown; call its compute_chunk_sizes() first")
        super().__init__(array.shape, array.dtype)
        self.is_sparse = is_sparse(array._meta)
        whole = dict.fromkeys(range(2, array.ndim), -1)
        self._array = array.rechunk(whole).reshape(self.n_rows, self.n_features) if whole else array

    def read(self, start: int, stop: int) -> Matrix:
        return as_matrix(self._array[start:stop].compute())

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
    values = as_matrix(chunk)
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
        self.name, self.is_sparse, self.table, self._across = like.name, like.is_sparse, table, across
        self.extra_cost = like.extra_cost

    @classmethod
    def of_floats(cls, table: Table, width: int) -> "Tiles":
        return cls(table, MemorySource(np.empty((0, width), np.float32)))

    def put(self, tile: Matrix, down: int, across: int) -> None:
        if self.is_sparse:
            parts = {"values": tile.data, "indices": tile.indices, "indptr": tile.indptr}
            parts["width"] = np.array(tile.shape[1:])
            self.table.put(down, **{f"{across}-{name}": part for name, part in parts.items()})
        else:
            self.table.put(down, **{str(across): np.asarray(tile)})

    def read(self, start: int, stop: int) -> Matrix:
        bands = [
            [self._part(across, *span) for across in range(self._across)]
            for span in self.table.spans(start, stop)
        ]
        if len(bands) == self._across == 1:
            return bands[0][0]
        if self.is_sparse:
            return sparse.vstack([sparse.hstack(band, format="csr") for band in bands], format="csr")
        return np.block(bands)

    def _part(self, across: int, block: int, start: int, stop: int) -> Matrix:
        if not self.is_sparse:
            return self.table.get(block, str(across), start, stop)
        indptr = self.table.get(block, f"{across}-indptr", start, stop + 1)
        values, indices = (
            self.table.get(block, f"{across}-{name}", int(indptr[0]), int(indptr[-1]))
            for name in ("values", "indices")
        )
        shape = stop - start, int(self.table.get(block, f"{across}-width")[0])
        return sparse.csr_array((values, indices, indptr - indptr[0]), shape)


def _resolved(name: str) -> str:
    return name if "://" in name else os.path.realpath(name)
