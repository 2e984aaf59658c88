"""`eigenfold serve` as a process: starting, draining, and several processes."""

import json
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from eigenfold_core.errors import ResourceError
from eigenfold_service.client import Client
from eigenfold_service.connection import batch_request, stream_request
from eigenfold_service.server import serving
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub
from s3_server import free_ports
from service.harness import (
    PATIENCE,
    ROOT,
    SERVE,
    ServeCommand,
    eventually,
    health,
    metric,
    points,
    publish,
    refusal,
)

ROWS = points(20)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def error_of(*arguments):
    command = [*SERVE, "--listen", "127.0.0.1:0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    [line] = [line for line in done.stderr.splitlines() if not line.startswith("{")]
    return line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "has no current version"),
        pytest.param(["--processes", "2"], "has no current version", marks=linux_only),
        (["--listen", "nowhere"], "write HOST:PORT"),
        (["--max-rows", "many"], "max_rows cannot be 'many'"),
    ],
)
def test_a_mistake_gets_one_line(store, flags, cause):
    assert cause in error_of(store, *flags)


def test_a_port_in_use_is_an_error(store, server, start):
    assert "already in use; choose another with --listen" in error_of(store, "--listen", server.address)
    with pytest.raises(ResourceError, match="already in use; choose another with --metrics"):
        start(metrics=server.metrics_address)


def test_a_drain_finishes_calls_and_ends_streams_and_watches(store, version, gate):
    requests = queue.SimpleQueue()
    with ExitStack() as running:
        server = running.enter_context(serving(store, listen="0", threads=2, grace_seconds=10 * PATIENCE))
        with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor() as pool:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            stub = EmbedderStub(channel)
            batch = stub.ProjectBatch.future(batch_request(ROWS, None))
            stream = stub.ProjectStream(iter(requests.get, None))
            requests.put(stream_request(ROWS, None))
            eventually(lambda: len(gate.held) == 2)

            stopping = pool.submit(running.close)
            assert [update.status for update in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
            gate.opened.set()
            assert batch.result().projection.version == next(stream).projection.version == version.name
            assert refusal(next, stream).code() == StatusCode.UNAVAILABLE
            stopping.result(PATIENCE)
            requests.put(None)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=linux_only)])
def test_sigterm_under_load_exits_cleanly_and_leaves_only_statuses_to_retry(store, version, processes):
    answered = threading.Semaphore(0)

    def call_until_refused(address):
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            stub = EmbedderStub(channel)
            while True:
                try:
                    stub.ProjectBatch(batch_request(ROWS, None), timeout=PATIENCE)
                except grpc.RpcError as error:
                    return error.code()
                answered.release()

    with ThreadPoolExecutor(16) as pool, ServeCommand(store, "--processes", str(processes)) as server:
        callers = [pool.submit(call_until_refused, server.ready().address) for _ in range(16)]
        assert all(answered.acquire(timeout=PATIENCE) for _ in range(300))
        assert server.stop() == 0
    assert {caller.result() for caller in callers} <= {StatusCode.UNAVAILABLE, StatusCode.CANCELLED}
    assert {json.loads(line)["level"] for line in server.lines} == {"info"}
    assert len(server.events("draining")) == processes


def test_clients_ride_out_a_restart(store, version):
    answered, done = threading.Semaphore(0), threading.Event()

    def call_until_done(address):
        with Client(address) as client:
            while not done.is_set():
                version.check(client.project(ROWS), ROWS)
                answered.release()

    with ThreadPoolExecutor(8) as pool:
        try:
            with serving(store, listen=str(*free_ports(1))) as server:
                callers = [pool.submit(call_until_done, server.address) for _ in range(8)]
                assert all(answered.acquire(timeout=PATIENCE) for _ in range(100))
            with serving(store, listen=server.address, metrics="0") as server:
                eventually(lambda: metric(server, "requests_total") > 100)
                done.set()
                assert [caller.exception() for caller in callers] == [None] * 8
        finally:
            done.set()


