"""ProjectStream: order, ids, refusals, coalescing and back-pressure."""

import itertools
import queue
import time

import numpy as np
from grpc import StatusCode

from eigenfold_service.engine import Engine
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.wire import pack_rows, unpack_projection
from service.harness import eventually, metric, points, publish, refusal, stub_for


def request(rows, id="", version=""):
    return pb.ProjectStreamRequest(rows=pack_rows(np.atleast_2d(rows)), id=id, version=version)


class Conversation:
    """A stream that stays open between requests."""

    def __init__(self, stub):
        self.requests = queue.SimpleQueue()
        self.responses = stub.ProjectStream(iter(self.requests.get, None))

    def ask(self, message):
        self.requests.put(message)
        return next(self.responses)

    def end(self):
        self.requests.put(None)
        return list(self.responses)


def test_ids_and_versions_stay_with_their_requests(store, version, stub):
    versions = [version, version, publish(store, seed=1)]
    sent = [(f"ид-{i}\n", points(i % 7, seed=i), versions[i % 3]) for i in range(200)]
    responses = stub.ProjectStream(request(rows, id, version.name) for id, rows, version in sent)
    for response, (id, rows, version) in zip(responses, sent, strict=True):
        assert response.id == id
        version.check(unpack_projection(response.projection), rows)


def test_a_refused_request_spoils_no_other(version, start):
    good = points(1)
    requests = [
        request(good),
        request(points(1, width=2), "narrow"),
        request(good, "unknown", version="v9"),
        request(points(11), "long"),
        request(good * np.nan),
        request(good),
    ]
    with stub_for(start(max_rows=10).address) as stub:
        responses = list(stub.ProjectStream(iter(requests)))
    assert {r.id: r.refusal.code for r in responses if r.HasField("refusal")} == {
        "narrow": StatusCode.INVALID_ARGUMENT.value[0],
        "unknown": StatusCode.NOT_FOUND.value[0],
        "long": StatusCode.RESOURCE_EXHAUSTED.value[0],
    }
    assert responses[4].projection.status == b"\1"
    version.check(unpack_projection(responses[5].projection), good)


def test_an_open_stream_follows_the_current_version(store, version, server, stub):
    stream = Conversation(stub)
    assert stream.ask(request(points(1))).projection.version == version.name
    newer = publish(store, seed=1)
    eventually(lambda: metric(server, "model_info", version=newer.name))
    newer.check(unpack_projection(stream.ask(request(points(1))).projection), points(1))
    assert stream.end() == []


def test_requests_that_wait_are_projected_together(version, start, gate, monkeypatch):
    arrived, asked = [], Engine.asked
    monkeypatch.setattr(Engine, "asked", lambda *given: arrived.append(given) or asked(*given))
    stream_requests = [request(points(10)), *(request(point) for point in points(40))]
    with stub_for(start(threads=1).address) as stub:
        responses = stub.ProjectStream(iter(stream_requests))
        eventually(lambda: gate.held and len(arrived) == len(stream_requests))
        gate.opened.set()
        assert len(list(responses)) == 41
    assert sum(gate.held) > 40
    assert len(gate.held) < 10


def test_a_caller_that_does_not_read_is_held_back(server, stub):
    sent, total = itertools.count(), 5000
    message = request(points(1), id="x" * 100_000)  # 500 MB, were it all accepted
    responses = stub.ProjectStream(message for _ in itertools.islice(sent, total))

    def stalled():
        before = metric(server, "rows_total")
        time.sleep(0.3)
        return before and metric(server, "rows_total") == before

    eventually(stalled)
    assert next(sent) < total / 5
    assert len(list(itertools.islice(responses, total // 4))) == total // 4
    responses.cancel()


def test_streams_past_the_limit_are_refused_until_one_ends(version, start):
    with stub_for(start(max_streams=2).address) as stub:
        streams = [Conversation(stub), Conversation(stub)]
        for stream in streams:
            stream.ask(request(points(1)))
        assert refusal(list, stub.ProjectStream(iter([]))).code() == StatusCode.RESOURCE_EXHAUSTED
        streams[0].end()
        assert len(list(stub.ProjectStream(iter([request(points(1))])))) == 1
        streams[1].end()


def test_a_message_past_the_size_limit_ends_the_stream_with_its_cause(version, start):
    with stub_for(start(max_message="4KiB").address) as stub:
        error = refusal(list, stub.ProjectStream(iter([request(points(1)), request(points(500))])))
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
