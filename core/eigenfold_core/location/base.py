"""What a folder and an object-store prefix have in common."""

import math
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from eigenfold_core.errors import InputError

Bytes = bytes | memoryview


class Location(ABC):
    """Keys are relative, with `/` between their parts."""

    @abstractmethod
    def __truediv__(self, key: str) -> "Location": ...

    @abstractmethod
    def read(self, key: str, start: int = 0, stop: int | None = None) -> memoryview:
        """The bytes of `key`, read-only. A file is mapped, so only the pages touched are read."""

    @abstractmethod
    def write(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        """Store the parts end to end. With `durable` they survive a power cut."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Store `data` durably unless `key` exists. Of several callers exactly one gets True."""

    @abstractmethod
    def size(self, key: str) -> int:
        """Size in bytes of one key."""

    @abstractmethod
    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Size in bytes of every key below the folder `prefix`."""

    @abstractmethod
    def children(self, prefix: str = "") -> list[str]:
        """Sorted names directly below the folder `prefix`."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Delete one key, if it exists."""

    @abstractmethod
    def clear(self, prefix: str = "") -> None:
        """Delete the folder `prefix`, if it exists."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Hold a folder until the block ends or the process dies."""

    def link(self, key: str, file: Path) -> bool:
        """Make `key` another name of a file that will not change. False where that cannot be done."""
        return False

    def uncache(self, prefix: str) -> None:  # noqa: B027
        """Tell the system that the folder `prefix` will not be read again soon."""

    def sync(self) -> None:  # noqa: B027  (an object store's writes are durable)
        """Make all that was written here so far survive a power cut."""

    def flush(self) -> None:  # noqa: B027
        """The same once all writers have ended, and delete what killed ones left."""

    def remove_if_empty(self) -> None:  # noqa: B027  (an object store has no folders)
        """Delete this folder if nothing is in it."""

    @abstractmethod
    def zarr_store(self, *, read_only: bool) -> Any: ...


def seconds_in(variable: str, default: float) -> float:
    """The time that an environment variable gives."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"{variable} cannot be {text!r}: give a number of seconds, such as {default}")
