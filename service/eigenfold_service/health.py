"""grpc.health.v1."""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse

from eigenfold_service.metrics import Counters
from eigenfold_service.wire import SERVICE


class Health(HealthServicer):
    """Not serving, then serving once warm, then not serving for good once stopping."""

    def __init__(self, counters: Counters) -> None:
        super().__init__()
        self._counters = counters
        self._watchers: set[Callable[[None], None]] = set()
        self._reporting, self._stopping = threading.Lock(), False
        self._report(ready=False)

    def report_ready(self) -> None:
        with self._reporting:
            self._report(ready=not self._stopping)

    def report_stopping(self) -> None:
        with self._reporting:
            self._stopping = True
            self._report(ready=False)

    def end_watches(self) -> None:
        """grpcio's servicer never ends one, so each would hold up the drain to its last second."""
        for send in list(self._watchers):
            send(None)

    def Watch(self, request: Any, context: grpc.ServicerContext, send_response_callback: Any = None) -> None:
        self._watchers.add(send_response_callback)
        if not context.add_callback(lambda: self._watchers.discard(send_response_callback)):
            self._watchers.discard(send_response_callback)
            return
        super().Watch(request, context, send_response_callback)

    def _report(self, *, ready: bool) -> None:
        self._counters.ready = ready
        for service in ("", SERVICE):
            self.set(service, HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING)
