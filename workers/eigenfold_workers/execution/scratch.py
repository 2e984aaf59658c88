"""Where tasks leave arrays for later tasks. Tasks carry references to these, never the data.

On a cluster every array is written once under a name of its own, so a task may run twice and a lost
worker loses nothing. On one machine, short-lived arrays stay in memory for as long as there is room.
"""

import io
import itertools
import math
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from eigenfold_core.arrays import bytes_of
from eigenfold_core.errors import DamagedError
from eigenfold_core.grouping import group_by, ranges_of, starts_of, take_rows
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_core.location import Folder, Location

_HEADER_BYTES = 128  # of a .npy file with one or two plain dimensions
_HEADER = re.compile(rb"'descr': '([^']+)', 'fortran_order': False, 'shape': \(([\d, ]*)\)")
_REQUEST_BYTES = 500_000  # what an object store could have sent in the time that one request takes
_MOST_FETCHED_SINGLY = 4096
_REQUESTS_AT_ONCE = 8
_SLOW_TO_DELETE = 250_000_000  # bytes; the disk may be busy writing them
Fetched = TypeVar("Fetched")


class Scratch:
    def __init__(self, location: Location, room: int = 0) -> None:
        self.location = location
        self.room = room  # bytes that may still be kept in memory
        self.bytes_read = self.bytes_written = 0  # of the location, by this process
        self._kept: dict[str, np.ndarray] = {}
        self._open: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
        self._written: dict[str, int] = {}  # by table, where no other process writes
        self._deleter = ThreadPoolExecutor(1)
        self._deleting: list[Future[None]] = []
        self._buffers: dict[tuple[int, str], np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.location,)  # another process keeps nothing: nobody else could read it

    @property
    def is_mapped(self) -> bool:
        """Whether reading a few scattered rows costs no more than those rows."""
        return isinstance(self.location, Folder)

    def table(self, label: str, starts: Sequence[int] | np.ndarray = (), durable: bool = False) -> "Table":
        """A new, empty table. A durable one outlives the process."""
        name = f"{label}-{secrets.token_hex(6)}"
        if self.room:
            self._written[name] = 0
        return Table(scratch=self, name=name, starts=[int(start) for start in starts], durable=durable)

    def put(self, table: str, key: str, array: np.ndarray, durable: bool, dead: str = "") -> None:
        """`dead` is the key of an array whose last reader is the caller."""
        key = f"{table}/{key}"
        array = np.ascontiguousarray(array)
        size = _held_bytes(array)
        with self._lock:
            if not durable and size < self.room:
                self.room -= size
                self._kept[key] = read_only(array)
                self._buffers = {use: b for use, b in self._buffers.items() if b.base is not array.base}
                return
            if table in self._written:
                self._written[table] += array.nbytes + _HEADER_BYTES
            self.bytes_written += array.nbytes
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
        # On a cluster a task may run twice, and read the dead array again.
        if dead and self.room and not durable and isinstance(self.location, Folder):
            self.location.write_over(dead, key, header.getvalue(), bytes_of(array))
        else:
            self.location.write(key, header.getvalue(), bytes_of(array))

    def write_out(self, table: str) -> None:
        """Move those of a table's arrays that are in memory to the location."""
        for key in self._kept_keys(table):
            if (array := self.reclaim(key)) is not None:
                self.put(table, key.removeprefix(f"{table}/"), array, durable=True)

    def get(self, key: str, start: int = 0, stop: int | None = None, share: float = 1) -> np.ndarray:
        """Rows `start` to `stop` of an array, read-only. The caller will look at this `share` of them."""
        if (kept := self._kept.get(key)) is not None:
            return kept[start:stop]
        if self.is_mapped or (start, stop) == (0, None):
            rows = self._whole(key)[start:stop]
        else:
            shape, dtype = _fetch_header(self.location, key)
            size, stop = math.prod(shape[1:]) * dtype.itemsize, shape[0] if stop is None else stop
            data = self.location.read(key, _HEADER_BYTES + start * size, _HEADER_BYTES + stop * size)
            rows = read_only(np.frombuffer(data, dtype).reshape(stop - start, *shape[1:]))
        self.bytes_read += int(rows.nbytes * share)
        return rows

    def reclaim(self, key: str) -> np.ndarray | None:
        """The array itself, to be overwritten by its last reader, if it is in this process's memory."""
        with self._lock:
            if (array := self._kept.pop(key, None)) is not None:
                self.room += _held_bytes(array)
                array = array.view()
                array.flags.writeable = True
        return array

    def buffer(self, use: str, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """An empty array that may be `put`, and is otherwise overwritten at this thread's next such `use`.

        With many blocks, clearing fresh pages for each would take a fifth of a solver's pass.
        """
        key, size = (threading.get_ident(), use), math.prod(shape) * dtype.itemsize
        with self._lock:
            if key not in self._buffers or self._buffers[key].size < size:
                self._buffers[key] = aligned_empty((1, size), np.uint8)
            return self._buffers[key][0, :size].view(dtype).reshape(shape)

    def settle(self) -> None:
        """Free the buffers, and wait until what was dropped is gone."""
        with self._lock:
            self._buffers, deleting, self._deleting = {}, self._deleting, []
        for deleted in deleting:
            deleted.result()

    def fetch_each(self, fetch: Callable[[int], Fetched], numbers: Sequence[int]) -> Iterable[Fetched]:
        """Files are mapped one at a time, to bound memory; requests overlap, to hide their latency."""
        if self.is_mapped or len(numbers) < 2:
            return map(fetch, numbers)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(fetch, numbers))

    def drop(self, table: str) -> None:
        with self._lock:
            for key in self._kept_keys(table):
                self.room += _held_bytes(self._kept.pop(key))
            if (written := self._written.pop(table, math.inf)) > _SLOW_TO_DELETE:
                self._deleting.append(self._deleter.submit(self.location.clear, table))
                return
        if written:
            self.location.clear(table)

    def _kept_keys(self, table: str) -> list[str]:
        return [key for key in list(self._kept) if key.startswith(f"{table}/")]  # other threads may add some

    def _whole(self, key: str) -> np.ndarray:
        if (array := self._open.get(key)) is None:  # threads share one mapping
            data = self.location.read(key)
            try:
                shape, dtype = _parse_header(bytes(data[:_HEADER_BYTES]))
                array = np.ndarray(shape, dtype, data, _HEADER_BYTES)
            except (ValueError, TypeError):
                raise DamagedError(f"{self.location}/{key} is cut short; delete {self.location}") from None
            array.flags.writeable = False
            self._open[key] = array
        return array


