"""A location in an object store, through obstore."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from eigenfold_core.errors import MissingError, StoreError
from eigenfold_core.location.base import Bytes, Location, seconds_in
from eigenfold_core.location.lease import leased

_UPLOAD_BYTES = 16 << 20
OUTAGE_SECONDS = "EIGENFOLD_OUTAGE_SECONDS"  # the variable that says how long to retry an object store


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
                with suppress(MissingError):  # the winner has not finished, or has deleted it again
                    return self.read(key) == data
                return False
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

    def held(self) -> AbstractContextManager[None]:
        return leased(self)

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import ObjectStore

        with self._connected("open"):
            return ObjectStore(_client(self.url), read_only=read_only)

    @contextmanager
    def _connected(self, verb: str) -> Iterator[tuple[Any, str]]:
        """The bucket's client, shared by all its prefixes, and this prefix."""
        from obstore.exceptions import BaseError

        url = urlsplit(self.url)
        try:
            root = f"{url.path}/".lstrip("/")
            yield _client(f"{url.scheme}://{url.netloc}"), root
        except FileNotFoundError:
            raise MissingError(f"an object or bucket of {self} does not exist") from None
        except BaseError as error:
            cause = str(error).partition("\n")[0]
            raise StoreError(
                f"cannot {verb} {self} ({cause}); check the endpoint and credentials, then run it again"
            ) from None


def _client(url: str) -> Any:
    environment = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    return _connect(url, seconds_in(OUTAGE_SECONDS, 60), frozenset(environment))


@cache
def _connect(url: str, patience: float, environment: frozenset[tuple[str, str]]) -> Any:
    """One client for each URL and set of credentials, so that connections are reused."""
    from obstore.store import from_url

    return from_url(url, retry_config={"max_retries": 1000, "retry_timeout": timedelta(seconds=patience)})
