"""Reading one Zarr chunk from front to back, where it is raw or zstd, without ever holding all of it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import zarr

from eigenfold_core.location import Location

_READ_BYTES = 8_000_000


@dataclass(frozen=True)
class ChunkStream:
    location: Location
    dtype: np.dtype  # with the stored byte order
    width: int
    is_compressed: bool

    @classmethod
    def of(cls, array: zarr.Array, location: Location) -> Self | None:
        """None where the array's codecs need a whole chunk."""
        metadata: dict[str, Any] = array.metadata.to_dict()
        dtype = np.dtype(array.dtype)
        if metadata["zarr_format"] == 2:
            is_plain = metadata["order"] == "C" and not metadata["filters"]
            compressors = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        else:
            first, *rest = metadata["codecs"]
            is_plain, compressors = first["name"] == "bytes", [codec["name"] for codec in rest]
            is_big = first.get("configuration", {}).get("endian") == "big"
            dtype = dtype.newbyteorder(">" if is_big else "<")
        if is_plain and compressors in ([], ["zstd"]):
            return cls(location, dtype, array.chunks[1], bool(compressors))
        return None

    def bands(self, key: str, heights: list[int]) -> Iterator[np.ndarray]:
        """The first rows of the chunk, in bands of the given heights."""
        stream: Any = io.BufferedReader(_Stored(self.location, key), _READ_BYTES)
        if self.is_compressed:
            import zstandard

            decompressed = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
            stream = io.BufferedReader(decompressed)
        for number, height in enumerate(heights, 1):
            band = np.empty((height, self.width), self.dtype)
            if stream.readinto(band.reshape(-1).view(np.uint8)) < band.nbytes:
                raise EOFError("a chunk is cut short")
            while number == len(heights) and self.is_compressed and stream.read(_READ_BYTES):
                pass  # zstd's checksum comes last
            yield band


class _Stored(io.RawIOBase):
    def __init__(self, location: Location, key: str) -> None:
        self._location, self._key, self._size, self._at = location, key, location.size(key), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + min(len(buffer), _READ_BYTES), self._size)
        data = self._location.read(self._key, self._at, stop)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
