"""The HTTP listener: /metrics for Prometheus, and /ready for probes that cannot speak gRPC over TLS."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, generate_latest

from eigenfold_service.addresses import Address, claim
from eigenfold_service.metrics import Collector, Counters


@contextmanager
def monitoring(address: Address, processes: Sequence[Counters]) -> Iterator[Address]:
    """Answer on `address` from a thread, and give the address that was bound."""
    registry = CollectorRegistry()
    registry.register(Collector(processes))

    class Handler(BaseHTTPRequestHandler):
        timeout = 5  # a silent connection must not keep its thread

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    self._answer(200, generate_latest(registry))
                case "/ready" if any(process.ready for process in processes):
                    self._answer(200, b"serving\n")
                case "/ready":
                    self._answer(503, b"not serving\n")
                case _:
                    self._answer(404, b"try /metrics or /ready\n")

        def _answer(self, status: int, body: bytes) -> None:
            self.send_response_only(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Scrapes and probes are not events."""

    with _Listener(claim(address, "--metrics"), Handler) as listener:
        threading.Thread(
            target=listener.serve_forever, args=(0.2,), name="eigenfold-http", daemon=True
        ).start()
        try:
            yield address._replace(port=listener.socket.getsockname()[1])
        finally:
            listener.shutdown()


class _Listener(ThreadingHTTPServer):
    def __init__(self, bound: socket.socket, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(bound.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = bound
        self.server_activate()

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is no reason to print a traceback among the JSON logs."""
