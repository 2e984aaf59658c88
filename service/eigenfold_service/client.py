"""Clients of an eigenfold server: NumPy in, NumPy out. They import neither Dask nor numba."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import ArrayLike

from eigenfold_core.result import Projection, as_rows, joined, named_rows
from eigenfold_service.connection import (
    PIECES_IN_FLIGHT,
    Connection,
    ModelInfo,
    batch_request,
    batch_requests,
    reconstruct_requests,
    stream_request,
)
from eigenfold_service.errors import ServiceError
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.wire import unpack_projection, unpack_rows

__all__ = ["AsyncClient", "Client", "ModelInfo", "ServiceError"]


class Client(Connection):
    """A blocking client. Threads may share one."""

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def model(self, version: str | None = None) -> ModelInfo:
        """Describe a version; by default the current one."""
        with self._explained():
            return self._model_from(
                self._stub.GetModel(pb.GetModelRequest(version=version), **self._call_options)
            )

    def project(self, points: Any, version: str | None = None, t: float | None = None) -> Projection:
        """Coordinates for one point or a matrix of any size, all from one version."""
        rows, names = named_rows(points)
        with self._explained():
            if self._fits_one_request(rows, names):
                response = self._stub.ProjectBatch(
                    batch_request(rows, version, names, t), **self._call_options
                )
                return unpack_projection(response.projection)
            calls: deque[Any] = deque()
            responses = []
            try:
                for request in batch_requests(rows, names, self.model(version), t):
                    if len(calls) == PIECES_IN_FLIGHT:
                        responses.append(calls.popleft().result())
                    calls.append(self._stub.ProjectBatch.future(request, **self._call_options))
                responses += [call.result() for call in calls]
            finally:
                for call in calls:
                    call.cancel()
        return joined([unpack_projection(response.projection) for response in responses])

    def reconstruct(self, coordinates: ArrayLike, version: str | None = None) -> np.ndarray:
        """Rows that would be given these coordinates, if the server allows it."""
        requests = reconstruct_requests(as_rows(coordinates), self.model(version))
        with self._explained():
            return np.vstack(
                [unpack_rows(self._stub.Reconstruct(r, **self._call_options).rows) for r in requests]
            )

    def stream(
        self, items: Iterable[ArrayLike], version: str | None = None, t: float | None = None
    ) -> Generator[Projection]:
        """One projection for each item (a point or a small matrix), in order.

        Items are taken on another thread, ahead of the answers, as fast as the server reads them.
        """
        failures: list[Exception] = []

        def requests() -> Iterator[pb.ProjectStreamRequest]:
            try:
                for points in items:
                    yield stream_request(points, version, t)
            except Exception as error:  # gRPC would log it and drop the answers still to come
                failures.append(error)

        call = self._stub.ProjectStream(requests(), metadata=self._metadata)
        try:
            with self._explained():
                yield from map(self._projection_from, call)
        finally:
            call.cancel()
        if failures:
            raise failures[0]


class AsyncClient(Connection):
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def model(self, version: str | None = None) -> ModelInfo:
        """Describe a version; by default the current one."""
        with self._explained():
            call = self._stub.GetModel(pb.GetModelRequest(version=version), **self._call_options)
            return self._model_from(await call)

    async def project(self, points: Any, version: str | None = None, t: float | None = None) -> Projection:
        """Coordinates for one point or a matrix of any size, all from one version."""
        rows, names = named_rows(points)
        whole = self._fits_one_request(rows, names)
        requests = (
            [batch_request(rows, version, names, t)]
            if whole
            else batch_requests(rows, names, await self.model(version), t)
        )
        calls: deque[Any] = deque()
        responses = []
        try:
            with self._explained():
                for request in requests:
                    if len(calls) == PIECES_IN_FLIGHT:
                        responses.append(await calls.popleft())
                    calls.append(self._stub.ProjectBatch(request, **self._call_options))
                responses += [await call for call in calls]
        finally:
            for call in calls:
                call.cancel()
        return joined([unpack_projection(response.projection) for response in responses])

    async def reconstruct(self, coordinates: ArrayLike, version: str | None = None) -> np.ndarray:
        """Rows that would be given these coordinates, if the server allows it."""
        requests = reconstruct_requests(as_rows(coordinates), await self.model(version))
        with self._explained():
            responses = [await self._stub.Reconstruct(request, **self._call_options) for request in requests]
        return np.vstack([unpack_rows(response.rows) for response in responses])

    async def stream(
        self,
        items: Iterable[ArrayLike] | AsyncIterable[ArrayLike],
        version: str | None = None,
        t: float | None = None,
    ) -> AsyncGenerator[Projection]:
        """One projection for each item (a point or a small matrix), in order."""
        call = self._stub.ProjectStream(metadata=self._metadata)

        async def send() -> None:
            try:
                async for points in _asynchronous(items):
                    await call.write(stream_request(points, version, t))
            finally:
                await call.done_writing()

        sending = asyncio.create_task(send())
        try:
            with self._explained():
                async for response in call:
                    yield self._projection_from(response)
                await sending
        finally:
            call.cancel()
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)


async def _asynchronous(items: Iterable[ArrayLike] | AsyncIterable[ArrayLike]) -> AsyncIterator[ArrayLike]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
