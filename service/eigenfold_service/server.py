"""One server, from binding its port to draining it.

It is grpcio's threaded server, whose calls cost a fifth less than those of the asyncio one.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from eigenfold_core.errors import InputError, ResourceError
from eigenfold_core.location import Location, PathLike
from eigenfold_core.store import Store
from eigenfold_service import logs
from eigenfold_service.access import Access, TokenCheck
from eigenfold_service.catalog import Catalog
from eigenfold_service.embedder import Embedder
from eigenfold_service.engine import Engine, in_background
from eigenfold_service.health import Health
from eigenfold_service.loader import Loader
from eigenfold_service.metrics import Counters
from eigenfold_service.mirror import Mirror
from eigenfold_service.settings import ServerSettings
from eigenfold_service.site import Site, prepared_site
from eigenfold_service.v1.embedder_pb2_grpc import add_EmbedderServicer_to_server
from eigenfold_service.wire import SERVICE

_POLLS_BETWEEN_RETRIES = 10  # of a damaged version


@contextmanager
def serving(store: PathLike | Location, **settings: Any) -> Iterator["Server"]:
    """Serve `store` from threads of this process: warm on entry, drained on exit.

    The keywords are those of `ServerSettings`.
    """
    checked = ServerSettings.parse(settings)
    if checked.processes > 1:
        raise InputError("a server inside another program has one process; run `eigenfold serve` for more")
    with prepared_site(store, checked) as site, Server(site, 0) as server:
        server.listen()
        server.ready.result()
        yield server


class Server:
    """Loads from entry, takes calls from `listen`, answers them once `ready` is done, and drains on exit."""

    def __init__(self, site: Site, process: int) -> None:
        settings, counters = site.settings, site.counters[process]
        self.address, self.metrics_address = settings.listen, settings.metrics
        self.ready: Future[None] = Future()  # or why no version could be loaded
        self._settings, self._stopping = settings, threading.Event()

        mirror = Mirror(site.mirror) if site.mirror else None
        loader = Loader(Store(site.store), mirror, _POLLS_BETWEEN_RETRIES * settings.poll_seconds, counters)
        self._engine = Engine(Catalog(loader, settings, counters), settings, counters)
        self._embedder, self._health = Embedder(self._engine), Health(counters)

        self._access = Access(settings)
        self._grpc = _grpc_server(settings, self._access, counters)
        add_EmbedderServicer_to_server(self._embedder, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )

    def __enter__(self) -> Self:
        self._following = in_background(self._follow)
        return self

    def listen(self) -> None:
        try:
            if self._access.tls:
                self._grpc.add_secure_port(self.address, self._access.tls)
            else:
                self._grpc.add_insecure_port(self.address)
        except RuntimeError:
            raise ResourceError(f"cannot listen on {self.address}; choose another with --listen") from None
        self._grpc.start()

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._health.report_stopping()
        if self._engine.catalog.current:
            logs.info("draining")
            time.sleep(self._settings.linger_seconds)
        drained = self._grpc.stop(self._settings.grace_seconds)
        self._embedder.end_streams()
        self._health.end_watches()
        drained.wait()
        self._engine.close()
        wait([self._following], timeout=1)  # no longer, in case the store hangs

    def _follow(self) -> None:
        def on_ready() -> None:
            self._health.report_ready()
            self.ready.set_result(None)

        try:
            self._engine.catalog.follow(self._stopping, on_ready)
        except Exception as error:
            self.ready.set_exception(error)


def _grpc_server(settings: ServerSettings, access: Access, counters: Counters) -> grpc.Server:
    most_calls = settings.max_calls + settings.max_streams + settings.max_queue
    options = {
        "grpc.so_reuseport": settings.processes > 1,
        "grpc.max_receive_message_length": int(settings.max_message),
        # A flood can outrun even Python's refusals. gRPC's core then sheds it, always with CANCELLED.
        "grpc.server.max_pending_requests": settings.max_calls,
        "grpc.server.max_pending_requests_hard_limit": settings.max_calls,
        "grpc.enable_channelz": 0,  # nothing reads its records of each call
        # Find the peers that vanished, whose streams would otherwise stay open.
        "grpc.keepalive_time_ms": 60_000,
    }
    return grpc.server(
        ThreadPoolExecutor(most_calls, "eigenfold-call"),  # made as needed, so no call waits for one
        interceptors=[TokenCheck(access.headers, counters)] if access.headers else None,
        options=list(options.items()),
        maximum_concurrent_rpcs=most_calls,
    )
