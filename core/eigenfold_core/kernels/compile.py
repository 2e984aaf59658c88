"""How kernels are compiled and cached.

numba's own `cache=True` fails at import where nothing is writable, cannot read a cache that it
cannot write, and misses edits to a callee in another file. This cache does none of that.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import caching

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough to vectorise sums; full fastmath would drop the checks for NaN and infinity.
_OPTIONS = {
    "nogil": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def kernel(function: Function) -> Function:
    """Compile on first call, and keep the machine code on disk where that is possible."""
    compiled = numba.njit(**_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        compiled._cache = _Cache(function)
    return compiled


def helper(function: Function) -> Function:
    """Compile into the kernels that call it. It cannot be called from Python."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True, _nrt=False)(function)


def called_helper(function: Function) -> Function:
    """A helper for a rare case. It is not inlined, which keeps its callers small and quick to compile."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True, _nrt=False)(function)


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. numba compiles for writable and read-only arguments apart; this spares one."""
    if not array.flags.writeable:
        return array
    view = array.view()
    view.setflags(write=False)
    return view


@cache
def _digest_of_all_kernels() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


class _Stamped:
    def get_source_stamp(self) -> bytes:
        return _digest_of_all_kernels()


class _Configured(_Stamped, caching.UserProvidedCacheLocator):
    """NUMBA_CACHE_DIR, writable or not."""

    def ensure_cache_path(self) -> None:
        with suppress(OSError):
            super().ensure_cache_path()


class _Installed(_Stamped, caching.InTreeCacheLocator):
    """Beside the source, if that is writable or was filled by whoever installed it."""

    def ensure_cache_path(self) -> None:
        if not any(Path(self.get_cache_path()).glob("*.nbi")):
            super().ensure_cache_path()


class _Home(_Stamped, caching.UserWideCacheLocator):
    """The user's cache folder, writable or not."""

    def ensure_cache_path(self) -> None:
        with suppress(OSError):
            super().ensure_cache_path()


class _Locations(caching.CompileResultCacheImpl):
    _locator_classes = (_Configured, _Installed, _Home)


class _Cache(caching.FunctionCache):
    _impl_class = _Locations

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # the next process compiles again
            super().save_overload(signature, compiled)
