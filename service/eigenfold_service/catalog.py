"""The versions a process has loaded: the current one, which follows the store, and a few pinned ones.

A request for a loaded version never waits for the store, however slow that is.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from grpc import StatusCode

from eigenfold_core.errors import DamagedError, EigenfoldError, MissingError
from eigenfold_core.store import Pointer
from eigenfold_service import logs
from eigenfold_service.errors import ServiceError
from eigenfold_service.loader import Loader, Model
from eigenfold_service.metrics import Counters
from eigenfold_service.settings import ServerSettings


class Catalog:
    def __init__(self, loader: Loader, settings: ServerSettings, counters: Counters) -> None:
        self.current: Model | None = None
        self.pointer = Pointer()
        self._loader, self._settings, self._counters = loader, settings, counters
        self._pinned: OrderedDict[str, Model] = OrderedDict()  # least recently used first
        self._changing = threading.RLock()  # guards `current` and `_pinned`, and is never held for long
        self._loading, self._reading = threading.Lock(), threading.Lock()
        self._pointer_asked_at = float("-inf")
        self._complaint = ""

    def loaded(self, name: str) -> Model | None:
        """The named version, or the current one for no name, if it can answer at once."""
        if not name:
            return self.current
        with self._changing:
            if name in self._pinned:
                self._pinned.move_to_end(name)
            return self.current if self.current and name == self.current.name else self._pinned.get(name)

    def fetch(self, name: str) -> Model:
        """Load the version a request names. The errors are for clients, so they hold no paths."""
        try:
            if name not in self.pointer.servable:
                self._read_pointer()  # another replica may have seen its promotion first
            if name in self.pointer.servable:
                return self._load(name)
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

    def follow(self, stopping: threading.Event, on_ready: Callable[[], None]) -> None:
        """Keep up with the store until told to stop. Only a failure to load the first version raises."""
        while not stopping.is_set():
            try:
                if self.current:
                    self._switch_to(self._load(self._history()[-1]))
                else:
                    self._switch_to(self._newest_sound())
                    on_ready()
                self._counters.stale, self._complaint = False, ""
            except Exception as error:
                if not (self.current or self._settings.wait):
                    raise
                self._complain(error)
            self._loader.tidy()
            stopping.wait(self._settings.poll_seconds)

    def _newest_sound(self) -> Model:
        """The current version or else, like a replica that was already running, the last that loads."""
        errors = []
        for name in reversed(self._history()):
            try:
                return self._load(name)
            except (DamagedError, MissingError) as error:
                errors.append(error)
        raise errors[0]

    def _history(self) -> list[str]:
        self._read_pointer()
        if history := self.pointer.history:
            return history
        raise self._loader.store.no_current_version()

    def _read_pointer(self) -> None:
        """Callers that wait together share one read."""
        wanted_at = time.monotonic()
        with self._reading:
            if self._pointer_asked_at > wanted_at:
                return
            asked_at = time.monotonic()
            self.pointer, self._pointer_asked_at = self._loader.store.pointer(), asked_at
            if self.pointer.history:  # an empty store is more likely a lost mount than a prune
                with self._changing:
                    for pruned in self._pinned.keys() - self.pointer.servable:
                        del self._pinned[pruned]

    def _load(self, name: str) -> Model:
        if model := self.loaded(name):
            return model
        with self._loading:  # one at a time bounds the memory
            return self.loaded(name) or self._keep(self._loader.load(name))

    def _keep(self, model: Model) -> Model:
        with self._changing:
            self._pinned[model.name] = model
            full = len(self._pinned) > self._settings.cached_versions
            evicted = self._pinned.popitem(last=False) if full else None
        del evicted  # unmapping it takes milliseconds, so not under the lock
        return model

    def _switch_to(self, model: Model) -> None:
        if model is self.current:
            return
        with self._changing:
            previous, self.current = self.current, model
            self._pinned.pop(model.name, None)
            if previous:
                self._keep(previous)  # clients are in the middle of inputs pinned to it
        self._counters.version = model.name.encode()
        logs.info("version current", version=model.name)

    def _complain(self, error: Exception) -> None:
        """Log a lasting fault once, not at every poll."""
        self._counters.stale = True
        if str(error) != self._complaint:
            self._complaint = str(error)
            logs.warning("cannot follow the store", cause=self._complaint)
