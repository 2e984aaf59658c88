"""Size limits, overload, deadlines and cancellation."""

import threading
from collections import Counter

import grpc
import pytest
from grpc import StatusCode

from eigenfold_core.projectors import LinearProjector
from eigenfold_service.connection import batch_request
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub
from service.harness import PATIENCE, eventually, health, metric, points, refusal, stub_for


def batch(count):
    return batch_request(points(count), None)


def test_rows_past_the_limit_are_refused_for_good(version, start):
    with stub_for(start(max_rows=100).address) as stub:
        assert len(stub.ProjectBatch(batch(100)).projection.status) == 100
        error = refusal(stub.ProjectBatch, batch(101))
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert "at most 100" in error.details()
    assert dict(error.trailing_metadata())["grpc-retry-pushback-ms"] == "-1"


def test_a_message_past_the_limit_is_refused(version, start):
    with stub_for(start(max_message="64KiB").address) as stub:
        assert len(stub.ProjectBatch(batch(1300)).projection.status) == 1300
        assert refusal(stub.ProjectBatch, batch(1400)).code() == StatusCode.RESOURCE_EXHAUSTED


def test_ten_times_the_queue_is_shed_at_once_and_the_server_recovers(version, start, gate):
    server = start(max_queue=8)
    with stub_for(server.address) as stub:
        calls = [stub.ProjectBatch.future(batch(50)) for _ in range(80)]
        eventually(lambda: sum(call.done() for call in calls) == 72)  # while no batch can finish
        assert metric(server, "queued_requests") == 8
        assert stub.Project(pb.ProjectRequest(point=points(1)[0])).version == version.name
        assert health(server.address) == "SERVING"
        gate.opened.set()
        assert Counter(call.code() for call in calls) == {StatusCode.OK: 8, StatusCode.RESOURCE_EXHAUSTED: 72}
        assert stub.ProjectBatch(batch(50)).projection.version == version.name
    assert metric(server, "queued_requests") == 0


def test_single_calls_are_shed_while_the_event_loop_is_busy(version, start, monkeypatch):
    server, request = start(max_calls=20), pb.ProjectRequest(point=points(1)[0])
    busy, released, extend = threading.Event(), threading.Event(), LinearProjector.extend

    def slow_extend(*arguments):
        busy.set()
        released.wait(PATIENCE)
        return extend(*arguments)

    monkeypatch.setattr(LinearProjector, "extend", slow_extend)
    with stub_for(server.address) as stub:
        try:
            calls = [stub.Project.future(request)]
            busy.wait(PATIENCE)
            calls += [stub.Project.future(request) for _ in range(200)]
            eventually(lambda: sum(call.done() for call in calls) >= 170)
        finally:
            released.set()
        codes = Counter(call.code() for call in calls)
        assert codes.keys() == {StatusCode.OK, StatusCode.CANCELLED}
        assert codes[StatusCode.OK] >= 20
        assert stub.Project(request).version == version.name


@pytest.mark.parametrize("ending", ["DEADLINE_EXCEEDED", "CANCELLED"])
def test_an_abandoned_batch_stops_using_the_threads(version, start, gate, ending):
    server = start(threads=1)
    with stub_for(server.address) as stub:
        call = stub.ProjectBatch.future(batch(16_000), timeout=1 if ending == "DEADLINE_EXCEEDED" else None)
        eventually(lambda: gate.held)
        if ending == "CANCELLED":
            call.cancel()
        eventually(lambda: metric(server, "requests_total", method="ProjectBatch", code=ending))
        assert metric(server, "queued_requests") == 0
        gate.opened.set()
        stub.ProjectBatch(batch(50))
    assert gate.held == [1024, 50]


def test_calls_that_never_send_their_request_are_bounded(version, start):
    server, released = start(max_calls=30, max_streams=1, max_queue=1), threading.Event()

    def silence():
        released.wait(PATIENCE)
        yield from ()

    with grpc.insecure_channel(server.address) as channel:
        stub, silent_call = EmbedderStub(channel), channel.stream_unary("/eigenfold.v1.Embedder/Project")
        silent = []

        def is_full():
            silent.append(silent_call.future(silence()))
            return stub.GetModel.future(pb.GetModelRequest()).code() == StatusCode.RESOURCE_EXHAUSTED

        eventually(is_full)
        assert len(silent) <= 33
        for call in silent:
            call.cancel()
        released.set()
        eventually(lambda: stub.GetModel.future(pb.GetModelRequest()).code() == StatusCode.OK)
