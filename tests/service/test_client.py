"""The blocking and the asyncio client, held to one contract."""

import asyncio
import itertools
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import numpy as np
import pytest
from grpc import StatusCode

from eigenfold_core.errors import InputError, MissingError, ResourceError
from eigenfold_service import connection, embedder
from eigenfold_service.client import AsyncClient, Client, ServiceError
from eigenfold_service.errors import status_of
from eigenfold_service.server import serving
from s3_server import free_ports
from service.harness import COMPONENTS, PATIENCE, WIDTH, eventually, metric, points, publish


class BlockingAsyncClient:
    """`AsyncClient` behind the interface of `Client`."""

    def __init__(self, *arguments, **options):
        async def connect():
            return AsyncClient(*arguments, **options)

        self._runner = asyncio.Runner()
        self._client = self._runner.run(connect())

    def model(self, *arguments):
        return self._runner.run(self._client.model(*arguments))

    def project(self, *arguments):
        return self._runner.run(self._client.project(*arguments))

    def reconstruct(self, *arguments):
        return self._runner.run(self._client.reconstruct(*arguments))

    def stream(self, *arguments):
        results, run = self._client.stream(*arguments), self._runner.get_loop().run_until_complete
        try:
            while result := run(anext(results, None)):
                yield result
        finally:
            run(results.aclose())

    def close(self):
        self._runner.run(self._client.close())
        self._runner.close()


@pytest.fixture(params=[Client, BlockingAsyncClient])
def connect(request):
    return lambda *arguments, **options: closing(request.param(*arguments, **options))


@pytest.fixture
def client(server, connect):
    with connect(server.address) as client:
        yield client


@pytest.mark.parametrize(
    "rows",
    [
        points(1)[0],
        points(3).tolist(),
        points(0),
        np.asfortranarray(points(9)),
        points(20)[::2].astype(">f4"),
        points(9).astype(np.float16),
        np.arange(2 * WIDTH, dtype=np.uint8).reshape(2, -1),
    ],
    ids=["point", "lists", "empty", "fortran", "big-endian", "float16", "uint8"],
)
def test_any_layout_gives_the_same_answer(client, version, rows):
    result = client.project(rows)
    version.check(result, rows)
    assert result.ok.all()
    assert result.coordinates.flags.writeable


def test_float64_keeps_its_digits(store, start, connect):
    version = publish(store, shift=1e9)
    rows = 1e9 + points(20).astype(np.float64)
    with connect(start().address) as client:
        version.check(client.project(rows), rows)
        version.check(*client.stream([rows]), rows)
        assert not np.allclose(
            client.project(rows.astype(np.float32)).coordinates, version.answer(rows), atol=0.1
        )


@pytest.mark.parametrize("limits", [{}, {"max_rows": 70}, {"max_message": "64KiB"}])
def test_input_past_the_limits_is_split_and_keeps_its_order(store, start, connect, limits):
    version = publish(store, width=384)
    rows = points(6000, width=384)
    with connect(start(**limits).address) as client:
        version.check(client.project(rows), rows)


@pytest.mark.parametrize("limits", [{"max_rows": 70}, {"max_message": "2KiB"}])
def test_coordinates_past_the_limits_are_split_and_keep_their_order(version, start, connect, limits):
    coordinates = points(200, width=COMPONENTS)
    with connect(start(allow_reconstruct=True, **limits).address) as client:
        np.testing.assert_allclose(client.reconstruct(coordinates), coordinates @ version.axes.T, atol=1e-6)


def test_a_client_learns_the_lower_limits_of_a_restarted_server(store, version, connect):
    rows = points(100)
    with ExitStack() as first:
        address = first.enter_context(serving(store, listen=str(*free_ports(1)))).address
        with connect(address) as client:
            version.check(client.project(rows), rows)
            first.close()
            with serving(store, listen=address, max_rows=10):
                with pytest.raises(ResourceError, match="at most 10"):
                    client.project(rows)
                version.check(client.project(rows), rows)


def test_a_missing_token_is_answered_with_the_keyword_for_it(version, start, connect, monkeypatch):
    monkeypatch.setenv("EIGENFOLD_TOKEN", "a" * 32)
    with connect(start().address, token="") as client, pytest.raises(ServiceError, match="token="):
        client.model()


