"""Single points, called and streamed, beside grpcio with empty handlers; and the time to start."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import grpc
import numpy as np

from benchmarks.serving_processes import eigenfold_server, empty_server
from eigenfold_core.projectors import load_projector
from eigenfold_core.store import Store
from eigenfold_service.connection import stream_request
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub

ROUNDS = 20  # the servers take turns, so that a drift in the machine's speed reaches all alike
IN_FLIGHT = 16


def calls(store: Path, rows: np.ndarray) -> None:
    """Every row once to each server, so that no answer comes from a warm processor cache."""
    requests = [pb.ProjectRequest(point=row) for row in rows.tolist()]
    streamed = [stream_request(row, None) for row in rows]
    with ExitStack() as stack:
        servers = {"eigenfold": stack.enter_context(eigenfold_server(store))}
        servers |= {f"empty, {kind}": stack.enter_context(empty_server(kind)) for kind in ("aio", "threads")}
        stubs = {name: stack.enter_context(server.stub()) for name, server in servers.items()}
        seconds: dict[str, list[float]] = {name: [] for name in servers}
        answers = []
        for stub in stubs.values():
            for request in requests[-200:]:
                stub.Project(request)
        for turn in np.array_split(np.arange(len(rows)), ROUNDS):
            for name, stub in stubs.items():
                for row in turn:
                    started = perf_counter()
                    answer = stub.Project(requests[row])
                    seconds[name].append(perf_counter() - started)
                    if name == "eigenfold":
                        answers.append(answer.coordinates)

        print(f"{'':16}{'median µs':>10}{'p99 µs':>10}{'calls/s':>10}{'16 at once':>12}{'streamed/s':>12}")
        figures = {}
        for name, stub in stubs.items():
            median, p99 = np.percentile(seconds[name], [50, 99]) * 1e6
            serial = 1 / np.mean(seconds[name])
            together = asyncio.run(_rate_in_flight(servers[name].address, requests))
            started = perf_counter()
            stream = sum(1 for _ in stub.ProjectStream(iter(streamed))) / (perf_counter() - started)
            figures[name] = median, p99, stream / serial
            print(f"{name:16}{median:10.0f}{p99:10.0f}{serial:10.0f}{together:12.0f}{stream:12.0f}")

    median, p99, stream_gain = figures.pop("eigenfold")
    floor_median, floor_p99, _ = np.min(list(figures.values()), axis=0)
    print(f"over the faster empty handler: median {median / floor_median:.2f}x, p99 {p99 / floor_p99:.2f}x")
    print(f"stream over single calls: {stream_gain:.2f}x")
    differing = (np.float32(answers) != load_projector(Store(store).open()).project(rows).coordinates).any(
        axis=1
    )
    print(f"answers that differ from the projection in process: {differing.sum()} of {len(rows)}")


async def _rate_in_flight(address: str, requests: list[pb.ProjectRequest]) -> float:
    async with grpc.aio.insecure_channel(address) as channel:
        stub, waiting = EmbedderStub(channel), iter(requests)

        async def caller() -> None:
            for request in waiting:
                await stub.Project(request)

        await channel.channel_ready()
        started = perf_counter()
        await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
        return len(requests) / (perf_counter() - started)


def start(store: Path, rows: np.ndarray) -> None:
    """From launching the command to its report that it is serving. The first launch fills the caches."""
    launches, first_calls = [], []
    for row in rows[:6]:
        with eigenfold_server(store) as server, server.stub() as stub:
            request, started = pb.ProjectRequest(point=row), perf_counter()
            stub.Project(request)
            first_calls.append(perf_counter() - started)
            launches.append(server.start_seconds)
    print(f"start to ready: median {np.median(launches[1:]):.2f} s, slowest {max(launches[1:]):.2f} s")
    print(f"first call: median {np.median(first_calls[1:]) * 1e3:.1f} ms")