def test_a_lingering_server_answers_while_it_reports_not_serving(store, version):
    with ServeCommand(store, "--linger-seconds", str(PATIENCE)) as server:
        server.ready().process.terminate()
        server.until("draining")
        assert health(server.address) == "NOT_SERVING"
        with Client(server.address) as client:
            version.check(client.project(ROWS), ROWS)
        server.process.kill()


@linux_only
def test_processes_share_the_port_and_the_model_and_a_dead_one_is_replaced(store, version):
    def check_on_many_connections(version):
        for _ in range(20):
            with Client(server.address) as client:
                version.check(client.project(ROWS), ROWS)

    with ServeCommand(store, "--processes", "2") as server:
        supervisor = psutil.Process(server.ready().process.pid)
        first, second = supervisor.children()
        check_on_many_connections(version)
        assert metric(server, "rows_total") == 20 * len(ROWS)
        versions = str(store / "versions")  # each process also maps the pointer, for a moment at every poll
        for child in (first, second):
            model = [region for region in child.memory_maps() if region.path.startswith(versions)]
            assert sum(region.rss for region in model) == 2 * sum(region.pss for region in model) > 0
        assert "already in use" in error_of(store, "--processes", "2", "--listen", server.address)

        first.kill()
        eventually(lambda: server.events("process ended"))
        check_on_many_connections(version)
        eventually(lambda: metric(server, "process_restarts_total"))  # the dead one no longer counts
        eventually(lambda: metric(server, "ready_processes") == 2)
        assert metric(server, "process_restarts_total") == 1
        assert metric(server, "rows_total") == 40 * len(ROWS)

        newer = publish(store, seed=1)
        eventually(lambda: metric(server, "model_info", version=newer.name) == 2)
        check_on_many_connections(newer)

        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: len(server.events("draining")) == 2)  # no orphan keeps the port


@linux_only
def test_a_replacement_takes_no_connection_until_it_is_warm(store, version):
    with ServeCommand(store, "--processes", "2", "--wait") as server:
        victim, survivor = psutil.Process(server.ready().process.pid).children()
        away = (store / "promotions").rename(store / "away")  # so that the replacement cannot get warm
        victim.kill()
        eventually(lambda: server.events("process ended"))
        eventually(lambda: metric(server, "process_restarts_total"))
        eventually(lambda: metric(server, "stale_processes") == 2)
        for _ in range(20):
            with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                assert EmbedderStub(channel).ProjectBatch(batch_request(ROWS, None), timeout=PATIENCE)
        away.rename(store / "promotions")
        eventually(lambda: metric(server, "ready_processes") == 2)
        (store / "promotions").rename(away)  # now only the replacement can answer
        survivor.kill()
        eventually(lambda: len(server.events("process ended")) == 2)
        with Client(server.address) as client:
            version.check(client.project(ROWS), ROWS)


@linux_only
def test_a_library_that_prints_does_not_keep_processes_from_being_ready(store, version, monkeypatch):
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    with ServeCommand(store, "--processes", "2") as server, Client(server.ready().address) as client:
        version.check(client.project(ROWS), ROWS)


def test_it_starts_as_an_ordinary_user_who_can_write_nowhere(store, version):
    # In namespaces of its own: the installation, the home and the temporary folder become read-only.
    folders = {sys.prefix, str(ROOT), str(Path.home()), tempfile.gettempdir()}
    mounts = [
        f"mount --rbind {f} {f} && mount -o remount,bind,ro {f}" for f in map(shlex.quote, sorted(folders))
    ]
    script = " && ".join([*mounts, 'exec unshare --map-user=1000 --map-group=1000 "$@"'])
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    assert subprocess.run([*confined, "touch", store / "proof"], capture_output=True).returncode

    with ServeCommand(store, launcher=confined) as server, Client(server.ready().address) as client:
        version.check(client.project(ROWS), ROWS)
    assert server.process.returncode == 0
