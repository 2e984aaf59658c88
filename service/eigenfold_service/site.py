"""What the processes of one server share: the port, the counters and the copies of remote models."""

import ctypes
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from eigenfold_core.errors import InputError, ResourceError
from eigenfold_core.location import Folder, Location, PathLike, locate
from eigenfold_service.access import Access
from eigenfold_service.addresses import Address, claim
from eigenfold_service.metrics import Counters
from eigenfold_service.monitoring import monitoring
from eigenfold_service.settings import ServerSettings


class Site(BaseModel):
    """A supervisor hands this to its processes as JSON."""

    store: str
    settings: ServerSettings  # with the addresses that were bound
    mirror: Path | None = None
    counters_file: int = -1  # a descriptor to inherit, where there are several processes

    @cached_property
    def counters(self) -> Sequence[Counters]:
        table = Counters * self.settings.processes
        return list(table.from_buffer(mmap.mmap(self.counters_file, ctypes.sizeof(table))))

    def bound(self, name: str, address: Address) -> None:
        self.settings = self.settings.model_copy(update={name: str(address)})


@contextmanager
def prepared_site(store: PathLike | Location, settings: ServerSettings) -> Iterator[Site]:
    """Check the settings and take what is shared. Most mistakes surface here, before a model is read."""
    location, address = locate(store), Address.resolve(settings.listen)
    site = Site(store=str(location), settings=settings)
    site.bound("listen", address)
    Access(site.settings)
    if settings.processes > 1 and sys.platform != "linux":
        raise InputError("only Linux spreads connections over processes; leave out --processes")
    with ExitStack() as stack:
        port = stack.enter_context(claim(address, "--listen"))
        site.bound("listen", address._replace(port=port.getsockname()[1]))
        if settings.processes > 1:
            # The socket never listens. It keeps the port while processes come and go.
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            site.counters_file = os.memfd_create("eigenfold-counters")
            stack.callback(os.close, site.counters_file)
            os.ftruncate(site.counters_file, ctypes.sizeof(Counters) * settings.processes)
        elif sys.platform != "linux":
            port.close()  # elsewhere even a socket that does not listen keeps gRPC from binding
        if not isinstance(location, Folder):
            site.mirror = Path(stack.enter_context(_private_folder(settings.cache_dir)))
        if settings.metrics:
            listener = monitoring(Address.resolve(settings.metrics), site.counters)
            site.bound("metrics", stack.enter_context(listener))
        yield site


def _private_folder(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="eigenfold-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise ResourceError(
            f"cannot make a folder for copies of the models ({error.strerror}); name one with --cache-dir"
        ) from None
