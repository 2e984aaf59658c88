"""A folder or an object-store prefix, seen as named byte strings that appear whole or not at all."""

import errno
import fcntl
import mmap
import os
import secrets
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from eigenfold_core.errors import InputError, MissingError, ResourceError, StoreError
from eigenfold_core.lease import busy, leased

Bytes = bytes | memoryview
PathLike = str | os.PathLike[str]

_UPLOAD_BYTES = 16 << 20
OUTAGE_SECONDS = "EIGENFOLD_OUTAGE_SECONDS"  # the variable that says how long to retry an object store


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

    def held(self) -> AbstractContextManager[None]:
        """Hold a folder until the block ends or the process dies."""
        return leased(self)

    def flush(self) -> None:  # noqa: B027  (an object store's writes are durable)
        """Make all that was written here survive a power cut, and delete what killed writers left."""

    def remove_if_empty(self) -> None:  # noqa: B027  (an object store has no folders)
        """Delete this folder if nothing is in it."""

    @abstractmethod
    def zarr_store(self, *, read_only: bool) -> Any: ...


def locate(where: "PathLike | Location") -> Location:
    """The location that a path or URL names."""
    if isinstance(where, Location):
        return where
    text = os.fspath(where)
    if "://" not in text:
        return Folder(Path(text).expanduser().absolute())
    url = urlsplit(text)
    if url.scheme == "file":
        return Folder(Path(url2pathname(url.path)))
    if url.password or url.query:
        # The URL is stored in manifests and printed in logs.
        raise InputError("a URL must not hold credentials or a query; set them in the environment")
    return Bucket(text.rstrip("/"))


def _sync(path: Path) -> None:
    with suppress(FileNotFoundError):  # a task that ran twice may be renaming its temporary file
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Owner:
    pass


