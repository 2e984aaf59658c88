"""The server under stress: version swaps beneath steady load, and ten times more work than it can do."""

import os
import shutil
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, sleep

import grpc
import numpy as np
import psutil

from benchmarks.serving_processes import Server, eigenfold_server
from eigenfold_core.arrays import StoredArray
from eigenfold_core.projectors import PROJECTOR, load_projector
from eigenfold_core.store import Store, Version
from eigenfold_service.connection import batch_request
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub

CLIENTS, SWAPS, DAMAGED_SWAP = 16, 50, 25
OVERLOAD, OVERLOAD_SECONDS = 10, 5
OVERLOAD_ROWS = 384  # a request; with far fewer, the generator itself cannot keep the rate


def swaps(store: Path, rows: np.ndarray) -> None:
    original, done, rows = Store(store).open(), threading.Event(), rows[:256]
    with tempfile.TemporaryDirectory(dir=store.parent) as folder:
        copy = Store(folder)
        copy.promote(_moved_copy(original, copy, 0))
        with (
            eigenfold_server(Path(folder), "--poll-seconds", "0.05") as server,
            server.stub() as stub,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            clients = [pool.submit(_call_until, done, server, rows, 1 + 15 * (i % 2)) for i in range(CLIENTS)]
            process = psutil.Process(server.pid)
            try:
                for swap in range(1, SWAPS + 1):
                    name = _moved_copy(original, copy, swap, damaged=swap == DAMAGED_SWAP)
                    copy.promote(name)
                    deadline = perf_counter() + (2 if swap == DAMAGED_SWAP else 30)
                    while stub.GetModel(pb.GetModelRequest()).version != name and perf_counter() < deadline:
                        sleep(0.02)
                    if swap % 10 == 0:
                        memory = process.memory_info()
                        own, mapped = (memory.rss - memory.shared) >> 20, memory.shared >> 20
                        print(f"after {swap} swaps: {own} + {mapped} mapped MiB, {process.num_fds()} files")
            finally:
                done.set()
        by_version = defaultdict(list)
        for client in clients:
            for version, *answer in client.result():
                by_version[version].append(answer)
        failed, wrong = len(by_version.pop(None, [])), 0
        for version, answers in by_version.items():
            serial = load_projector(copy.open(version)).project(rows).coordinates
            wrong += sum(serial[span].tobytes() != coordinates for span, coordinates in answers)
    total = sum(map(len, by_version.values()))
    print(
        f"{total} answers from {len(by_version)} versions: {failed} calls failed, {wrong} answers were wrong"
    )


def _moved_copy(original: Version, store: Store, shift: int, damaged: bool = False) -> str:
    """A version whose coordinates differ by `shift`. Its large arrays are hard links."""
    name, key = store.new_name(), f"{PROJECTOR}offset"
    folder = store.folder_of(name)
    shutil.copytree(f"{original.location}/{PROJECTOR}", f"{folder}/{PROJECTOR}", copy_function=os.link)
    offset = original.array(key).read() + shift / 64
    arrays = original.manifest.arrays | {key: StoredArray.write_whole(folder / key, offset)}
    if damaged:
        StoredArray.write_whole(folder / key, offset + 1)
    return store.commit(original.manifest.model_copy(update={"version": name, "arrays": arrays})).name


def _call_until(done: threading.Event, server: Server, rows: np.ndarray, size: int) -> list[tuple]:
    """(version, rows, coordinates) for each call, with no version for one that failed."""
    answers: list[tuple] = []
    with server.stub() as stub:
        while not done.is_set():
            start = len(answers) * size % len(rows)
            span = slice(start, start + size)
            try:
                if size == 1:
                    point = stub.Project(pb.ProjectRequest(point=rows[start].tolist()))
                    answers.append((point.version, span, np.float32(point.coordinates).tobytes()))
                else:
                    batch = stub.ProjectBatch(batch_request(rows[span], None)).projection
                    answers.append((batch.version, span, batch.coordinates))
            except grpc.RpcError:
                answers.append((None, span, b""))
    return answers


def overload(store: Path, rows: np.ndarray) -> None:
    """One projecting thread, so that the load's own generator has a core to run on."""
    starts = range(0, len(rows) - OVERLOAD_ROWS, OVERLOAD_ROWS)
    requests = [batch_request(rows[at : at + OVERLOAD_ROWS], None) for at in starts]
    with eigenfold_server(store, "--threads", "1") as server, server.stub() as stub:
        _serial_seconds(stub, requests)
        before = _serial_seconds(stub, requests)
        started = perf_counter()
        for call in [stub.ProjectBatch.future(requests[i % len(requests)]) for i in range(60)]:
            call.result()
        capacity = 60 / (perf_counter() - started)

        outcomes: list[tuple[str, float]] = []
        count, started = round(OVERLOAD * capacity * OVERLOAD_SECONDS), perf_counter()
        for i in range(count):
            sleep(max(0, started + i / (OVERLOAD * capacity) - perf_counter()))
            sent, call = perf_counter(), stub.ProjectBatch.future(requests[i % len(requests)])
            call.add_done_callback(
                lambda call, t=sent: outcomes.append((call.code().name, perf_counter() - t))
            )
        stopped = perf_counter()
        while len(outcomes) < count:
            sleep(0.001)
        drained = perf_counter() - stopped
        after = _serial_seconds(stub, requests)

    offered = count / (stopped - started)
    print(
        f"capacity {capacity:.0f} batches/s of {OVERLOAD_ROWS} rows; offered {offered / capacity:.1f}x that"
    )
    for code, number in Counter(code for code, _ in outcomes).items():
        median, p99 = np.percentile([took for ended, took in outcomes if ended == code], [50, 99]) * 1e3
        print(f"{code:20}{number:7} calls, median {median:.1f} ms, p99 {p99:.1f} ms")
    print(f"idle after {drained:.2f} s; a batch took {before * 1e3:.1f} ms before, {after * 1e3:.1f} after")


def _serial_seconds(stub: EmbedderStub, requests: list[pb.ProjectBatchRequest]) -> float:
    started = perf_counter()
    for request in requests:
        stub.ProjectBatch(request)
    return (perf_counter() - started) / len(requests)
