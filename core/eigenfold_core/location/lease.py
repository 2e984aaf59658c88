"""A lock for places that have none, such as object stores: an object that its holder keeps rewriting.

Whoever sees it stand still for a while takes over, so no clocks are compared. A holder that was only
paused may wake up again. The lease therefore spares wasted work, and a store's safety never rests on it.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eigenfold_core.errors import MissingError, ResourceError, StoreError
from eigenfold_core.location.base import Location, seconds_in

LEASE_SECONDS = "EIGENFOLD_LEASE_SECONDS"  # the variable that says how long a silent holder counts as alive
_BEATS = 10  # in that time


def busy(location: Location) -> ResourceError:
    return ResourceError(f"a job is already running in {location}; wait for it to end")


@contextmanager
def leased(location: Location) -> Iterator[None]:
    """Holders are numbered, so that only one of several can take over from the same predecessor."""
    leases, pause = location / "lease", seconds_in(LEASE_SECONDS, 15) / _BEATS
    earlier = [name for name in leases.children() if name.isdecimal()]
    key = f"{int(earlier[-1]) + 1 if earlier else 0:010d}"
    if (earlier and _is_renewed(leases, earlier[-1], pause)) or not leases.create(key, _beat()):
        raise busy(location)
    done = threading.Event()

    def renew() -> None:
        while not done.wait(pause):
            with suppress(StoreError):
                leases.write(key, _beat())

    renewing = threading.Thread(target=renew, name="eigenfold-lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        done.set()
        renewing.join()
        with suppress(StoreError):  # it runs out by itself
            for name in (*earlier, key):
                leases.remove(name)


def _beat() -> bytes:
    return secrets.token_hex(8).encode()


def _is_renewed(leases: Location, key: str, pause: float) -> bool:
    with suppress(MissingError):  # released meanwhile
        seen = bytes(leases.read(key))
        for _ in range(_BEATS):
            time.sleep(pause)
            if bytes(leases.read(key)) != seen:
                return True
    return False
