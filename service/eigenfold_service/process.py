"""A server that owns its process. Run as a module, it is one of a supervisor's children."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable

from eigenfold_core.errors import EigenfoldError
from eigenfold_service import logs
from eigenfold_service.site import Site

READY = "ready"  # a child's one line of output is this, or why it could not start


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve_here(site: Site, number: int, on_ready: Callable[[], None], *, child: bool = False) -> None:
    stop = stop_on_signals()
    if child:
        _stop_when_input_closes(stop)

    # Imported here so that a supervisor does without numba.
    from threadpoolctl import threadpool_limits

    from eigenfold_service.server import serve_until

    def ready() -> None:
        threadpool_limits(1)  # the server brings its own threads
        gc.freeze()  # or each full collection would walk numba's objects in the middle of a call
        on_ready()

    await serve_until(stop, site, number, ready)


def _stop_when_input_closes(stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def closed() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_reader(sys.stdin, closed)  # the supervisor writes nothing after the first line


def _run_child(number: int) -> None:
    logs.log_to_stderr()
    site = Site.model_validate_json(sys.stdin.readline())
    try:
        asyncio.run(serve_here(site, number, lambda: print(READY, flush=True), child=True))
    except EigenfoldError as error:
        print(error, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _run_child(int(sys.argv[1]))
