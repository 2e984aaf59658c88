"""Servers to measure, each in a process of its own on loopback."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    start_seconds: float

    @contextmanager
    def stub(self) -> Iterator[EmbedderStub]:
        """The generated stub, which retries nothing, on a connection of its own."""
        with grpc.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            grpc.channel_ready_future(channel).result(10)
            yield EmbedderStub(channel)


def eigenfold_server(store: Path, *flags: str) -> AbstractContextManager[Server]:
    return _started(["eigenfold", "serve", str(store), "--listen", "127.0.0.1:0", *flags])


def empty_server(kind: str) -> AbstractContextManager[Server]:
    return _started(["benchmarks.serving_floor", kind])


@contextmanager
def _started(command: list[str]) -> Iterator[Server]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True)
    assert process.stderr
    try:
        line = ""
        for line in process.stderr:
            if '"serving"' in line:
                break
        else:
            raise SystemExit(f"the server did not start: {line}")
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield Server(json.loads(line)["address"], process.pid, time.perf_counter() - started)
    finally:
        process.terminate()
        process.wait()
