"""Following the store, pinning versions, and the faults of both."""

import shutil
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from grpc import StatusCode

from eigenfold_core.errors import DamagedError, MissingError
from eigenfold_core.projectors import LinearProjector, load_projector
from eigenfold_core.store import Pointer, Store
from eigenfold_service.client import Client, ServiceError
from eigenfold_service.connection import batch_request
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.wire import unpack_projection
from service.harness import (
    PATIENCE,
    ServeCommand,
    eventually,
    fetch,
    health,
    metric,
    points,
    publish,
    refusal,
    stub_for,
    write_axes,
)

ROWS = points(6)


def until_current(server, version):
    eventually(lambda: metric(server, "model_info", version=version.name))


def mapped_versions(store, process=None):
    paths = [region.path for region in psutil.Process(process).memory_maps()]
    return {
        path.split("/versions/")[1].split("/")[0] for path in paths if path.startswith(f"{store}/versions/")
    }


def test_the_server_follows_a_promotion_and_a_rollback(store, version, server, client):
    newer = publish(store, seed=1, width=20)
    until_current(server, newer)
    newer.check(client.project(points(6, width=20)), points(6, width=20))
    Store(store).promote(version.name)
    until_current(server, version)
    version.check(client.project(ROWS), ROWS)


def test_the_old_version_answers_until_the_new_one_is_warm(store, version, server, client, monkeypatch):
    warming, warm = threading.Event(), threading.Event()
    monkeypatch.setattr(LinearProjector, "warm", lambda _: warming.set() or warm.wait(PATIENCE))
    newer = publish(store, seed=1)
    assert warming.wait(PATIENCE)
    version.check(client.project(ROWS), ROWS)
    warm.set()
    until_current(server, newer)


def test_a_damaged_version_is_passed_over_until_it_is_restored(store, version, server, client):
    damaged = publish(store, seed=1, damaged=True)
    eventually(lambda: metric(server, "stale_processes"))
    version.check(client.project(ROWS), ROWS)
    with pytest.raises(ServiceError, match="damaged") as caught:
        client.project(ROWS, damaged.name)
    assert caught.value.code == StatusCode.FAILED_PRECONDITION
    assert str(store) not in str(caught.value)
    assert metric(server, "model_loads_total", outcome="failed") >= 1

    write_axes(store, damaged.name, damaged.axes)
    until_current(server, damaged)
    eventually(lambda: metric(server, "stale_processes") == 0)


def test_a_version_that_stays_missing_is_logged_once(store, version, server, caplog):
    name = Store.new_name()
    Store(store).update(lambda _: Pointer(history=[version.name, name], servable=[version.name, name]))
    eventually(lambda: metric(server, "model_loads_total", outcome="failed") > 3)
    assert caplog.messages.count("version failed to load") == 1


def test_a_server_that_starts_on_a_damaged_version_serves_the_one_before(store, version, start):
    publish(store, seed=1, damaged=True)
    with Client(start().address) as client:
        version.check(client.project(ROWS), ROWS)


def test_a_store_with_nothing_sound_is_an_error(store, start):
    with pytest.raises(MissingError, match="has no current version"):
        start()
    publish(store, damaged=True)
    with pytest.raises(DamagedError, match="fails its checksum"):
        start()


@pytest.mark.parametrize("fault", ["gone", "not a folder"])
def test_serving_outlasts_a_lost_store(store, version, server, client, fault):
    away = store.rename(store.with_name("away"))
    if fault == "not a folder":
        store.touch()
    eventually(lambda: metric(server, "stale_processes"))
    version.check(client.project(points(3000)), points(3000))
    assert health(server.address) == "SERVING"
    store.unlink(missing_ok=True)
    away.rename(store)
    until_current(server, publish(store, seed=1))


def test_only_promoted_versions_can_be_pinned(store, version, stub):
    held_back = publish(store, seed=1, promote=False)
    for name in (held_back.name, f"../versions/{version.name}", "x" * 100_000, "\n\0é"):
        error = refusal(stub.GetModel, pb.GetModelRequest(version=name))
        assert error.code() == StatusCode.NOT_FOUND
        assert error.details().isprintable()
        assert len(error.details()) < 200


