"""A store on S3, played by a small server that shows a folder as a bucket."""

import shutil
import stat
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import psutil
import pytest
from grpc import StatusCode

from eigenfold_core.errors import ResourceError
from eigenfold_service import mirror
from eigenfold_service.client import Client, ServiceError
from service.harness import PATIENCE, ServeCommand, eventually, metric, points, publish, write_axes

URL, ROWS = "s3://bucket/store", points(6)


class ReadOnlyS3(BaseHTTPRequestHandler):
    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        bucket.requests.append(url.path)
        if not bucket.answering.is_set():
            bucket.holding.set()
            bucket.answering.wait(PATIENCE)
        file = bucket.root / url.path.removeprefix("/bucket/")
        if bucket.down:
            self.answer(503, b"")
        elif url.query:
            self.answer(200, self.listing(dict(parse_qsl(url.query))).encode())
        elif not file.is_file():
            self.answer(404, b"")
        elif span := self.headers["Range"]:
            data, (first, last) = file.read_bytes(), map(int, span.removeprefix("bytes=").split("-"))
            self.answer(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
        else:
            self.answer(200, file.read_bytes())

    def listing(self, query):
        root = self.server.root
        items = [
            f"<Contents><Key>{path.relative_to(root)}</Key><Size>{path.stat().st_size}</Size>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for path in (root / query["prefix"]).rglob("[!.]*")
            if path.is_file()
        ]
        return f"<ListBucketResult>{''.join(items)}</ListBucketResult>"

    def answer(self, status, body, headers=None):
        self.send_response_only(status)
        always = {"Content-Length": len(body), "ETag": '"0"', "Last-Modified": self.date_time_string()}
        for header in (always | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def bucket(store, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ReadOnlyS3) as bucket:
        bucket.root, bucket.requests, bucket.down, bucket.answering = (
            store.parent,
            [],
            False,
            threading.Event(),
        )
        bucket.holding = threading.Event()
        bucket.answering.set()
        environment = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{bucket.server_port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
            "EIGENFOLD_OUTAGE_SECONDS": "0",
        }
        for variable in environment.items():
            monkeypatch.setenv(*variable)
        threading.Thread(target=bucket.serve_forever, args=(0.02,), daemon=True).start()
        yield bucket
        bucket.answering.set()
        bucket.shutdown()


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def copies(cache):
    return {folder.name for folder in cache.glob("*/*")}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_processes_map_one_private_copy_which_goes_with_the_server(bucket, version, cache, monkeypatch):
    monkeypatch.setenv("EIGENFOLD_OUTAGE_SECONDS", str(10 * PATIENCE))
    with ServeCommand(URL, "--processes", "2", "--cache-dir", str(cache)) as server:
        with Client(server.ready().address) as client:
            version.check(client.project(ROWS), ROWS)
        assert sum(path.endswith("axes/c/0/0") for path in bucket.requests) == 1
        first, second = (
            {region.path for region in child.memory_maps() if region.path.startswith(str(cache))}
            for child in psutil.Process(server.process.pid).children()
        )
        assert first == second != set()
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in cache.iterdir()] == [0o700]

        bucket.down, asked = True, len(bucket.requests)  # reads stuck in retries must not hold up the exit
        eventually(lambda: len(bucket.requests) > asked + 2)
        assert server.stop() == 0
    assert not server.events("process killed")
    assert list(cache.iterdir()) == []


def test_copies_are_made_in_pieces_and_deleted_once_unused(bucket, store, version, start, cache, monkeypatch):
    monkeypatch.setattr(mirror, "_READ_BYTES", 250)
    server, versions = start(URL, cache_dir=cache, cached_versions=1), [version]
    for seed in range(1, 4):
        versions.append(publish(store, seed))
        eventually(lambda: metric(server, "model_info", version=versions[-1].name))
    eventually(lambda: copies(cache) == {versions[-2].name, versions[-1].name})
    with Client(server.address) as client:
        version.check(client.project(ROWS, version.name), ROWS)


def test_a_damaged_download_is_not_kept(bucket, store, version, start, cache):
    server = start(URL, cache_dir=cache)
    damaged = publish(store, seed=1, damaged=True)
    eventually(lambda: metric(server, "stale_processes"))
    write_axes(store, damaged.name, damaged.axes)
    eventually(lambda: metric(server, "model_info", version=damaged.name))


def test_serving_outlasts_an_outage(bucket, store, version, start):
    current = publish(store, seed=1)
    server = start(URL)
    with Client(server.address) as client:
        bucket.answering.clear()
        assert bucket.holding.wait(PATIENCE)
        current.check(client.project(ROWS), ROWS)

        bucket.down = True
        bucket.answering.set()
        eventually(lambda: metric(server, "stale_processes"))
        current.check(client.project(ROWS), ROWS)
        with pytest.raises(ServiceError, match="cannot read that version") as caught:
            client.project(ROWS, version.name)
        assert caught.value.code == StatusCode.UNAVAILABLE
        assert "bucket" not in str(caught.value)

        bucket.down = False
        eventually(lambda: metric(server, "stale_processes") == 0)
        version.check(client.project(ROWS, version.name), ROWS)


def test_a_cache_folder_that_cannot_be_made_is_named(bucket, start, tmp_path):
    with pytest.raises(ResourceError, match="--cache-dir"):
        start(URL, cache_dir=tmp_path / "absent")


def test_a_cache_folder_that_was_cleaned_away_is_not_blamed_on_the_version(
    bucket, store, version, start, cache, caplog
):
    server = start(URL, cache_dir=cache)
    shutil.rmtree(cache)
    publish(store, seed=1)
    eventually(lambda: metric(server, "stale_processes"))
    first = next(record for record in caplog.records if record.levelname == "WARNING")
    assert "--cache-dir" in first.fields["cause"]
