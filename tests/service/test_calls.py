"""Each method of the service, through the generated stub."""

import logging

import numpy as np
import pytest
from grpc import StatusCode

from eigenfold_core.projectors import LinearProjector, load_projector
from eigenfold_core.result import RowStatus
from eigenfold_core.store import Store
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.wire import pack_rows, unpack_projection
from service.harness import COMPONENTS, NOVEL_LENGTH, WIDTH, metric, points, publish, refusal, stub_for


def batch(rows, version=""):
    return pb.ProjectBatchRequest(rows=pack_rows(rows), version=version)


@pytest.mark.parametrize(("length", "is_novel"), [(0.5, False), (3, True)])
def test_project_gives_coordinates_novelty_and_version(stub, version, length, is_novel):
    point = points(1)[0]
    point *= length * NOVEL_LENGTH / np.linalg.norm(point)
    response = stub.Project(pb.ProjectRequest(point=point))
    np.testing.assert_allclose(response.coordinates, version.answer(point)[0], rtol=1e-5)
    assert response.novelty == pytest.approx(length, rel=1e-5)
    assert (response.is_novel, response.version) == (is_novel, version.name)


@pytest.mark.parametrize(
    ("point", "cause"),
    [
        ([], "0 features"),
        ([1.0] * 5, "5 features but the model was fitted on 12"),
        ([np.inf] * WIDTH, "infinity"),
    ],
)
def test_project_names_what_is_wrong_with_a_point(stub, point, cause):
    error = refusal(stub.Project, pb.ProjectRequest(point=point))
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert cause in error.details()


def test_the_packed_layout_is_the_one_the_proto_describes(stub, version):
    rows = points(7)
    request = pb.ProjectBatchRequest(rows=pb.Rows(values=rows.astype("<f4").tobytes(), width=WIDTH))
    answer = stub.ProjectBatch(request).projection
    coordinates = np.frombuffer(answer.coordinates, "<f4").reshape(7, answer.n_components)
    np.testing.assert_allclose(coordinates, version.answer(rows), atol=1e-5)
    lengths = np.linalg.norm(rows, axis=1)
    np.testing.assert_allclose(np.frombuffer(answer.novelty, "<f4"), lengths / NOVEL_LENGTH, rtol=1e-5)
    assert answer.status == bytes(7)


@pytest.mark.parametrize("count", [0, 1, 5, 3001])
def test_a_batch_equals_the_projection_in_process(stub, store, count):
    rows = points(count)
    served = unpack_projection(stub.ProjectBatch(batch(rows)).projection)
    local = load_projector(Store(store).open()).project(rows)
    assert served.coordinates.shape == (count, COMPONENTS)
    np.testing.assert_array_equal(served.coordinates, local.coordinates)
    np.testing.assert_array_equal(served.novelty, local.novelty)


def test_a_bad_row_gets_its_own_status_and_spoils_no_other(store, start):
    version = publish(store, metric="cosine")
    rows = points(1002)
    rows[10], rows[700, 3] = 0, np.nan
    server = start()
    with stub_for(server.address) as stub:
        result = unpack_projection(stub.ProjectBatch(batch(rows)).projection)
        assert "all zeros" in refusal(stub.Project, pb.ProjectRequest(point=rows[10])).details()
    assert {int(row): result.status[row] for row in np.flatnonzero(~result.ok)} == {
        10: RowStatus.ZERO_VECTOR,
        700: RowStatus.NOT_FINITE,
    }
    assert np.isnan(result.coordinates[~result.ok]).all()
    directions = rows[result.ok] / np.linalg.norm(rows[result.ok], axis=1, keepdims=True)
    np.testing.assert_allclose(result.coordinates[result.ok], version.answer(directions), atol=1e-5)
    assert metric(server, "rows_total", outcome="invalid") == 3


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (None, "rows.width is 0"),
        (pb.Rows(values=bytes(50), width=WIDTH), "not a whole number of rows"),
        (pb.Rows(values=bytes(48), width=WIDTH, dtype=pb.DTYPE_FLOAT64), "12 float64 values"),
        (pb.Rows(values=bytes(48), width=WIDTH, dtype=9), "rows.dtype 9 is unknown"),
        (pb.Rows(values=bytes(48), width=6), "6 features"),
        (pb.Rows(width=2**32 - 1), "4294967295 features"),
    ],
)
def test_a_malformed_batch_is_explained(stub, rows, cause):
    error = refusal(stub.ProjectBatch, pb.ProjectBatchRequest(rows=rows))
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert cause in error.details()


def test_get_model_describes_the_version_and_the_limits(store, version, start):
    newer = publish(store, seed=1)
    with stub_for(start(max_rows=99, max_message="1MiB").address) as stub:
        model = stub.GetModel(pb.GetModelRequest(version=version.name))
    assert (model.version, model.current_version) == (version.name, newer.name)
    assert set(model.servable_versions) == {version.name, newer.name}
    assert (model.method, model.metric, model.n_features, model.n_components) == ("pca", "euclidean", 12, 3)
    assert (list(model.eigenvalues), model.fitted_rows, model.projection_error) == ([3, 2, 1], 100, 0.25)
    assert (model.max_rows, model.max_message_bytes) == (99, 1 << 20)


def test_the_text_of_an_internal_error_reaches_the_log_and_never_a_client(stub, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("secret detail")

    def stream(request):
        return list(stub.ProjectStream(iter([request])))

    monkeypatch.setattr(LinearProjector, "extend", broken)
    with caplog.at_level(logging.ERROR, "eigenfold.service"):
        errors = [
            refusal(stub.Project, pb.ProjectRequest(point=points(1)[0])),
            refusal(stub.ProjectBatch, batch(points(500))),
            refusal(stream, pb.ProjectStreamRequest(rows=pack_rows(points(1)))),
        ]
    assert [error.code() for error in errors] == [StatusCode.INTERNAL] * 3
    assert not any("secret" in error.details() for error in errors)
    assert caplog.text.count("RuntimeError: secret detail") == 3


def test_metrics_count_requests_rows_and_novelty(server, stub, version):
    rows = points(100)
    rows[:7] *= 100
    stub.ProjectBatch(batch(rows))
    stub.Project(pb.ProjectRequest(point=rows[0]))
    refusal(stub.Project, pb.ProjectRequest())
    assert metric(server, "requests_total", method="Project", code="OK") == 1
    assert metric(server, "requests_total", method="Project", code="INVALID_ARGUMENT") == 1
    assert metric(server, "request_seconds_bucket", method="Project", le="+Inf") == 2
    assert metric(server, "request_seconds_sum", method="ProjectBatch") > 0
    assert [
        metric(server, "request_rows_bucket", method="ProjectBatch", le=le) for le in ("64.0", "256.0")
    ] == [0, 1]
    assert [metric(server, "rows_total", outcome=outcome) for outcome in ("novel", "ordinary")] == [8, 93]
    assert metric(server, "model_info", version=version.name) == metric(server, "ready_processes") == 1
