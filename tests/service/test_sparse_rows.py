"""Sparse rows over gRPC give the answers of the same rows made dense."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from grpc import StatusCode
from scipy import sparse

import eigenfold
from eigenfold_service import wire
from eigenfold_service.client import Client
from eigenfold_service.connection import batch_requests
from eigenfold_service.v1 import embedder_pb2 as pb
from service.harness import WIDTH, metric, points, publish, refusal


def counts(rows, width, density=0.05, dtype=np.float32):
    return sparse.csr_array((9 * sparse.random_array((rows, width), density=density, rng=0)).astype(dtype))


def batch(values, columns, counts, **fields):
    packed = {"values": np.float32(values), "columns": np.uint32(columns), "counts": np.uint32(counts)}
    packed = {name: array.tobytes() for name, array in packed.items()}
    return pb.ProjectBatchRequest(sparse_rows=packed | {"width": WIDTH} | fields)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
@pytest.mark.parametrize("limits", [{}, {"max_rows": 70}, {"max_message": "128KiB"}], ids=str)
def test_they_are_split_within_the_limits_and_keep_their_order(store, start, limits, dtype):
    version, server = publish(store, width=384), start(**limits)
    rows = sparse.vstack(
        [counts(300, 384, 0.01, dtype), counts(5, 384, 1, dtype), counts(300, 384, 0, dtype)]
    )
    with Client(server.address) as client:
        version.check(client.project(rows), rows.toarray())
    assert metric(server, "requests_total", method="ProjectBatch") < 12


def test_behind_a_pca_they_are_split_by_their_own_size(store, start):
    model = eigenfold.fit(counts(300, 384), store, n_components=3, pca=5)
    rows, server = sparse.vstack([counts(600, 384, 0.01), counts(5, 384, 1)]), start(max_message="8KiB")
    with Client(server.address) as client:
        np.testing.assert_allclose(
            client.project(rows).coordinates, model.project(rows).coordinates, atol=1e-5
        )
    assert metric(server, "requests_total", method="ProjectBatch") < 12  # dense, 8 KiB would hold five rows


def test_they_ask_for_no_more_work_than_a_dense_request_could(store, start):
    publish(store, width=384)
    with Client(start(max_message=100 * 384 * 4).address) as client:
        assert client.model().max_sparse_rows == 100
        client._stub.ProjectBatch(batch([], [], np.zeros(100), width=384))
        error = refusal(client._stub.ProjectBatch, batch([], [], np.zeros(101), width=384))
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert "at most 100" in error.details()


def test_they_travel_dense_where_that_is_shorter_or_the_server_knows_no_other_way(client):
    model = client.model()
    older = type(model)(**vars(model) | {"max_sparse_rows": 0})
    for told, density, field in (model, 0.1, "sparse_rows"), (model, 0.9, "rows"), (older, 0.1, "rows"):
        [request] = batch_requests(counts(50, WIDTH, density), None, told, None)
        assert [name for name in ("rows", "sparse_rows") if request.HasField(name)] == [field]


@pytest.mark.parametrize("rows", [counts(0, WIDTH), counts(1, WIDTH, 0), counts(40, WIDTH).tocsc()], ids=repr)
def test_no_rows_no_values_and_other_formats(client, version, rows):
    version.check(client.project(rows), rows.toarray())


def test_columns_come_in_any_order_repeats_add_up_and_a_bad_row_spoils_no_other(stub, version):
    request = batch([1, 2, 4, np.nan, 5], [7, 0, 7, 1, 11], [3, 0, 1, 1])
    result, rows = wire.unpack_projection(stub.ProjectBatch(request).projection), np.zeros((4, WIDTH))
    rows[[0, 0, 2, 3], [7, 0, 1, 11]] = 5, 2, np.nan, 5
    version.check(result, rows)
    assert result.status.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (batch([1], [WIDTH], [1]), f"from 0 to {WIDTH - 1}"),
        (batch([1], [2**32 - 1], [1]), f"from 0 to {WIDTH - 1}"),
        (batch([1], [0], [2**32 - 1, 2]), "add up to 4294967297"),
        (batch([1, 2], [0], [1]), "add up to 1"),
        (batch([1], [0, 1], [1]), "add up to 1"),
        (batch([1], [0], [1], dtype=pb.DTYPE_FLOAT64), "float64 values"),
        (pb.ProjectBatchRequest(sparse_rows={"width": WIDTH, "counts": b"abc"}), "one uint32 for each row"),
        (batch([1], [0], [1], width=2**32 - 1), f"fitted on {WIDTH}"),
        (batch([1], [0], [1], width=0), "width is 0"),
        (pb.ProjectBatchRequest(rows=wire.pack_rows(points(1)), sparse_rows={}), "set one of them"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_matrix_is_refused_with_its_cause(stub, sent, cause):
    error = refusal(stub.ProjectBatch, sent)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert cause in error.details()


def test_empty_rows_count_towards_the_limit(stub):
    assert refusal(stub.ProjectBatch, batch([], [], np.zeros(20_000))).code() == StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("settings", [{}, {"pca": 5}], ids=str)
def test_named_cells_get_the_answers_of_the_model_in_process(store, start, settings):
    genes = pd.DataFrame(index=[f"gene {number}" for number in range(60)])
    cells = AnnData(counts(400, 60, 0.3), var=genes)
    model = eigenfold.fit(cells[:300].copy(), store, n_components=3, **settings)
    with Client(start().address) as client:
        for new in cells[300:].copy(), cells[300:, 58::-1].copy():
            found, expected = client.project(new), model.project(new)
            np.testing.assert_allclose(found.coordinates, expected.coordinates, atol=1e-5)
            assert found.coverage == expected.coverage
