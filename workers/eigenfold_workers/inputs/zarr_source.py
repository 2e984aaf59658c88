"""Zarr arrays of either format, however they are chunked or sharded."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import zarr

from eigenfold_core.errors import EigenfoldError, InputError, MissingError
from eigenfold_core.location import Folder, Location, locate
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.inputs.sources import Source, Tiles
from eigenfold_workers.inputs.streaming import ChunkStream

_DECODING_COPIES = 3  # a chunk is in memory as stored, as decoded, and in the result


class CheckedArray:
    """A Zarr array whose errors are explained, and whose absent chunks are not read as data."""

    def __init__(self, array: zarr.Array, name: str | None, allow_missing_chunks: bool) -> None:
        self.array, self.name, self.shape, self.dtype = array, name, array.shape, np.dtype(array.dtype)
        self._allow_missing_chunks = allow_missing_chunks

    def __getitem__(self, where: slice | tuple[slice, ...]) -> np.ndarray:
        slices = where if isinstance(where, tuple) else (where,)
        with self.explained(slices[0].start, slices[0].stop):
            values = np.asarray(self.array[slices])
        if values.size and not self._allow_missing_chunks:
            corner = [int(part.start) for part in slices] + [0] * (values.ndim - len(slices))
            self._refuse_absent_chunks(values, np.array(corner))
        return values

    @contextmanager
    def explained(self, top: int, bottom: int) -> Iterator[None]:
        try:
            yield
        except (MemoryError, InputError):
            raise
        except Exception as error:  # each codec and store has its own kinds
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"cannot read rows {top} to {bottom - 1} of {self.name or 'the input'} ({cause}); "
                "check that it is reachable and undamaged"
            ) from None

    def _refuse_absent_chunks(self, values: np.ndarray, corner: np.ndarray) -> None:
        """An absent chunk reads as the fill value, so it changes when the fill value does."""
        fill, chunks = self.array.fill_value or self.dtype.type(0), np.array(self.array.chunks)
        is_fill = np.isnan if np.isnan(fill) else partial(np.equal, fill)
        before = corner % chunks
        starts = [
            np.maximum(np.arange(-skipped, length, size), 0)
            for skipped, length, size in zip(before, values.shape, chunks, strict=True)
        ]
        for low in np.argwhere(is_fill(values[np.ix_(*starts)])) * chunks - before:
            if is_fill(values[tuple(map(slice, np.maximum(low, 0), low + chunks))]).all():
                metadata = dataclasses.replace(self.array.metadata, fill_value=self.dtype.type(fill == 0))
                refilled = zarr.Array(zarr.AsyncArray(metadata, self.array.store_path))  # type: ignore[type-var]
                if not is_fill(refilled[tuple(place := (corner + low).tolist())]):
                    where = f"row {place[0]}, column {place[1]}" if len(place) > 1 else f"value {place[0]}"
                    raise InputError(
                        f"the chunk at {where} of {self.name or 'the input'} was never stored; "
                        f"write it, or pass --allow-missing-chunks if it really is all {fill}"
                    )


class ZarrSource(Source):
    """A column is a place along the second axis, with all that lies along any further ones."""

    def __init__(self, array: CheckedArray, location: Location | None) -> None:
        super().__init__(array.shape, array.dtype)
        self.name, self._checked, self._array, self._location = array.name, array, array.array, location
        self.chunk_rows = max(1, min(self._array.chunks[0], self.n_rows))
        self._stream = ChunkStream.of(self._array, location) if location and len(array.shape) == 2 else None

    @property
    def _chunk_cost(self) -> int:
        values = math.prod((*self._array.chunks[:2], *self._array.shape[2:]))
        return values * self.dtype.itemsize * _DECODING_COPIES

    def reachability_check(self) -> Callable[[], object]:
        return partial(open_zarr, str(self._location)) if self._location else super().reachability_check()

    def check_budget(self, budget: Budget) -> None:
        if self._chunk_cost > budget.lone_task_bytes and not self._stream:
            what = f"decoding one chunk of {self._array.chunks}"
            raise budget.refusal(what, self._chunk_cost, "save the input in smaller chunks, or with zstd")

    def needs_staging(self, budget: Budget) -> bool:
        return self.chunk_rows > budget.rows_within(self.row_cost)

    def _staged(self, runner: Runner) -> Tiles:
        """One row of chunks is too much for a task, so each chunk is decoded once, into scratch."""
        budget = runner.budget
        if self._stream and self._chunk_cost > budget.task_bytes:
            return self._streamed(runner)
        width = self._array.chunks[1] * max(1, budget.task_bytes // self._chunk_cost)
        table = runner.scratch.table("input", [*range(0, self.n_rows, self.chunk_rows), self.n_rows])
        across = math.ceil(self._array.shape[1] / width)
        tiles = Tiles(table, self, across)
        places = list(np.ndindex(len(table.blocks), across))
        at_once = len(places) if self._chunk_cost <= budget.task_bytes else 1
        for first in range(0, len(places), at_once):
            runner.map(self._copy_tile, places[first : first + at_once], width=width, tiles=tiles)
        return tiles

    def _streamed(self, runner: Runner) -> Tiles:
        """Not even one chunk fits, so each is cut into bands as it is read."""
        height, width = self.chunk_rows, self._array.chunks[1]
        step = runner.budget.rows_within(width * self.dtype.itemsize * 2 * _DECODING_COPIES)
        tops = range(0, self.n_rows, height)
        starts = [start for top in tops for start in range(top, min(top + height, self.n_rows), step)]
        across = math.ceil(self.n_features / width)
        tiles = Tiles(runner.scratch.table("input", [*starts, self.n_rows]), self, across)
        runner.map(self._stream_chunk, list(np.ndindex(len(tops), across)), tiles=tiles)
        return tiles

    def _stream_chunk(self, place: tuple[int, int], tiles: Tiles) -> None:
        assert self._stream
        top, left = place[0] * self.chunk_rows, place[1] * self._stream.width
        blocks = [
            block for block in tiles.table.blocks if 0 <= tiles.table.starts[block] - top < self.chunk_rows
        ]
        heights = np.diff(tiles.table.starts)[blocks].tolist()
        key = self._array.metadata.encode_chunk_key(place)
        try:
            self._stream.location.size(key)
        except MissingError:  # zarr then decodes nothing, and the rule for absent chunks applies
            bands: Iterator[np.ndarray] = (
                self._read(*tiles.table.span(block), left, left + self._stream.width) for block in blocks
            )
        else:
            bands = self._stream.bands(key, heights)
        for block in blocks:
            with self._checked.explained(*tiles.table.span(block)):
                band = next(bands)
            tiles.put(band[:, : self.n_features - left].astype(self.dtype, copy=False), block, place[1])

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._read(start, stop, 0, self._array.shape[1])

    def _copy_tile(self, place: tuple[int, int], width: int, tiles: Tiles) -> None:
        left = place[1] * width
        tiles.put(self._read(*tiles.table.span(place[0]), left, left + width), *place)

    def _read(self, top: int, bottom: int, left: int, right: int) -> np.ndarray:
        values = self._checked[top:bottom, left:right]
        return values.reshape(len(values), math.prod(values.shape[1:]))


def open_node(store: Any, path: str = "") -> Any:
    """Consolidated metadata can be stale, and one unreadable entry in it would spoil all the others."""
    try:
        return zarr.open_array(store, path=path, mode="r")
    except (FileNotFoundError, zarr.errors.NodeTypeValidationError):
        return zarr.open_group(store, path=path, mode="r", use_consolidated=False)


def open_zarr(name: str) -> Any:
    location = locate(name)
    if isinstance(location, Folder) and not location.path.exists():
        raise InputError(f"{name} does not exist; check the path")
    try:
        return open_node(location.zarr_store(read_only=True))
    except EigenfoldError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{name} is not a Zarr array; give the folder that holds zarr.json or .zarray"
        ) from None
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"cannot open {name} as a Zarr array ({cause}); check that it is reachable"
        ) from None