def _remove_if_made_by(process: int, path: Path) -> None:
    if os.getpid() == process:  # not in a forked child
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class Folder(Location):
    path: Path
    owner: object = field(default=None, compare=False, repr=False)  # what keeps a temporary folder alive

    @classmethod
    def temporary(cls) -> "Folder":
        """A private folder that goes when the last location within it does, in this process."""
        owner = _Owner()
        path = Path(tempfile.mkdtemp(prefix="eigenfold-"))
        weakref.finalize(owner, _remove_if_made_by, os.getpid(), path)
        return cls(path, owner)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, key: str) -> "Folder":
        return Folder(self.path / key, self.owner)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> memoryview:
        with self._explained("read", key), open(f"{self.path}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size == 0:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[start:stop]

    def write(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        with self._staged(key, parts, durable) as partial:
            partial.replace(self.path / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, (data,), durable=True) as partial:
            try:
                (self.path / key).hardlink_to(partial)
            except FileExistsError:
                return False
        return True

    def size(self, key: str) -> int:
        with self._explained("read", key):
            return (self.path / key).stat().st_size

    def sizes(self, prefix: str = "") -> dict[str, int]:
        found = {}
        with self._explained("list", prefix):
            for path in (self.path / prefix).rglob("*"):
                with suppress(FileNotFoundError):  # deleted since it was listed
                    if path.is_file():
                        found[path.relative_to(self.path).as_posix()] = path.stat().st_size
        return found

    def children(self, prefix: str = "") -> list[str]:
        with self._explained("list", prefix), suppress(FileNotFoundError):
            return sorted(path.name for path in (self.path / prefix).iterdir())
        return []

    def remove(self, key: str) -> None:
        with self._explained("delete", key):
            (self.path / key).unlink(missing_ok=True)

    def clear(self, prefix: str = "") -> None:
        with self._explained("delete", prefix), suppress(FileNotFoundError):
            shutil.rmtree(self.path / prefix)

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(self.path, read_only=read_only)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._explained("write", "lock"):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy(self) from None
            except OSError:
                pass  # some cluster file systems have no locks
            yield

    def flush(self) -> None:
        for partial in self.path.rglob(".*.partial"):
            self.remove(str(partial.relative_to(self.path)))
        if self.owner is None:  # a temporary folder would not be found again
            with (
                self._explained("write", ""),
                ThreadPoolExecutor(16) as pool,
            ):  # the disk commits them together
                list(pool.map(_sync, [self.path.parent, self.path, *self.path.rglob("*")]))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    @contextmanager
    def _staged(self, key: str, parts: tuple[Bytes, ...], durable: bool) -> Iterator[Path]:
        """A complete temporary file beside `key`, for the caller to put in its place."""
        target = self.path / key
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        with self._explained("write", key):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(parts)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                yield partial
                if durable:
                    _sync(target.parent)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise MissingError(f"{self.path / key} does not exist") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise ResourceError(
                    f"the disk of {self} is full; free some space and run the same command again"
                ) from None
            raise StoreError(f"cannot {verb} {self.path / key}: {error.strerror}") from None


@dataclass(frozen=True)
class Bucket(Location):
    """A prefix in an object store. Endpoint and credentials come from each process's environment."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> "Bucket":
        return Bucket(f"{self.url}/{key}")

    def read(self, key: str, start: int = 0, stop: int | None = None) -> memoryview:
        if stop is not None and stop <= start:
            return memoryview(b"")
        span = (start, stop) if stop is not None else {"offset": start} if start else None
        with self._connected("read") as (store, root):
            return memoryview(store.get(root + key, options={"range": span} if span else None).bytes())

    def write(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        with self._connected("write") as (store, root):
            if sum(map(len, parts)) <= _UPLOAD_BYTES:
                store.put(root + key, b"".join(parts), use_multipart=False)
            else:  # in slices, so that no second copy of it all is made
                slices = (
                    bytes(p[at : at + _UPLOAD_BYTES]) for p in parts for at in range(0, len(p), _UPLOAD_BYTES)
                )
                store.put(root + key, slices, chunk_size=_UPLOAD_BYTES, max_concurrency=2)

    def create(self, key: str, data: bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._connected("write") as (store, root):
            try:
                store.put(root + key, data, mode="create")
            except AlreadyExistsError:
                # A retried request may have lost to its own first attempt.
                return self.read(key) == data
        return True

    def size(self, key: str) -> int:
        with self._connected("read") as (store, root):
            return store.head(root + key)["size"]

    def sizes(self, prefix: str = "") -> dict[str, int]:
        with self._connected("list") as (store, root):
            found = store.list(root + prefix or None).collect()
        return {item["path"].removeprefix(root): item["size"] for item in found}

    def children(self, prefix: str = "") -> list[str]:
        with self._connected("list") as (store, root):
            found = store.list_with_delimiter(root + prefix or None)
            # Some servers go on listing a prefix for a while after its last object is gone.
            folders = [path for path in found["common_prefixes"] if any(store.list(path, chunk_size=1))]
        paths = [*folders, *(item["path"] for item in found["objects"])]
        return sorted(path.rpartition("/")[2] for path in paths)

    def remove(self, key: str) -> None:
        with suppress(MissingError), self._connected("delete in") as (store, root):
            store.delete(root + key)

    def clear(self, prefix: str = "") -> None:
        keys = self.sizes(prefix)
        with suppress(MissingError), self._connected("delete in") as (store, root):
            store.delete([root + key for key in keys])

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import ObjectStore

        with self._connected("open"):
            return ObjectStore(_connect(self.url, _client_environment()), read_only=read_only)

    @contextmanager
    def _connected(self, verb: str) -> Iterator[tuple[Any, str]]:
        """The bucket's client, shared by all its prefixes, and this prefix."""
        from obstore.exceptions import BaseError

        url = urlsplit(self.url)
        try:
            root = f"{url.path}/".lstrip("/")
            yield _connect(f"{url.scheme}://{url.netloc}", _client_environment()), root
        except FileNotFoundError:
            raise MissingError(f"an object or bucket of {self} does not exist") from None
        except BaseError as error:
            cause = str(error).partition("\n")[0]
            raise StoreError(
                f"cannot {verb} {self} ({cause}); check the endpoint and credentials, then run it again"
            ) from None


def _client_environment() -> frozenset[tuple[str, str]]:
    prefixes = ("AWS_", "GOOGLE_", "AZURE_", OUTAGE_SECONDS)
    return frozenset(item for item in os.environ.items() if item[0].startswith(prefixes))


@cache
def _connect(url: str, environment: frozenset[tuple[str, str]]) -> Any:
    """One client for each URL and set of credentials, so that connections are reused."""
    from obstore.store import from_url

    patience = timedelta(seconds=float(dict(environment).get(OUTAGE_SECONDS, 60)))
    return from_url(url, retry_config={"max_retries": 1000, "retry_timeout": patience})
