"""The headers of the .npy files in scratch."""

import io
import re
from functools import lru_cache

import numpy as np

from eigenfold_core.location import Location

HEADER_BYTES = 128  # with one or two plain dimensions
_HEADER = re.compile(rb"'descr': '([^']+)', 'fortran_order': False, 'shape': \(([\d, ]*)\)")


def header_of(array: np.ndarray) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return header.getvalue()


@lru_cache(maxsize=4096)
def parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    """NumPy's own reader calls `ast`, which fails at random under threads in Python 3.11.7."""
    if (found := _HEADER.search(header)) is None:
        raise ValueError("not a .npy header")
    return tuple(map(int, re.findall(rb"\d+", found[2]))), np.dtype(found[1].decode())


@lru_cache(maxsize=16_384)
def fetch_header(location: Location, key: str) -> tuple[tuple[int, ...], np.dtype]:
    """No key is used for two arrays, so a header need be fetched only once."""
    return parse_header(bytes(location.read(key, 0, HEADER_BYTES)))
