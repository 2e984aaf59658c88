"""Where tasks leave arrays for later tasks. Tasks carry references to these, never the data.

On a cluster every array is written once under a name of its own, so a task may run twice and a lost
worker loses nothing. On one machine, short-lived arrays stay in memory for as long as there is room.
"""

import itertools
import math
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from eigenfold_core.arrays import bytes_of, checksum_of
from eigenfold_core.errors import DamagedError
from eigenfold_core.grouping import group_by, ranges_of, starts_of, take_rows
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_core.location import Folder, Location
from eigenfold_core.native import make_room_for
from eigenfold_workers.execution.npy import HEADER_BYTES, fetch_header, header_of, parse_header

_REQUEST_BYTES = 500_000  # what an object store could have sent in the time that one request takes
_MOST_FETCHED_SINGLY = 4096
_REQUESTS_AT_ONCE = 8
_SLOW_TO_DELETE = 250_000_000  # bytes; the disk may be busy writing them
_MOST_JOINED = 512_000_000  # bytes; one thread writes them
Fetched = TypeVar("Fetched")


class Scratch:
    def __init__(self, location: Location, room: int = 0, is_in_store: bool = False) -> None:
        self.location = location
        self.room = room  # bytes that may still be kept in memory
        self.is_in_store = is_in_store  # so its files have the store's permissions, and may be linked there
        self.bytes_read = self.bytes_written = 0  # of the location, by this process
        self._most_joined = min(room // 8, _MOST_JOINED)  # all of one may be resident while it is read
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
        array = np.ascontiguousarray(array)
        size = _held_bytes(array)
        with self._lock:
            if not durable and size < self.room:
                self.room -= size
                self._kept[key] = read_only(array)
                self._buffers = {use: b for use, b in self._buffers.items() if b.base is not array.base}
                return
        self._count(table, array.nbytes)
        # On a cluster a task may run twice, and read the dead array again.
        if dead and self.room and not durable and isinstance(self.location, Folder):
            self.location.write_over(dead, key, header_of(array), bytes_of(array))
        else:
            self.location.write(key, header_of(array), bytes_of(array))

    def write_out(self, table: "Table", join: str, run: Callable[[list[Any]], list[Any]]) -> "Table":
        """The table as a durable one. `run` takes the steps that move its arrays in memory to the location.

        Where it can, the column `join` becomes one file of plain bytes, which a version can have as a chunk.
        """
        keys, blocks = self._kept_keys(table.name), [table.key(block, join) for block in table.blocks]
        is_kept = self.is_in_store and set(blocks) <= set(keys)
        size = sum(self._kept[key].nbytes for key in blocks) if is_kept else 0
        arrays = [self._release(key) for key in blocks] if 0 < size <= self._most_joined else []
        steps = [partial(self._write_out, table.name, key) for key in self._kept_keys(table.name)]
        if not arrays:
            run(steps)
            return table.model_copy(update={"durable": True})
        self._count(table.name, size)
        make_room_for(size)
        parts, like = list(map(bytes_of, arrays)), arrays[0]
        write = partial(self.location.write, table.joined_key(join), *parts)
        checksum = run([partial(checksum_of, *parts), write, *steps])[0]
        joined = Joined(dtype=like.dtype.name, row_shape=like.shape[1:], checksum=checksum)
        return table.model_copy(update={"durable": True, "joined": {join: joined}})

    def get_joined(self, key: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._whole(key, (shape, np.dtype(dtype)))

    def get(self, key: str, start: int = 0, stop: int | None = None, share: float = 1) -> np.ndarray:
        """Rows `start` to `stop` of an array, read-only. The caller will look at this `share` of them."""
        if (kept := self._kept.get(key)) is not None:
            return kept[start:stop]
        if self.is_mapped or (start, stop) == (0, None):
            rows = self._whole(key)[start:stop]
        else:
            shape, dtype = fetch_header(self.location, key)
            size, stop = math.prod(shape[1:]) * dtype.itemsize, shape[0] if stop is None else stop
            data = self.location.read(key, HEADER_BYTES + start * size, HEADER_BYTES + stop * size)
            rows = read_only(np.frombuffer(data, dtype).reshape(stop - start, *shape[1:]))
        return self.counted(rows, share)

    def counted(self, rows: np.ndarray, share: float) -> np.ndarray:
        self.bytes_read += int(rows.nbytes * share)
        return rows

    def reclaim(self, key: str) -> np.ndarray | None:
        """The array itself, to be overwritten by its last reader, if it is in this process's memory."""
        if key not in self._kept:
            return None
        array = self._release(key).view()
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

    def _count(self, table: str, size: int) -> None:
        with self._lock:
            if table in self._written:
                self._written[table] += size + HEADER_BYTES
            self.bytes_written += size

    def _write_out(self, table: str, key: str) -> None:
        self.put(table, key, self._release(key), durable=True)

    def _release(self, key: str) -> np.ndarray:
        with self._lock:
            array = self._kept.pop(key)
            self.room += _held_bytes(array)
        return array

    def _whole(self, key: str, form: tuple[tuple[int, ...], np.dtype] | None = None) -> np.ndarray:
        """A file without a header needs its shape and type."""
        if (array := self._open.get(key)) is None:  # threads share one mapping
            data = self.location.read(key)
            try:
                shape, dtype = form or parse_header(bytes(data[:HEADER_BYTES]))
                array = np.ndarray(shape, dtype, data, 0 if form else HEADER_BYTES)
            except (ValueError, TypeError):
                raise DamagedError(f"{self.location}/{key} is cut short; delete {self.location}") from None
            array.flags.writeable = False
            self._open[key] = array
        return array


def _held_bytes(array: np.ndarray) -> int:
    """What keeping an array keeps alive."""
    return array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes


class Joined(BaseModel):
    """A column in one file without a header."""

    dtype: str
    row_shape: tuple[int, ...]
    checksum: str  # of what was to be written, so that damage never enters a version as if it were data


class Table(BaseModel):
    """Named arrays in numbered blocks. Block b holds the rows starts[b] to starts[b + 1]."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    scratch: Scratch = Field(default=None, exclude=True, validate_default=True)
    name: str
    starts: list[int]
    durable: bool
    joined: dict[str, Joined] = {}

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

    def as_one_block(self) -> "Table":
        """For reading a joined column."""
        return self.sized([self.size])

    def key(self, block: int, column: str) -> str:
        return f"{self.name}/{column}.{block}.npy"

    def joined_key(self, column: str) -> str:
        return f"{self.name}/{column}.bytes"

    def has_intact_files(self) -> bool:
        """Whether the joined columns still match their checksums."""
        read = self.scratch.location.read
        return all(checksum_of(read(self.joined_key(c))) == form.checksum for c, form in self.joined.items())

    def file_of(self, column: str) -> Path | None:
        """The file that holds all of a joined column, and nothing else."""
        location = self.scratch.location
        is_joined = column in self.joined and self.scratch.is_in_store
        return location.path / self.joined_key(column) if is_joined and isinstance(location, Folder) else None

    def sized(self, sizes: Sequence[int]) -> "Table":
        """This table, now that the sizes of its blocks are known."""
        return self.model_copy(update={"starts": starts_of(list(sizes)).tolist()})

    def put(self, block: int, over: "Table | None" = None, /, **columns: np.ndarray) -> None:
        """The same arrays of the table `over` may be overwritten, which is quicker than taking new pages."""
        for column, array in columns.items():
            dead = over.key(block, column) if over else ""
            self.scratch.put(self.name, self.key(block, column), array, self.durable, dead)

    def get(
        self, block: int, column: str, start: int = 0, stop: int | None = None, share: float = 1
    ) -> np.ndarray:
        if column not in self.joined:
            return self.scratch.get(self.key(block, column), start, stop, share)
        form = self.joined[column]
        whole = self.scratch.get_joined(self.joined_key(column), form.dtype, (self.size, *form.row_shape))
        return self.scratch.counted(whole[slice(*self.span(block))][start:stop], share)

    def reclaim(self, block: int, column: str) -> np.ndarray | None:
        return self.scratch.reclaim(self.key(block, column))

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
        """The given rows in the given order, with one block or joined column in memory at a time."""
        rows = rows.astype(np.int64, copy=False)
        if column in self.joined and len(self.blocks) > 1:
            return self.as_one_block().take(column, rows, out)
        if len(self.blocks) == 1:
            if len(rows) and not self.starts[0] <= rows.min() <= rows.max() < self.size:
                raise IndexError(f"{self.name} has no such rows")  # the copy below does not check
            order, cuts = None, np.array([0, len(rows)])
        elif np.all(rows[:-1] <= rows[1:]):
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
