"""Immutable versions, and the log of promotions that says which one is current.

    versions/<name>/            Zarr arrays, and manifest.json written last
    promotions/<number>.json    the highest number is the pointer
    scratch/                    unfinished fits

A promotion creates the next number, which only one writer can do, on a folder and on S3 alike.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import xxhash
from pydantic import Field, ValidationError

from eigenfold_core.arrays import StoredArray
from eigenfold_core.errors import DamagedError, MissingError, StoreError
from eigenfold_core.location import Location, PathLike, locate
from eigenfold_core.manifest import FORMAT, Manifest, Record

MANIFEST = "manifest.json"
SCRATCH = "scratch"
_VERSION_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{6}")
_PROMOTION_NAME = re.compile(r"\d{10}\.json")


class Pointer(Record):
    """The state of a store after one promotion, rollback or prune."""

    number: int = 0
    time: datetime | None = None
    history: list[str] = Field(default_factory=list)  # the current version last; a rollback drops it
    servable: list[str] = Field(default_factory=list)  # promoted at some time and not pruned
    pruned: list[str] = Field(default_factory=list)  # being deleted, so no longer to be promoted

    @property
    def current(self) -> str | None:
        return self.history[-1] if self.history else None


@dataclass(frozen=True)
class Version:
    location: Location
    manifest: Manifest
    is_trusted: bool = False  # see `StoredArray`

    @property
    def name(self) -> str:
        return self.manifest.version

    def array(self, name: str) -> StoredArray:
        return StoredArray(self.location / name, self.manifest.arrays[name], self.is_trusted)

    def verify(self, each: Callable[..., Iterable[object]] = map) -> None:
        """Check every chunk against its checksum. `each` may be a pool's `map`."""
        arrays = map(self.array, self.manifest.arrays)
        chunks = [(array, chunk) for array in arrays for chunk in range(array.n_chunks)]
        list(each(lambda pair: len(pair[0].read_chunk(pair[1])), chunks))

    def check_complete(self) -> None:
        """Check that every chunk exists, without reading any."""
        stored = self.location.sizes()
        for name in self.manifest.arrays:
            array = self.array(name)
            if any(f"{name}/{array.key(chunk)}" not in stored for chunk in range(array.n_chunks)):
                raise DamagedError(f"part of {array.location} is missing; restore it, roll back or fit again")


class Store:
    def __init__(self, where: PathLike | Location) -> None:
        self.location = locate(where)

    def __str__(self) -> str:
        return str(self.location)

    def pointer(self) -> Pointer:
        """The latest state. It is empty where nothing was ever promoted."""
        names = list(filter(_PROMOTION_NAME.fullmatch, self.location.children("promotions")))
        if not names:
            return Pointer()
        try:
            stored = Pointer.model_validate_json(bytes(self.location.read(f"promotions/{names[-1]}")))
        except ValidationError:
            raise DamagedError(
                f"{self}/promotions/{names[-1]} is damaged; delete it to return to the state before"
            ) from None
        # The name decides, or the next change would be lost behind a file that was copied by hand.
        return stored.model_copy(update={"number": int(names[-1].removesuffix(".json"))})

    def names(self) -> list[str]:
        """All version folders, oldest first, unfinished ones included."""
        return list(filter(_VERSION_NAME.fullmatch, self.location.children("versions")))

    def open(self, name: str | None = None) -> Version:
        """The named version, promoted or not; by default the current one."""
        name = self.pointer().current if name is None else name
        if name is None:
            raise self.no_current_version()
        location = self.folder_of(name)
        try:
            stored = json.loads(bytes(location.read(MANIFEST)))
            if stored["format"] > FORMAT:
                raise StoreError(
                    f"version {name} has format {stored['format']}; upgrade eigenfold to read it"
                )
            if stored.pop("checksum") != _checksum(stored):
                raise ValueError
            return Version(location, Manifest.model_validate(stored))
        except MissingError:
            raise self._no_version(name) from None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(
                f"{location}/{MANIFEST} is damaged; restore it, roll back or fit again"
            ) from None

    def folder_of(self, name: str) -> Location:
        if not _VERSION_NAME.fullmatch(name):  # names come from clients too
            raise self._no_version(name)
        return self.location / f"versions/{name}"

    @staticmethod
    def new_name() -> str:
        """A name that sorts by time and is never used twice, even if the store is made again."""
        now = datetime.now(UTC)
        return f"{now:%Y%m%dT%H%M%SZ}-{now.microsecond * 256 // 10**6:02x}{secrets.token_hex(2)}"

    def commit(self, manifest: Manifest) -> Version:
        """Finish a version whose arrays are all written. It is not served until it is promoted."""
        location = self.folder_of(manifest.version)
        fields = json.loads(manifest.model_dump_json())
        text = json.dumps({**fields, "checksum": _checksum(fields)}, indent=1)
        location.flush()
        location.write(MANIFEST, text.encode(), durable=True)
        return Version(location, manifest)

    def promote(self, name: str, only_if: Callable[[Pointer], object] = bool) -> Pointer:
        """Make a finished version current. `only_if` sees the state that it would replace, and may raise."""

        def change(pointer: Pointer) -> Pointer:
            only_if(pointer)
            self.open(name)
            if name in pointer.pruned:
                raise self._no_version(name)
            history = [earlier for earlier in pointer.history if earlier != name]
            return pointer.model_copy(
                update={"history": [*history, name], "servable": sorted({*pointer.servable, name})}
            )

        return self.update(change)

    def update(self, change: Callable[[Pointer], Pointer]) -> Pointer:
        """Apply `change` to the latest state, again whenever another writer came first."""
        while True:
            before = self.pointer()
            if (after := change(before)) == before:
                return before
            after = after.model_copy(update={"number": before.number + 1, "time": datetime.now(UTC)})
            if self.location.create(f"promotions/{after.number:010d}.json", after.model_dump_json().encode()):
                return after

    def no_current_version(self) -> MissingError:
        return MissingError(f"{self} has no current version; check the path, or run `eigenfold fit` first")

    def _no_version(self, name: str) -> MissingError:
        return MissingError(f"{self} has no version {name[:80]!r}; `eigenfold versions` lists those it has")


def _checksum(fields: dict[str, object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
