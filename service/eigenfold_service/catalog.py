"""The versions a process has loaded: the current one, which follows the store, and a few pinned ones.

Its state is touched on the event loop only. The store is read on other threads, so a slow or
unreachable one delays no request for a loaded version.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from grpc import StatusCode

from eigenfold_core.errors import DamagedError, EigenfoldError, MissingError
from eigenfold_core.manifest import Manifest
from eigenfold_core.projectors import Projector, load_projector
from eigenfold_core.store import Pointer, Store
from eigenfold_service import logs
from eigenfold_service.errors import ServiceError
from eigenfold_service.metrics import Counters
from eigenfold_service.mirror import Mirror
from eigenfold_service.settings import ServerSettings

T = TypeVar("T")

_POLLS_BETWEEN_ATTEMPTS = 10  # verifying a damaged version reads all of it


@dataclass(frozen=True)
class Model:
    """A verified, warm version. A request that holds one is safe from any swap or eviction."""

    manifest: Manifest
    projector: Projector


@dataclass(frozen=True)
class _Failure:
    kind: type[EigenfoldError]
    message: str
    retry_at: float


class Catalog:
    def __init__(
        self, store: Store, mirror: Mirror | None, settings: ServerSettings, counters: Counters
    ) -> None:
        self.current: Model | None = None
        self.pointer = Pointer()
        self._store, self._mirror, self._settings, self._counters = store, mirror, settings, counters
        self._pinned: OrderedDict[str, Model] = OrderedDict()  # least recently used first
        self._failures: dict[str, _Failure] = {}
        self._loading, self._reading = asyncio.Lock(), asyncio.Lock()
        self._pointer_asked_at = 0.0
        self._complaint = ""

    def loaded(self, name: str) -> Model | None:
        """The named version, or the current one for no name, if it can answer at once."""
        if not name or (self.current and name == self.current.projector.version):
            return self.current
        if name in self._pinned:
            self._pinned.move_to_end(name)
        return self._pinned.get(name)

    async def fetch(self, name: str) -> Model:
        """Load the version a request names. The errors are for clients, so they hold no paths."""
        if self.current is None:
            raise ServiceError("the server is still loading its model; try again", StatusCode.UNAVAILABLE)
        try:
            if name not in self.pointer.servable:
                await self._read_pointer()  # another replica may have seen its promotion first
            if name in self.pointer.servable:
                # A load outlives an impatient caller, or no retry would ever find it done.
                loading = asyncio.create_task(self._load(name))
                loading.add_done_callback(lambda task: task.cancelled() or task.exception())
                return await asyncio.shield(loading)
        except MissingError:
            pass
        except DamagedError:
            raise ServiceError(
                "that version is damaged; name another", StatusCode.FAILED_PRECONDITION
            ) from None
        except EigenfoldError:
            raise ServiceError(
                "the server cannot read that version; try again", StatusCode.UNAVAILABLE
            ) from None
        raise ServiceError(
            f"version {name[:80]!r} is not served; GetModel lists those that are", StatusCode.NOT_FOUND
        )

    async def start(self) -> None:
        """Load the current version or, like a replica that was already running, the last sound one."""
        while True:
            try:
                return await self._load_newest_sound()
            except EigenfoldError as error:
                if not self._settings.wait:
                    raise
                self._complain("waiting for a version", error)
            await asyncio.sleep(self._settings.poll_seconds)

    async def follow(self) -> None:
        """Keep up with the store for ever. Whatever goes wrong, the current version stays."""
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await self._read_pointer()
                self._switch_to(await self._load(self._history()[-1]))
                self._counters.stale, self._complaint = False, ""
            except Exception as error:
                self._complain("cannot follow the store", error)
            if self._mirror:
                await _in_thread(self._mirror.sweep)

    async def _load_newest_sound(self) -> None:
        await self._read_pointer()
        errors = []
        for name in reversed(self._history()):
            try:
                return self._switch_to(await self._load(name))
            except (DamagedError, MissingError) as error:
                errors.append(error)
        raise errors[0]

    def _history(self) -> list[str]:
        if not self.pointer.history:
            raise MissingError(
                f"{self._store} has no current version; check the path, or run `eigenfold fit` first"
            )
        return self.pointer.history

    async def _read_pointer(self) -> None:
        """Callers that wait together share one read."""
        wanted_at = time.monotonic()
        async with self._reading:
            if self._pointer_asked_at > wanted_at:
                return
            asked_at = time.monotonic()
            self.pointer = await _in_thread(self._store.pointer)
            self._pointer_asked_at = asked_at
        if self.pointer.history:  # an empty store is more likely a lost mount than a prune
            for known in (self._pinned, self._failures):
                for pruned in known.keys() - self.pointer.servable:
                    del known[pruned]

    async def _load(self, name: str) -> Model:
        if model := self.loaded(name):
            return model
        async with self._loading:  # one at a time bounds the memory
            if model := self.loaded(name):
                return model
            if (failure := self._failures.get(name)) and time.monotonic() < failure.retry_at:
                raise failure.kind(failure.message)
            started = time.monotonic()
            try:
                model = await _in_thread(lambda: self._open(name))
            except EigenfoldError as error:
                self._note_failure(name, error)
                raise
            self._failures.pop(name, None)
            self._counters.loads += 1
            logs.info("version loaded", version=name, seconds=round(time.monotonic() - started, 3))
            self._keep(model)
            return model

    def _open(self, name: str) -> Model:
        version = self._store.open(name)
        try:
            projector = self._mirror.load(version) if self._mirror else load_projector(version)
            projector.warm()
            projector.project(np.ones(projector.n_features, np.float64))
        except EigenfoldError:
            raise
        except Exception as error:
            raise DamagedError(
                f"version {name} cannot project ({error!r}); roll back or fit again"
            ) from error
        return Model(version.manifest, projector)

    def _note_failure(self, name: str, error: EigenfoldError) -> None:
        if name not in self._failures:
            logs.warning("version failed to load", version=name, cause=str(error))
        pause = (
            _POLLS_BETWEEN_ATTEMPTS * self._settings.poll_seconds if isinstance(error, DamagedError) else 0
        )
        retry_at = time.monotonic() + pause
        self._failures[name] = _Failure(type(error), str(error), retry_at)
        self._counters.failed_loads += 1

    def _keep(self, model: Model) -> None:
        self._pinned[model.projector.version] = model
        while len(self._pinned) > self._settings.cached_versions:
            self._pinned.popitem(last=False)

    def _switch_to(self, model: Model) -> None:
        if model is self.current:
            return
        previous, self.current = self.current, model
        self._pinned.pop(model.projector.version, None)
        if previous:
            self._keep(previous)  # clients are in the middle of inputs pinned to it
        self._counters.version = model.projector.version.encode()
        logs.info("version current", version=model.projector.version)

    def _complain(self, event: str, error: Exception) -> None:
        """Log a lasting fault once, not at every poll."""
        self._counters.stale = True
        if str(error) != self._complaint:
            self._complaint = str(error)
            logs.warning(event, cause=self._complaint)


def _in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Unlike `asyncio.to_thread`, a read stuck on a dead store does not hold up the process's exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="eigenfold-store", daemon=True).start()
    return asyncio.wrap_future(outcome)
