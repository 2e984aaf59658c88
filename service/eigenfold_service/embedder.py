"""The eigenfold.v1.Embedder service."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import wraps
from time import perf_counter
from typing import Any, NoReturn

import numpy as np
from grpc import ServicerContext, StatusCode

from eigenfold_core.errors import InputError
from eigenfold_core.result import RowStatus
from eigenfold_service import wire
from eigenfold_service.engine import INLINE_ROWS, Engine
from eigenfold_service.errors import PastLimitError, ServiceError, status_of
from eigenfold_service.streaming import Stream
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderServicer

_BAD_POINT: dict[int, str] = {
    RowStatus.NOT_FINITE: "the point holds NaN or an infinity; send finite numbers",
    RowStatus.ZERO_VECTOR: "the point is all zeros or constant, but its metric needs a direction",
}

Handler = Callable[["Embedder", Any, ServicerContext], Any]


def _answering(handler: Handler) -> Handler:
    """Count the call, and turn whatever it raises into a status.

    The handler returns its response, and the number of rows that it projected if it did.
    """
    method = handler.__name__

    @wraps(handler)
    def answer(self: "Embedder", request: Any, context: ServicerContext) -> Any:
        started = perf_counter()
        try:
            response, rows = handler(self, request, context)
        except Exception as error:
            self._fail(context, method, error, started)
        self._counters.count_request(method, perf_counter() - started, rows)
        return response

    return answer


class Embedder(EmbedderServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._counters = engine, engine.counters
        self._streams: set[Stream] = set()
        self._stopping = False

    def end_streams(self) -> None:
        self._stopping = True
        for stream in list(self._streams):
            stream.stop_reading()

    @_answering
    def Project(self, request: pb.ProjectRequest, context: ServicerContext) -> tuple[pb.ProjectResponse, int]:
        model = self._engine.model(request.version, context)
        projector = model.projector.asked(t=request.t) if request.HasField("t") else model.projector
        coordinates, novelty, status, cluster = projector.project_point(np.asarray(request.point, np.float32))
        self._counters.count_rows(1, novelty > 1, status != 0)
        if status:
            raise InputError(_BAD_POINT[status])
        response = pb.ProjectResponse(
            coordinates=coordinates,
            novelty=novelty,
            is_novel=novelty > 1,
            version=model.name,
            cluster=cluster,
        )
        return response, 1

    @_answering
    def ProjectBatch(
        self, request: pb.ProjectBatchRequest, context: ServicerContext
    ) -> tuple[pb.ProjectBatchResponse, int]:
        projector, rows = self._engine.asked(request, context)
        with self._engine.place_in_queue() if rows.shape[0] > INLINE_ROWS else nullcontext():
            result = self._engine.project(rows, projector, context)
        return pb.ProjectBatchResponse(projection=wire.pack_projection(result)), rows.shape[0]

    def ProjectStream(
        self, requests: Iterator[pb.ProjectStreamRequest], context: ServicerContext
    ) -> Iterator[pb.ProjectStreamResponse]:
        started, stream = perf_counter(), Stream(self._engine, requests)
        self._streams.add(stream)
        try:
            self._engine.model("")  # a server that is not ready refuses the whole stream
            with self._counters.place(
                "streams", self._engine.settings.max_streams, "too many streams are open"
            ):
                if not self._stopping:
                    yield from stream.responses()
            if self._stopping and not stream.complete:
                raise ServiceError("the server is stopping; send the rest again", StatusCode.UNAVAILABLE)
        except Exception as error:
            self._fail(context, "ProjectStream", error, started)
        finally:
            stream.stop_reading()
            self._streams.remove(stream)

    @_answering
    def Reconstruct(
        self, request: pb.ReconstructRequest, context: ServicerContext
    ) -> tuple[pb.ReconstructResponse, None]:
        rows, version = self._engine.reconstruct(request, context)
        return pb.ReconstructResponse(rows=wire.pack_rows(rows), version=version), None

    @_answering
    def GetModel(
        self, request: pb.GetModelRequest, context: ServicerContext
    ) -> tuple[pb.GetModelResponse, None]:
        model, current = self._engine.model(request.version, context), self._engine.model("")
        manifest, projector, settings = model.manifest, model.projector, self._engine.settings
        response = pb.GetModelResponse(
            version=manifest.version,
            created=manifest.created.isoformat(),
            method=manifest.settings.method,
            metric=manifest.settings.metric,
            n_features=projector.n_features,
            n_components=projector.n_components,
            eigenvalues=manifest.eigenvalues[: projector.n_components],
            fitted_rows=manifest.input.rows,
            projection_error=manifest.report.projection_error,
            current_version=current.name,
            servable_versions=self._engine.catalog.pointer.servable,
            max_rows=settings.max_rows,
            max_message_bytes=settings.max_message,
            feature_names=projector.feature_names,
            n_clusters=manifest.settings.clusters,
            max_sparse_rows=self._engine.most_sparse_rows(projector),
        )
        return response, None

    def _fail(self, context: ServicerContext, method: str, error: Exception, started: float) -> NoReturn:
        if isinstance(error, CancelledError):
            # A caller gives up a moment before the server's copy of its deadline runs out.
            code = StatusCode.DEADLINE_EXCEEDED if context.time_remaining() < 0.02 else StatusCode.CANCELLED
            error = ServiceError("the caller gave up", code)
        elif isinstance(error, PastLimitError):
            context.set_trailing_metadata((("grpc-retry-pushback-ms", "-1"),))  # which means "do not retry"
        code, cause = status_of(error, method)
        self._counters.count_request(method, perf_counter() - started, failure=code)
        context.abort(code, cause)
