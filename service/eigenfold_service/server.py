"""One server process, from binding its port to draining it."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from grpc_reflection.v1alpha import reflection

from eigenfold_core.errors import InputError, ResourceError
from eigenfold_core.location import Location, PathLike
from eigenfold_core.store import Store
from eigenfold_service import logs
from eigenfold_service.access import Access, TokenCheck
from eigenfold_service.catalog import Catalog
from eigenfold_service.embedder import Embedder
from eigenfold_service.engine import Engine
from eigenfold_service.health import Health
from eigenfold_service.metrics import Counters
from eigenfold_service.mirror import Mirror
from eigenfold_service.settings import ServerSettings
from eigenfold_service.site import Site, prepared_site
from eigenfold_service.v1.embedder_pb2_grpc import add_EmbedderServicer_to_server
from eigenfold_service.wire import SERVICE


@dataclass(frozen=True)
class RunningServer:
    address: str
    metrics_address: str | None


@contextmanager
def serving(store: PathLike | Location, **settings: Any) -> Iterator[RunningServer]:
    """Serve `store` from a thread of this process: warm on entry, drained on exit.

    The keywords are those of `ServerSettings`.
    """
    checked = ServerSettings.parse(settings)
    if checked.processes > 1:
        raise InputError("a server inside another program has one process; run `eigenfold serve` for more")
    started: Future[Callable[[], object]] = Future()  # gives the function that stops the server
    ready: Future[None] = Future()

    async def run(site: Site) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
        try:
            await serve_until(stop, site, 0, on_ready=lambda: ready.set_result(None))
        except Exception as error:
            ready.set_exception(error)
            await stop.wait()

    with prepared_site(store, checked) as site:
        thread = threading.Thread(target=asyncio.run, args=(run(site),), name="eigenfold-server", daemon=True)
        thread.start()
        try:
            ready.result()
            yield RunningServer(site.settings.listen, site.settings.metrics)
        finally:
            started.result()()
            thread.join()


async def serve_until(stop: asyncio.Event, site: Site, process: int, on_ready: Callable[[], None]) -> None:
    """Listen at once, serve once the model is warm, and drain when `stop` is set."""
    settings, counters = site.settings, site.counters[process]
    catalog = Catalog(Store(site.store), Mirror(site.mirror) if site.mirror else None, settings, counters)
    engine = Engine(catalog, settings, counters)
    embedder, health = Embedder(engine), Health(counters)

    server = _bound_server(settings, counters)
    add_EmbedderServicer_to_server(embedder, server)
    add_HealthServicer_to_server(health, server)
    reflection.enable_server_reflection([SERVICE, "grpc.health.v1.Health", reflection.SERVICE_NAME], server)
    await server.start()

    async def keep_current() -> None:
        await catalog.start()
        health.report(ready=True)
        on_ready()
        await catalog.follow()

    following, stopping = asyncio.create_task(keep_current()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([following, stopping], return_when=asyncio.FIRST_COMPLETED)
        following.cancel()
        health.report(ready=False)
        if following.done():
            following.result()  # it ends only by failing to start
        logs.info("draining")
        await asyncio.sleep(settings.linger_seconds)
    finally:
        embedder.end_streams()
        await server.stop(settings.grace_seconds)
        engine.close()


def _bound_server(settings: ServerSettings, counters: Counters) -> grpc.aio.Server:
    access = Access(settings)
    options = {
        "grpc.so_reuseport": settings.processes > 1,
        "grpc.max_receive_message_length": int(settings.max_message),
        # Refusing a small call in Python costs as much as answering it, so gRPC's core sheds those.
        # It ends them with CANCELLED, and has no setting for another status.
        "grpc.server.max_pending_requests": settings.max_calls,
        "grpc.server.max_pending_requests_hard_limit": settings.max_calls,
        # Find the peers that vanished, whose streams would otherwise stay open.
        "grpc.keepalive_time_ms": 60_000,
    }
    server = grpc.aio.server(
        interceptors=[TokenCheck(access.headers, counters)] if access.headers else None,
        options=list(options.items()),
        maximum_concurrent_rpcs=settings.max_calls + settings.max_streams + settings.max_queue,
    )
    try:
        if access.tls:
            server.add_secure_port(settings.listen, access.tls)
        else:
            server.add_insecure_port(settings.listen)
    except RuntimeError:
        raise ResourceError(
            f"cannot listen on {settings.listen}; choose another address with --listen"
        ) from None
    return server
