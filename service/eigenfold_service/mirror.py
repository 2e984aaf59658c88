"""Local copies of a remote store's projectors, so that processes map one copy between them.

A process holds a shared lock on a copy's folder for as long as it uses the projector. Whoever can
lock a folder exclusively may delete it, so even a killed process leaves nothing pinned.
"""

import fcntl
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eigenfold_core.errors import ResourceError
from eigenfold_core.location import Folder, Location
from eigenfold_core.projectors import PROJECTOR, Projector, load_projector
from eigenfold_core.store import Version

_READ_BYTES = 32 << 20


class Mirror:
    def __init__(self, root: Path) -> None:
        self._root = root

    def load(self, version: Version) -> Projector:
        """The version's verified projector, downloaded unless another process has done so."""
        folder = self._root / version.name
        try:
            with _locked(self._root, fcntl.LOCK_EX):
                if not folder.exists():
                    self._download(version.location, folder)
                lease = os.open(folder, os.O_RDONLY)
                fcntl.flock(lease, fcntl.LOCK_SH)
        except OSError as error:
            raise ResourceError(
                f"cannot copy the model to {self._root}: {error.strerror}; choose a folder with --cache-dir"
            ) from None
        try:
            projector = load_projector(Version(Folder(folder), version.manifest))
        except BaseException:
            os.close(lease)
            raise
        weakref.finalize(projector, os.close, lease)
        return projector

    def sweep(self) -> None:
        """Delete the copies that no process uses, damaged and unfinished ones among them."""
        exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
        with suppress(OSError), _locked(self._root, exclusive):
            for folder in self._root.iterdir():
                with suppress(BlockingIOError), _locked(folder, exclusive):
                    shutil.rmtree(folder)

    def _download(self, source: Location, folder: Path) -> None:
        partial = self._root / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for key, size in source.sizes(PROJECTOR).items():
            (partial / key).parent.mkdir(parents=True, exist_ok=True)
            with (partial / key).open("wb") as file:
                for start in range(0, size, _READ_BYTES):
                    file.write(source.read(key, start, min(start + _READ_BYTES, size)))
        partial.rename(folder)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
