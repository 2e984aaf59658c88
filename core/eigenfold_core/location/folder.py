"""A location on a file system. A file is written under another name, and then put in its place."""

import errno
import fcntl
import mmap
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from eigenfold_core.errors import MissingError, ResourceError, StoreError
from eigenfold_core.location.base import Bytes, Location
from eigenfold_core.location.lease import busy, leased


def _sync(path: Path) -> None:
    with suppress(FileNotFoundError):  # a task that ran twice may be renaming its temporary file
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _raise_unless_hidden(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
        raise error


def _is_in_place(file: IO[str]) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())
    return False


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

    def write_over(self, dead: str, key: str, *parts: Bytes) -> None:
        """Like `write`, into the pages of a file that nobody will read again, if it exists."""
        try:
            with self._explained("write", key):
                with (self.path / dead).open("r+b") as file:
                    file.writelines(parts)
                    file.truncate()
                (self.path / key).parent.mkdir(exist_ok=True)
                (self.path / dead).replace(self.path / key)
        except MissingError:
            self.write(key, *parts)

    def link(self, key: str, file: Path) -> bool:
        target = self.path / key
        with suppress(OSError):  # another file system, or one without hard links
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            target.hardlink_to(file)
            return True
        return False

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, (data,), durable=True) as partial:
            try:
                (self.path / key).hardlink_to(partial)
            except FileExistsError:
                return partial.stat().st_nlink > 1  # on NFS, a retried request may lose to its first attempt
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise StoreError(
                        f"the file system of {self} has no hard links; put the store on one that has"
                    ) from None
                raise
        return True

    def size(self, key: str) -> int:
        with self._explained("read", key):
            return (self.path / key).stat().st_size

    def sizes(self, prefix: str = "") -> dict[str, int]:
        found = {}
        with self._explained("list", prefix):
            for folder, _, names in os.walk(self.path / prefix, onerror=_raise_unless_hidden):
                for path in map(Path(folder).joinpath, names):
                    with suppress(FileNotFoundError):  # deleted since it was listed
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
            try:
                lock = (self.path / "lock").open("a")
            except FileNotFoundError:  # its holder is deleting the folder
                raise busy(self) from None
        with lock, ExitStack() as instead:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy(self) from None
            except OSError:  # some cluster file systems have no locks
                instead.enter_context(leased(self))
            if not _is_in_place(lock):  # its last holder deleted it, so it keeps nobody out
                raise busy(self)
            yield

    def uncache(self, prefix: str) -> None:
        for key in self.sizes(prefix):
            with suppress(OSError, AttributeError), (self.path / key).open("rb") as file:  # it is only advice
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        if self.owner is None:  # a temporary folder would not be found again
            with self._explained("write", ""), ThreadPoolExecutor(16) as pool:  # they are committed together
                list(pool.map(_sync, [self.path.parent, self.path, *self.path.rglob("*")]))

    def flush(self) -> None:
        for partial in self.path.rglob(".*.partial"):
            self.remove(str(partial.relative_to(self.path)))
        self.sync()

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
            raise StoreError(
                f"cannot {verb} {self.path / key}: {error.strerror}; check the path and its permissions"
            ) from None
