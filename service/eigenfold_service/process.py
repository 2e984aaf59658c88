"""A server that owns its process. Run as a module, it is one of a supervisor's children."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from eigenfold_core.errors import EigenfoldError
from eigenfold_core.native import blas, reuse_freed_memory
from eigenfold_service import logs
from eigenfold_service.site import Site

READY = "ready"  # a child's one line of output is this, or why it could not start
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve_until_signalled(site: Site, number: int, on_ready: Callable[[], None]) -> None:
    events: SimpleQueue[Future[None] | None] = SimpleQueue()  # unlike an Event, safe in a signal handler
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: events.put(None))

    from eigenfold_service.server import Server  # here, so that a supervisor does without numba

    # Until a replacement is warm, it leaves the connections to the processes that are.
    is_replacement = site.counters[number].restarts > 0
    with Server(site, number) as server:
        if not is_replacement:
            server.listen()
        server.ready.add_done_callback(events.put)
        while ready := events.get():
            ready.result()
            blas().limit(limits=1)  # the server brings its own threads
            reuse_freed_memory(16 << 20, 32 << 20)  # a request is copied four times, and new pages are slow
            gc.freeze()  # or each full collection would walk numba's objects in the middle of a call
            if is_replacement:
                server.listen()
            on_ready()


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)  # the supervisor writes nothing after the first line
    os.kill(os.getpid(), signal.SIGTERM)


def _run_child(number: int) -> None:
    logs.log_to_stderr()
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not pass for the report
    site = Site.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        serve_until_signalled(site, number, lambda: print(READY, file=report, flush=True))
    except EigenfoldError as error:
        print(error, file=report, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _run_child(int(sys.argv[1]))
