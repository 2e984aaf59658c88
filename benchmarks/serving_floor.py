"""A server whose handlers do nothing: what grpcio itself costs. Its argument is `aio` or `threads`."""

import asyncio
import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderServicer, add_EmbedderServicer_to_server

VERSION = "20200101T000000Z-000000"
ANSWER = pb.ProjectResponse(coordinates=[0.5] * 16, novelty=0.5, version=VERSION)
STREAMED = pb.ProjectStreamResponse(
    projection=pb.Projection(
        coordinates=bytes(64), n_components=16, novelty=bytes(4), status=bytes(1), version=VERSION
    )
)


class Threaded(EmbedderServicer):
    def Project(self, request: Any, context: Any) -> Any:
        return ANSWER

    def ProjectStream(self, requests: Any, context: Any) -> Iterator[Any]:
        for _ in requests:
            yield STREAMED


class Asynchronous(EmbedderServicer):
    async def Project(self, request: Any, context: Any) -> Any:
        return ANSWER

    async def ProjectStream(self, requests: Any, context: Any) -> None:
        while await context.read() is not grpc.aio.EOF:
            await context.write(STREAMED)


def _bind(server: Any, servicer: EmbedderServicer) -> None:
    add_EmbedderServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    print(json.dumps({"event": "serving", "address": address}), file=sys.stderr, flush=True)


async def _serve_aio() -> None:
    server = grpc.aio.server()
    _bind(server, Asynchronous())
    await server.start()
    await server.wait_for_termination()


def _serve_threads() -> None:
    server = grpc.server(ThreadPoolExecutor(4))
    _bind(server, Threaded())
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve_aio()) if sys.argv[1] == "aio" else _serve_threads()
