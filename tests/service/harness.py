"""Stores of linear versions whose answers are known, and servers to put them behind."""

import json
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from eigenfold_core.arrays import StoredArray
from eigenfold_core.manifest import InputRecord, LinearRecord, Manifest, Report
from eigenfold_core.projectors import PROJECTOR, LinearProjector
from eigenfold_core.settings import ModelSettings
from eigenfold_core.store import Store
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub

ROOT = Path(__file__).parents[2]
WIDTH, COMPONENTS = 12, 3
NOVEL_LENGTH = 10
PATIENCE = 60  # seconds before a wait counts as a hang


@dataclass(frozen=True)
class Published:
    name: str
    axes: np.ndarray
    shift: float

    def answer(self, rows):
        return (np.atleast_2d(rows).astype(np.float64) - self.shift) @ self.axes

    def check(self, result, rows):
        assert result.version == self.name
        np.testing.assert_allclose(result.coordinates, self.answer(rows), rtol=1e-5, atol=1e-5)


def publish(where, seed=0, *, width=WIDTH, shift=0.0, metric="euclidean", promote=True, damaged=False):
    """A version with coordinates (row - shift) @ axes and novelty |row - shift| / NOVEL_LENGTH."""
    store, name = Store(where), Store.new_name()
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=(width, COMPONENTS)))[0]
    arrays = {
        "shift": np.full(width, shift),
        "scale": np.ones(1),
        "mean": np.zeros(width),
        "axes": axes,
        "variances": np.ones(COMPONENTS + 1),
        "rotation": np.eye(COMPONENTS),
        "offset": np.zeros(COMPONENTS),
    }
    folder = store.folder_of(name)
    manifest = Manifest(
        version=name,
        created=datetime.now(UTC),
        settings=ModelSettings(method="pca", n_components=COMPONENTS, metric=metric),
        input=InputRecord(source=None, rows=100, features=width, fingerprint="0"),
        eigenvalues=[3, 2, 1, 0.5],
        projector=LinearRecord(novelty_threshold=NOVEL_LENGTH),
        arrays={
            PROJECTOR + key: StoredArray.write_whole(folder / (PROJECTOR + key), values)
            for key, values in arrays.items()
        },
        report=Report(rows=100, solver="dense", residuals=[], errors=[], projection_error=0.25),
    )
    store.commit(manifest)
    if damaged:
        write_axes(where, name, -axes)
    if promote:
        store.promote(name)
    return Published(name, axes, shift)


def write_axes(where, name, axes):
    Store(where).folder_of(name).write(f"{PROJECTOR}axes/c/0/0", axes.tobytes())


def points(count, seed=1, width=WIDTH):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextmanager
def stub_for(address, options=()):
    """The generated stub, with no retries or splitting between the test and the server."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1), *options]) as channel:
        yield EmbedderStub(channel)


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        response = health_pb2_grpc.HealthStub(channel).Check(request, wait_for_ready=True, timeout=PATIENCE)
    return response.ServingStatus.Name(response.status)


def fetch(address, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}", timeout=PATIENCE) as response:
        return response.read().decode()


def metric(server, name, **labels):
    """The sum of the samples that carry `labels`."""
    families = text_string_to_metric_families(fetch(server.metrics_address, "/metrics"))
    samples = [sample for family in families for sample in family.samples]
    return sum(
        s.value for s in samples if s.name == f"eigenfold_{name}" and labels.items() <= s.labels.items()
    )


class Gate:
    """Holds the projections that run on a server's threads until it is opened."""

    def __init__(self, monkeypatch):
        self.opened, self.held = threading.Event(), []
        extend = LinearProjector.extend

        def held_extend(projector, prepared):
            if threading.current_thread().name.startswith("eigenfold-project"):
                self.held.append(len(prepared))
                self.opened.wait(PATIENCE)
            return extend(projector, prepared)

        monkeypatch.setattr(LinearProjector, "extend", held_extend)


SERVE = [sys.executable, "-m", "eigenfold", "serve"]


class ServeCommand:
    """`eigenfold serve` as a process, with its log parsed."""

    def __init__(self, store, *flags, launcher=()):
        command = [*SERVE, str(store), "--listen", "127.0.0.1:0", "--metrics", "0", "--poll-seconds", "0.02"]
        self.process = subprocess.Popen([*launcher, *command, *flags], stderr=subprocess.PIPE, text=True)
        self.lines = []
        self._reader = threading.Thread(target=self.lines.extend, args=(self.process.stderr,), daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def events(self, name):
        entries = [json.loads(line) for line in self.lines[:] if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == name]

    def until(self, event):
        eventually(lambda: self.events(event) or self.process.poll() is not None)
        assert self.events(event), "".join(self.lines)
        return self.events(event)[0]

    def listening(self):
        entry = self.until("starting")
        self.address, self.metrics_address = entry["address"], entry["metrics"]
        return self

    def ready(self):
        self.until("serving")
        return self.listening()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()

    def wait(self):
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._reader.join(PATIENCE)
            self.process.stderr.close()
