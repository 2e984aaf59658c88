"""grpc.health.v1. grpcio's own servicer never ends a Watch, which would hold up every drain."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse as Response

from eigenfold_service.metrics import Counters
from eigenfold_service.wire import SERVICE


class Health(health_pb2_grpc.HealthServicer):
    """Not serving, then serving once warm, then not serving for good once stopping."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._stopping = False
        self._changed = asyncio.Event()

    def report(self, *, ready: bool) -> None:
        self._counters.ready, self._stopping = ready, not ready
        self._changed.set()
        self._changed = asyncio.Event()

    async def Check(self, request: Any, context: grpc.aio.ServicerContext) -> Response:
        response = self._status(request.service)
        if response.status == Response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"no such service; ask for {SERVICE}")
        return response

    async def Watch(self, request: Any, context: grpc.aio.ServicerContext) -> AsyncIterator[Response]:
        while not self._stopping:
            changed = self._changed
            yield self._status(request.service)
            await changed.wait()
        yield self._status(request.service)

    def _status(self, service: str) -> Response:
        if service not in ("", SERVICE):
            return Response(status=Response.SERVICE_UNKNOWN)
        return Response(status=Response.SERVING if self._counters.ready else Response.NOT_SERVING)
