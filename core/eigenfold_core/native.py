"""Settings that a whole process shares: the threads of BLAS, and the habits of glibc's allocator."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_WORTH_TRIMMING = 32_000_000


@cache
def blas() -> Any:
    import scipy.linalg  # noqa: F401  (it has a BLAS of its own, which must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


def reuse_freed_memory(block_bytes: int, kept_bytes: int) -> None:
    """Have each thread's heap serve blocks of up to `block_bytes`, and keep `kept_bytes` free for them."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, block_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, kept_bytes)


def release_free_memory() -> None:
    """Hand freed memory back to the system; glibc would keep it resident."""
    # Left to adapt, each thread's heap would keep 64 MB that trimming does not reach.
    reuse_freed_memory(8_000_000, 16_000_000)
    _trim_heaps()


def make_room_for(size: int) -> None:
    """Before taking many bytes from the system, hand back freed ones, as new pages can be slow to get."""
    if size > _WORTH_TRIMMING:
        _trim_heaps()


def _trim_heaps() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
