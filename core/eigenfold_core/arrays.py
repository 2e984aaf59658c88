"""Zarr arrays whose chunks are plain bytes, so that they can be checksummed and mapped."""

import json
import math
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from eigenfold_core.errors import DamagedError, MissingError
from eigenfold_core.location import Location
from eigenfold_core.manifest import ArrayRecord


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum_of(*parts: memoryview) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def write_group(location: Location, attributes: dict[str, str] | None = None) -> None:
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    location.write("zarr.json", json.dumps(metadata).encode())


@dataclass(frozen=True)
class StoredArray:
    """One array, for reading or for writing. Each chunk has one writer."""

    location: Location
    record: ArrayRecord
    is_trusted: bool = False  # this job has just written or verified it, so it is not checked again

    @classmethod
    def plan(
        cls, location: Location, shape: tuple[int, ...], dtype: DTypeLike, most_rows: int, equal: bool = True
    ) -> "StoredArray":
        """An array yet to be written, in chunks of `most_rows` rows or, if `equal`, of no more than that."""
        chunk_rows = (
            math.ceil(shape[0] / math.ceil(shape[0] / most_rows)) if shape[0] and equal else max(most_rows, 1)
        )
        fields = {"shape": shape, "dtype": np.dtype(dtype).name, "chunk_rows": chunk_rows, "checksums": []}
        return cls(location, ArrayRecord.model_validate(fields))

    @classmethod
    def write_whole(cls, location: Location, values: np.ndarray) -> ArrayRecord:
        """Store `values` as a single chunk."""
        array = cls.plan(location, values.shape, values.dtype, len(values))
        return array.finish([array.write_chunk(0, values)] if len(values) else [])

    @property
    def n_chunks(self) -> int:
        return math.ceil(self.record.shape[0] / self.record.chunk_rows)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.record.shape[1:]) * np.dtype(self.record.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.record.shape[0] * self.row_bytes

    def span(self, chunk: int) -> tuple[int, int]:
        start = chunk * self.record.chunk_rows
        return start, min(start + self.record.chunk_rows, self.record.shape[0])

    def key(self, chunk: int) -> str:
        return f"c/{chunk}" + "/0" * (len(self.record.shape) - 1)

    def write_chunk(self, chunk: int, *pieces: np.ndarray) -> str:
        """Store consecutive pieces as one chunk, and return its checksum."""
        parts = [bytes_of(piece.astype(self.record.dtype, copy=False)) for piece in pieces]
        padding = self.record.chunk_rows - sum(map(len, pieces))  # Zarr stores the last chunk at full size
        parts.append(memoryview(bytes(padding * self.row_bytes)))
        self.location.write(self.key(chunk), *parts)
        return checksum_of(*parts)

    def finish(self, checksums: list[str]) -> ArrayRecord:
        """Write the Zarr metadata once all chunks are there, and return the manifest's entry."""
        shape, dtype = self.record.shape, np.dtype(self.record.dtype)
        chunk_shape = (self.record.chunk_rows, *shape[1:])
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default"},
            # To other readers a lost chunk must not look like data.
            "fill_value": "NaN" if dtype.kind == "f" else -1 if dtype.kind == "i" else np.iinfo(dtype).max,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        self.location.write("zarr.json", json.dumps(metadata).encode())
        return self.record.model_copy(update={"checksums": checksums})

    def read_chunk(self, chunk: int) -> np.ndarray:
        """The chunk's rows, read-only, once they match their checksum."""
        remedy = "restore it from a copy, roll back or fit again"
        try:
            data = self.location.read(self.key(chunk))
        except MissingError:
            raise DamagedError(f"{self.location}/{self.key(chunk)} is missing; {remedy}") from None
        if not self.is_trusted and checksum_of(data) != self.record.checksums[chunk]:
            raise DamagedError(f"{self.location}/{self.key(chunk)} fails its checksum; {remedy}")
        start, stop = self.span(chunk)
        rows = np.frombuffer(data, self.record.dtype).reshape(-1, *self.record.shape[1:])[: stop - start]
        rows.flags.writeable = False
        return rows

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows `start` to `stop`. Within one chunk of a folder this is a view of the mapped file."""
        stop = self.record.shape[0] if stop is None else stop
        size = self.record.chunk_rows
        pieces = [
            self.read_chunk(chunk)[max(start - chunk * size, 0) : stop - chunk * size]
            for chunk in range(start // size, math.ceil(stop / size))
        ]
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([np.empty((0, *self.record.shape[1:]), self.record.dtype), *pieces])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The given rows in the given order, with one chunk in memory at a time."""
        taken = np.empty((len(rows), *self.record.shape[1:]), self.record.dtype)
        chunks, within = np.divmod(rows, self.record.chunk_rows)
        for chunk in np.unique(chunks):
            here = chunks == chunk
            taken[here] = self.read_chunk(int(chunk))[within[here]]
        return taken
