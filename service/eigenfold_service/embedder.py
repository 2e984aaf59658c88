"""The eigenfold.v1.Embedder service."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import wraps
from time import perf_counter
from typing import Any

import numpy as np
from grpc import StatusCode
from grpc.aio import ServicerContext

from eigenfold_core.errors import InputError
from eigenfold_core.result import RowStatus
from eigenfold_service import wire
from eigenfold_service.engine import INLINE_ROWS, Engine, status_of
from eigenfold_service.errors import PastLimitError, ServiceError
from eigenfold_service.streaming import Stream
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderServicer

_DO_NOT_RETRY = (("grpc-retry-pushback-ms", "-1"),)
_BAD_POINT = {
    RowStatus.NOT_FINITE: "the point holds NaN or an infinity; send finite numbers",
    RowStatus.ZERO_VECTOR: "the point is all zeros, so it has no direction for the cosine metric",
}

Handler = Callable[["Embedder", Any, ServicerContext], Awaitable[Any]]


def _answering(handler: Handler) -> Handler:
    """Count the call, and turn whatever it raises into a status."""
    method = handler.__name__
    counts_itself = method == "ProjectStream"  # request by request

    @wraps(handler)
    async def answer(self: "Embedder", request: Any, context: ServicerContext) -> Any:
        started, code = perf_counter(), StatusCode.OK
        try:
            return await handler(self, request, context)
        except asyncio.CancelledError:
            code = _why_cancelled(context)
            raise
        except Exception as error:
            code, message = status_of(error, method)
            trailers = _DO_NOT_RETRY if isinstance(error, PastLimitError) else ()
        finally:
            if not counts_itself or code is not StatusCode.OK:
                self.counters.count_request(method, code, perf_counter() - started)
        return await context.abort(code, message, trailers)

    return answer


def _why_cancelled(context: ServicerContext) -> StatusCode:
    # A caller gives up a moment before the server's copy of its deadline runs out.
    remaining = context.time_remaining()
    return (
        StatusCode.DEADLINE_EXCEEDED if remaining is not None and remaining < 0.02 else StatusCode.CANCELLED
    )


class Embedder(EmbedderServicer):
    def __init__(self, engine: Engine) -> None:
        self.counters = engine.counters
        self._engine = engine
        self._streams: set[Stream] = set()
        self._stopping = False

    def end_streams(self) -> None:
        self._stopping = True
        for stream in self._streams:
            stream.stop_reading()

    @_answering
    async def Project(self, request: pb.ProjectRequest, context: ServicerContext) -> pb.ProjectResponse:
        model = await self._engine.model(request.version)
        result = model.projector.project(np.asarray(request.point, np.float32))
        if status := result.status.item():
            self.counters.count_rows(1, novel=0, invalid=1)
            raise InputError(_BAD_POINT[status])
        novelty = result.novelty.item()
        self.counters.count_rows(1, novel=novelty > 1, invalid=0)
        self.counters.count_size("Project", 1)
        return pb.ProjectResponse(
            coordinates=result.coordinates.tolist()[0],
            novelty=novelty,
            is_novel=novelty > 1,
            version=result.version,
        )

    @_answering
    async def ProjectBatch(
        self, request: pb.ProjectBatchRequest, context: ServicerContext
    ) -> pb.ProjectBatchResponse:
        model = await self._engine.model(request.version)
        rows = self._engine.checked_rows(request.rows, model)
        with self._engine.place_in_queue() if len(rows) > INLINE_ROWS else nullcontext():
            result = await self._engine.project(rows, model)
        self.counters.count_size("ProjectBatch", len(rows))
        return pb.ProjectBatchResponse(projection=wire.pack_projection(result))

    @_answering
    async def ProjectStream(self, requests: object, context: ServicerContext) -> None:
        await self._engine.model("")  # a server that is not ready refuses the whole stream
        if len(self._streams) >= self._engine.settings.max_streams:
            raise ServiceError("too many streams are open; try again later", StatusCode.RESOURCE_EXHAUSTED)
        stream = Stream(self._engine, context)
        if self._stopping:
            stream.stop_reading()
        self._streams.add(stream)
        self.counters.streams += 1
        try:
            await stream.answer_all()
        finally:
            stream.stop_reading()
            self._streams.remove(stream)
            self.counters.streams -= 1

    @_answering
    async def GetModel(self, request: pb.GetModelRequest, context: ServicerContext) -> pb.GetModelResponse:
        model, current = await self._engine.model(request.version), await self._engine.model("")
        manifest, projector, settings = model.manifest, model.projector, self._engine.settings
        return pb.GetModelResponse(
            version=manifest.version,
            created=manifest.created.isoformat(),
            method=manifest.settings.method,
            metric=manifest.settings.metric,
            n_features=projector.n_features,
            n_components=projector.n_components,
            eigenvalues=manifest.eigenvalues[: projector.n_components],
            fitted_rows=manifest.input.rows,
            projection_error=manifest.report.projection_error,
            current_version=current.manifest.version,
            servable_versions=self._engine.catalog.pointer.servable,
            max_rows=settings.max_rows,
            max_message_bytes=settings.max_message,
        )