def _held_bytes(array: np.ndarray) -> int:
    """What keeping an array keeps alive."""
    return array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    """NumPy's own reader calls `ast`, which fails at random under threads in Python 3.11.7."""
    if (found := _HEADER.search(header)) is None:
        raise ValueError("not a .npy header")
    return tuple(map(int, re.findall(rb"\d+", found[2]))), np.dtype(found[1].decode())


@lru_cache(maxsize=16_384)
def _fetch_header(location: Location, key: str) -> tuple[tuple[int, ...], np.dtype]:
    """No key is used for two arrays, so a header need be fetched only once."""
    return _parse_header(bytes(location.read(key, 0, _HEADER_BYTES)))


class Table(BaseModel):
    """Named arrays in numbered blocks. Block b holds the rows starts[b] to starts[b + 1]."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    scratch: Scratch = Field(default=None, exclude=True, validate_default=True)
    name: str
    starts: list[int]
    durable: bool

    @field_validator("scratch", mode="before")
    @classmethod
    def _from_journal(cls, scratch: Scratch | None, info: ValidationInfo) -> Any:
        return scratch or info.context

    @property
    def size(self) -> int:
        return self.starts[-1]

    @property
    def blocks(self) -> range:
        return range(len(self.starts) - 1)

    def span(self, block: int) -> tuple[int, int]:
        return self.starts[block], self.starts[block + 1]

    def like(self, label: str, durable: bool = False) -> "Table":
        """A new, empty table with the same blocks."""
        return self.scratch.table(label, self.starts, durable)

    def made_durable(self) -> "Table":
        self.scratch.write_out(self.name)
        return self.model_copy(update={"durable": True})

    def sized(self, sizes: Sequence[int]) -> "Table":
        """This table, now that the sizes of its blocks are known."""
        return self.model_copy(update={"starts": starts_of(list(sizes)).tolist()})

    def put(self, block: int, over: "Table | None" = None, /, **columns: np.ndarray) -> None:
        """The same arrays of the table `over` may be overwritten, which is quicker than taking new pages."""
        for column, array in columns.items():
            key = f"{column}.{block}.npy"
            self.scratch.put(self.name, key, array, self.durable, f"{over.name}/{key}" if over else "")

    def get(
        self, block: int, column: str, start: int = 0, stop: int | None = None, share: float = 1
    ) -> np.ndarray:
        return self.scratch.get(f"{self.name}/{column}.{block}.npy", start, stop, share)

    def reclaim(self, block: int, column: str) -> np.ndarray | None:
        return self.scratch.reclaim(f"{self.name}/{column}.{block}.npy")

    def for_update(self, block: int, column: str) -> np.ndarray:
        """A writable array for the block's last reader: the array itself where that is safe, else a copy."""
        array = self.reclaim(block, column)
        return np.array(self.get(block, column)) if array is None else array

    def block_of(self, rows: np.ndarray) -> np.ndarray:
        return ranges_of(self.starts, rows)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each block that holds some of the rows `start` to `stop`, and which of its own those are."""
        for block, (first, last) in enumerate(itertools.pairwise(self.starts)):
            if max(start, first) < min(stop, last):
                yield block, max(start - first, 0), min(stop, last) - first

    def pieces(self, column: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return (self.get(block, column, *rows) for block, *rows in self.spans(start, stop))

    def whole(self, column: str) -> np.ndarray:
        """For tables that are known to be small."""
        return np.concatenate([self.get(block, column) for block in self.blocks])

    def take(self, column: str, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The given rows in the given order, with one block in memory at a time."""
        rows = rows.astype(np.int64, copy=False)
        if np.all(rows[:-1] <= rows[1:]):
            order, cuts = None, np.searchsorted(rows, self.starts)
        else:
            order, cuts = group_by(self.block_of(rows), len(self.blocks))
        for block in np.flatnonzero(np.diff(cuts)).tolist():
            here = slice(*cuts[block : block + 2]) if order is None else order[cuts[block] : cuts[block + 1]]
            source, places = self._around(block, column, rows[here] - self.starts[block])
            if out is None:
                out = np.empty((len(rows), *source.shape[1:]), source.dtype)
            if order is None:
                take_rows(source, places, out[here])
            else:
                out[here] = source.take(places, axis=0)
        return np.array(self.get(0, column, 0, 0)) if out is None else out

    def drop(self) -> None:
        self.scratch.drop(self.name)

    def _around(self, block: int, column: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A part of the block that holds the rows, and their places in it."""
        if self.scratch.is_mapped:
            start, stop = self.span(block)
            return self.get(block, column, share=min(len(rows) / (stop - start), 1)), rows
        first, last = int(rows.min()), int(rows.max())
        if len(rows) <= _MOST_FETCHED_SINGLY:
            wanted, places = np.unique(rows, return_inverse=True)
            like = self.get(block, column, 0, 0)
            if (last - first) * like.itemsize * math.prod(like.shape[1:]) > len(wanted) * _REQUEST_BYTES:
                fetched = self.scratch.fetch_each(
                    lambda row: self.get(block, column, row, row + 1), wanted.tolist()
                )
                return np.concatenate(list(fetched)), places
        return self.get(block, column, first, last + 1), rows - first
