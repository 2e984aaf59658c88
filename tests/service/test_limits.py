"""Size limits, overload, deadlines and cancellation."""

import threading
import time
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


def test_single_calls_past_the_limit_are_shed_and_the_server_recovers(version, start, monkeypatch):
    server, request = start(max_calls=18, max_streams=1, max_queue=1), pb.ProjectRequest(point=points(1)[0])
    released, extend = threading.Event(), LinearProjector.extend
    monkeypatch.setattr(LinearProjector, "extend", lambda *given: released.wait(PATIENCE) and extend(*given))
    with stub_for(server.address) as stub:

        def one_more_is_refused():
            """By the server itself: while a backlog lasts, gRPC's core sheds calls as CANCELLED."""
            calls.append(call := stub.Project.future(request))
            time.sleep(0.1)
            return call.done() and call.code() == StatusCode.RESOURCE_EXHAUSTED

        try:
            calls = [stub.Project.future(request) for _ in range(200)]
            eventually(lambda: sum(call.done() for call in calls) >= 180)  # while none can finish
            eventually(one_more_is_refused)
            eventually(lambda: sum(not call.done() for call in calls) == 20)
        finally:
            released.set()
        codes = Counter(call.code() for call in calls)
        assert codes.pop(StatusCode.OK) == 20
        assert codes.keys() <= {StatusCode.RESOURCE_EXHAUSTED, StatusCode.CANCELLED}
        eventually(lambda: stub.Project.future(request).code() == StatusCode.OK)


@pytest.mark.parametrize("ending", ["DEADLINE_EXCEEDED", "CANCELLED"])
def test_an_abandoned_batch_stops_using_the_threads(version, start, gate, ending):
    server = start(threads=1)
    with stub_for(server.address) as stub:
        stub.GetModel(pb.GetModelRequest())  # so that connecting takes none of the deadline
        call = stub.ProjectBatch.future(batch(16_000), timeout=1 if ending == "DEADLINE_EXCEEDED" else None)
        eventually(lambda: gate.held)
        if ending == "CANCELLED":
            call.cancel()
        eventually(lambda: metric(server, "requests_total", method="ProjectBatch", code=ending))
        assert metric(server, "queued_requests") == 0
        gate.opened.set()
        stub.ProjectBatch(batch(50))
    assert gate.held == [8000, 50]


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
        # A probe keeps its place for a moment after its answer, so some of them may have been refused.
        eventually(lambda: sum(not call.done() for call in silent) <= 32)
        for call in silent:
            call.cancel()
        released.set()
        eventually(lambda: stub.GetModel.future(pb.GetModelRequest()).code() == StatusCode.OK)
