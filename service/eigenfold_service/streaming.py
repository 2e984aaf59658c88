"""One ProjectStream call: read ahead a little, project what waits together, answer in order."""

import asyncio
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import Any

import grpc
import numpy as np

from eigenfold_service import wire
from eigenfold_service.catalog import Model
from eigenfold_service.engine import Engine, status_of
from eigenfold_service.errors import ServiceError
from eigenfold_service.v1 import embedder_pb2 as pb

_METHOD = "ProjectStream"
# Past either, reading pauses and HTTP/2 flow control holds the sender back.
_READ_AHEAD_REQUESTS, _READ_AHEAD_BYTES = 256, 1 << 20


@dataclass(slots=True)
class _Request:
    id: str
    read_at: float
    model: Model | None = None
    rows: Any = None
    error: Exception | None = None

    def kind(self) -> object:
        """Neighbours of one kind are answered together."""
        return self.error or (id(self.model), self.rows.dtype)


class Stream:
    def __init__(self, engine: Engine, context: grpc.aio.ServicerContext) -> None:
        self._engine, self._context = engine, context
        self._waiting: list[_Request] = []
        self._waiting_bytes = 0
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._arrived.set())

    def stop_reading(self) -> None:
        """Answer the requests already read, then end the call."""
        self._reader.cancel()

    async def answer_all(self) -> None:
        while self._waiting or not self._reader.done():
            await self._arrived.wait()
            self._arrived.clear()
            requests, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._taken.set()
            for _, alike in groupby(requests, _Request.kind):
                await self._answer(list(alike))
        if self._reader.cancelled():
            raise ServiceError(
                "the server is stopping; send the unanswered requests again", grpc.StatusCode.UNAVAILABLE
            )
        self._reader.result()

    async def _read(self) -> None:
        engine = self._engine
        while (message := await self._context.read()) is not grpc.aio.EOF:
            request = _Request(message.id, perf_counter())
            try:
                request.model = await engine.model(message.version)
                request.rows = engine.checked_rows(message.rows, request.model)
                self._waiting_bytes += request.rows.nbytes
            except Exception as error:
                request.error = error
            self._waiting.append(request)
            self._waiting_bytes += len(request.id) if request.error is None else message.ByteSize()
            self._arrived.set()
            if len(self._waiting) >= _READ_AHEAD_REQUESTS or self._waiting_bytes >= _READ_AHEAD_BYTES:
                self._taken.clear()
                await self._taken.wait()

    async def _answer(self, requests: list[_Request]) -> None:
        counters, first = self._engine.counters, requests[0]
        if first.error:
            code, message = status_of(first.error, _METHOD)
            counters.count_request(_METHOD, code, perf_counter() - first.read_at)
            refusal = pb.Refusal(code=code.value[0], message=message)
            await self._context.write(pb.ProjectStreamResponse(id=first.id, refusal=refusal))
            return
        assert first.model
        result = await self._engine.project(
            np.concatenate([request.rows for request in requests]), first.model
        )
        stop = 0
        for request in requests:
            start, stop = stop, stop + len(request.rows)
            counters.count_size(_METHOD, stop - start)
            counters.count_request(_METHOD, grpc.StatusCode.OK, perf_counter() - request.read_at)
            projection = wire.pack_projection(result, slice(start, stop))
            await self._context.write(pb.ProjectStreamResponse(id=request.id, projection=projection))