def test_a_swap_in_the_middle_of_a_large_input_does_not_mix_versions(
    store, version, start, connect, monkeypatch
):
    server, pack, calls = start(max_rows=10), connection.batch_request, itertools.count()

    def pack_and_swap(*arguments):
        if next(calls) == 6:
            newer = publish(store, seed=1)
            eventually(lambda: metric(server, "model_info", version=newer.name))
        return pack(*arguments)

    monkeypatch.setattr(connection, "batch_request", pack_and_swap)
    with connect(server.address) as client:
        version.check(client.project(points(200)), points(200))
        assert client.model().version != version.name


def test_a_version_can_be_pinned(store, version, client):
    newer, rows = publish(store, seed=1), points(3)
    newer.check(client.project(rows, newer.name), rows)
    version.check(client.project(rows, version.name), rows)
    version.check(*client.stream([rows], version.name), rows)
    model = client.model(version.name)
    assert (model.n_features, model.n_components, model.eigenvalues) == (WIDTH, COMPONENTS, [3, 2, 1])


def test_errors_are_those_of_a_projection_in_process(client):
    with pytest.raises(InputError, match=r"^points have 5 features but the model was fitted on 12; [^\n]*$"):
        client.project(points(4, width=5))
    with pytest.raises(InputError, match="pass floats or integers"):
        client.project([["a"] * WIDTH])
    with pytest.raises(MissingError, match="'v9' is not served"):
        client.project(points(1), "v9")


def test_an_absent_server_is_named_in_one_line(connect):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with connect(address) as client, pytest.raises(ServiceError, match="server is running") as caught:
            client.project(points(1))
    assert caught.value.code == StatusCode.UNAVAILABLE
    assert address in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_timeout_is_reported(version, start, gate, connect):
    with (
        connect(start().address, timeout=0.3) as client,
        pytest.raises(ServiceError, match="raise the client's"),
    ):
        client.project(points(100))


def test_a_refusal_for_overload_is_retried_even_for_a_large_request(store, start, gate, connect, monkeypatch):
    version, rows = publish(store, width=384), points(1000, width=384)
    server = start(max_queue=1)

    def project():
        with connect(server.address) as client:
            return client.project(rows)

    def refuse_once_there_is_room(*failure):
        """The client's retries last little more than a second, which the first call might outlast."""
        gate.opened.set()
        wait([first], PATIENCE)
        return status_of(*failure)

    monkeypatch.setattr(embedder, "status_of", refuse_once_there_is_room)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(project)
        eventually(lambda: gate.held)
        second = pool.submit(project)
        version.check(first.result(), rows)
        version.check(second.result(), rows)
    assert metric(server, "requests_total", code="RESOURCE_EXHAUSTED") == 1


def test_a_stream_answers_each_item_in_order(client, version):
    items = [*points(300), points(50, seed=2), points(0), *points(5).astype(np.float64)]
    for result, item in zip(client.stream(items), items, strict=True):
        version.check(result, item)


@pytest.mark.parametrize(("last", "cause"), [(points(1, width=2), "2 features"), ("text", "pass floats")])
def test_a_stream_raises_at_a_bad_item_after_answering_those_before(client, version, last, cause):
    results = client.stream([*points(20), last])
    for point in points(20):
        version.check(next(results), point)
    with pytest.raises(InputError, match=cause):
        next(results)


def test_leaving_an_endless_stream_ends_it_on_the_server(server, client):
    with closing(client.stream(itertools.repeat(points(1)))) as results:
        next(results)
        assert metric(server, "open_streams") == 1
    eventually(lambda: metric(server, "open_streams") == 0)


def test_an_asynchronous_source_may_wait_for_each_answer(server, version):
    async def converse():
        turn = asyncio.Semaphore(1)

        async def source():
            for point in points(5):
                await turn.acquire()
                yield point

        async with AsyncClient(server.address) as client:
            return [turn.release() or result async for result in client.stream(source())]

    for result, point in zip(asyncio.run(converse()), points(5), strict=True):
        version.check(result, point)


def test_importing_a_client_loads_neither_dask_nor_numba():
    script = "import sys; from eigenfold import AsyncClient, Client; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "grpc" in modules
    assert not modules & {"dask", "distributed", "numba", "zarr", "scipy"}