def test_a_version_can_be_pinned_before_the_next_poll(store, version, start):
    with Client(start(poll_seconds=3600).address) as client:
        newer = publish(store, seed=1)
        newer.check(client.project(ROWS, newer.name), ROWS)
        version.check(client.project(ROWS), ROWS)


def test_a_pruned_version_is_no_longer_served(store, version, server, client):
    newer = publish(store, seed=1)
    until_current(server, newer)
    version.check(client.project(ROWS, version.name), ROWS)
    Store(store).update(lambda _: Pointer(history=[newer.name], servable=[newer.name]))
    shutil.rmtree(store / "versions" / version.name)
    eventually(lambda: mapped_versions(store) == {newer.name})
    with pytest.raises(MissingError):
        client.project(ROWS, version.name)


def test_pinned_versions_are_kept_within_a_bound(store, start):
    *older, current = [publish(store, seed) for seed in range(6)]
    server = start(cached_versions=2)
    with Client(server.address) as client:
        for version in [*older, older[3], older[0]]:
            version.check(client.project(ROWS, version.name), ROWS)
    eventually(lambda: mapped_versions(store) == {current.name, older[3].name, older[0].name})
    assert metric(server, "model_loads_total", outcome="ok") == 7


def test_callers_that_pin_together_share_one_load(store, version, start):
    publish(store, seed=1)
    server = start()
    with stub_for(server.address) as stub:
        calls = [stub.ProjectBatch.future(batch_request(ROWS, version.name)) for _ in range(30)]
        assert {call.result().projection.version for call in calls} == {version.name}
    assert metric(server, "model_loads_total") == 2


def test_with_wait_the_server_is_not_serving_until_there_is_a_version(store):
    with ServeCommand(store, "--wait") as server:
        server.listening()
        assert health(server.address) == health(server.address, "eigenfold.v1.Embedder") == "NOT_SERVING"
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(server.metrics_address, "/ready")
        with stub_for(server.address) as stub:
            assert refusal(stub.GetModel, pb.GetModelRequest()).code() == StatusCode.UNAVAILABLE
        publish(store)
        assert health(server.ready().address) == "SERVING"
        assert fetch(server.metrics_address, "/ready") == "serving\n"


def test_fifty_swaps_under_sixteen_clients_fail_no_request_and_leak_nothing(store, version):
    done, rows, served = threading.Event(), points(40), set()

    def call_until_done(address, number):
        """Distinct answers by version. The bare stub retries nothing."""
        answers = set()
        with stub_for(address) as stub:
            while not done.wait(0.01):
                if number % 2:
                    result = unpack_projection(stub.ProjectBatch(batch_request(rows, None)).projection)
                    answers.add((result.version, len(rows), result.coordinates.tobytes()))
                    served.add(result.version)
                else:
                    reply = stub.Project(pb.ProjectRequest(point=rows[0]))
                    answers.add((reply.version, 1, np.float32(reply.coordinates).tobytes()))
                    served.add(reply.version)
        return answers

    def until_served(version):
        eventually(lambda: version.name in served or any(client.done() for client in clients))

    with ServeCommand(store) as server, ThreadPoolExecutor(16) as pool:
        process, usage = psutil.Process(server.ready().process.pid), []
        clients = [pool.submit(call_until_done, server.address, number) for number in range(16)]
        try:
            for swap in range(1, 51):
                newer = publish(store, swap, damaged=swap == 25)
                if swap == 25:
                    damaged = newer
                    eventually(lambda: metric(server, "stale_processes"))
                else:
                    until_current(server, newer)
                    until_served(newer)
                usage.append((process.num_fds(), process.memory_info().rss))
        finally:
            done.set()
        answers = set().union(*(client.result() for client in clients))
        eventually(lambda: len(mapped_versions(store, process.pid)) <= 4)

    assert len(served - {version.name}) == 49
    assert damaged.name not in served
    for name, count, coordinates in answers:
        assert (
            load_projector(Store(store).open(name)).project(rows[:count]).coordinates.tobytes() == coordinates
        )
    (files_early, bytes_early), (files_late, bytes_late) = (
        np.median(usage[10:20], 0),
        np.median(usage[40:], 0),
    )
    assert files_late <= files_early + 4
    assert bytes_late <= bytes_early + (8 << 20)
