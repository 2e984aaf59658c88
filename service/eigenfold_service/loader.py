"""From a version's name to a model that is verified and warm."""

import time
from dataclasses import dataclass

import numpy as np

from eigenfold_core.errors import DamagedError, EigenfoldError
from eigenfold_core.manifest import Manifest
from eigenfold_core.projectors import Projector, load_projector
from eigenfold_core.store import Store
from eigenfold_service import logs
from eigenfold_service.metrics import Counters
from eigenfold_service.mirror import Mirror


@dataclass(frozen=True)
class Model:
    """A request that holds one is safe from any swap or eviction."""

    name: str
    manifest: Manifest
    projector: Projector


class Loader:
    """For one thread at a time."""

    def __init__(self, store: Store, mirror: Mirror | None, retry_seconds: float, counters: Counters) -> None:
        self.store, self._mirror, self._retry_seconds, self._counters = store, mirror, retry_seconds, counters
        self._failed: dict[str, tuple[str, float]] = {}  # name: cause, and when to look again

    def load(self, name: str) -> Model:
        started = time.monotonic()
        cause, retry_at = self._failed.get(name, ("", started))
        if started < retry_at:  # finding the damage again would read the whole model
            raise DamagedError(cause)
        try:
            model = self._open(name)
        except EigenfoldError as error:
            self._counters.failed_loads += 1
            pause = self._retry_seconds if isinstance(error, DamagedError) else 0
            self._failed[name] = str(error), time.monotonic() + pause
            if str(error) != cause:
                logs.warning("version failed to load", version=name, cause=str(error))
            raise
        self._failed.pop(name, None)
        self._counters.loads += 1
        logs.info("version loaded", version=name, seconds=round(time.monotonic() - started, 3))
        return model

    def tidy(self) -> None:
        """Delete local copies that nothing uses. Any thread may call this."""
        if self._mirror:
            self._mirror.sweep()

    def _open(self, name: str) -> Model:
        version = self.store.open(name)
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
        return Model(name, version.manifest, projector)
