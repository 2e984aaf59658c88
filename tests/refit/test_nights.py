"""Scheduled re-fits, and a live server that follows them."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import eigenfold
from eigenfold_core.store import Store
from eigenfold_service.v1.embedder_pb2 import ProjectRequest
from reference import noise
from refit.helpers import current, moved, nights, quick_versions, save, sheet
from service.harness import ServeCommand, eventually, stub_for

PROBES = sheet(100, seed=7)
CORRUPT_NIGHT, OTHER_NIGHT = 3, 5


@contextmanager
def load_on(address, callers=3):
    """Gives the answers so far as (probe, version, coordinates). The bare stub never retries."""
    answers, done = [], threading.Event()

    def call(stub):
        while not done.wait(0.002):
            probe = len(answers) % len(PROBES)
            reply = stub.Project(ProjectRequest(point=PROBES[probe]), timeout=120)
            answers.append((probe, reply.version, list(reply.coordinates)))

    with stub_for(address) as stub, ThreadPoolExecutor(callers) as pool:
        calling = [pool.submit(call, stub) for _ in range(callers)]
        try:
            yield answers
        finally:
            done.set()
            for caller in calling:
                caller.result()  # raises if any request failed


def test_seven_nights_under_load(store, tmp_path, cli, monkeypatch):
    monkeypatch.delenv("EIGENFOLD_TOKEN", raising=False)
    path = save(tmp_path / "rows.zarr", rows := sheet(5000))
    promoted, codes = [eigenfold.fit(path, store, n_components=5).version], []

    with ServeCommand(store) as server, load_on(server.ready().address) as answers:

        def wait_until_served(version):
            start = len(answers)
            eventually(lambda: sum(answer[1] == version for answer in answers[start:]) >= len(PROBES))

        wait_until_served(promoted[0])
        for night, tonight in zip(range(1, 8), nights(rows), strict=False):
            save(path, noise(5000, 6) if night == OTHER_NIGHT else tonight)
            if night == CORRUPT_NIGHT:
                (path / "c/2/0").write_bytes((path / "c/2/0").read_bytes()[:5000])
            codes.append(cli("refit", store).code)
            if codes[-1] == 0:
                promoted.append(current(store))
            wait_until_served(promoted[-1])
        assert cli("rollback", store).code == 0
        wait_until_served(promoted[-2])

    assert codes == [0, 0, 1, 0, 3, 0, 0]
    assert {version for _, version, _ in answers} == set(promoted) and len(set(promoted)) == 6
    assert len(Store(store).names()) == 7  # the other distribution's is kept
    expected = {version: eigenfold.load(store, version).project(PROBES).coordinates for version in promoted}
    np.testing.assert_allclose([a[2] for a in answers], [expected[v][p] for p, v, _ in answers], atol=1e-5)
    for coordinates in expected.values():
        first = expected[promoted[0]]
        assert min(np.corrcoef(a, b)[0, 1] for a, b in zip(coordinates.T, first.T, strict=True)) > 0.99
        assert moved(coordinates, first) < 0.06


def test_every_outlasts_bad_nights_and_prunes(store, tmp_path):
    path, log = tmp_path / "rows.zarr", tmp_path / "log"
    first = eigenfold.fit(save(path, sheet(50)), store, method="pca", n_components=2).version
    command = [sys.executable, "-m", "eigenfold", "refit", store, "--every", "1s", "--keep", "0"]

    def until(words):
        deadline = time.monotonic() + 300
        while words not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            until("unchanged")
            save(path, np.full((50, 6), np.nan))
            until("hold NaN")
            save(path, sheet(50)[:, :5])
            until("held back")
            save(path, sheet(60))
            until(f"deleted {first}")
        finally:
            process.terminate()
    assert Store(store).names() == [current(store)] and eigenfold.load(store).report.rows == 60


@pytest.mark.parametrize("every", ["24", "h", "", "0s", "-1h", "5ms", "daily", "1e400s", "3 parsecs"])
def test_every_refuses_what_is_no_interval(store, cli, every):
    result = cli("refit", store, "--every", every)
    assert result.code == 1 and "such as 30m or 24h" in result.err


def test_every_stops_at_once_if_it_could_never_work(store, cli):
    quick_versions(store, 1)
    result = cli("refit", store, "--every", "1h")
    assert result.code == 1 and "pass the data" in result.err
