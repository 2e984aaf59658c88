"""Plans and refusals, which come before any work."""

import json
import re
import shutil

import dask.array
import numpy as np
import pytest
import zarr

import eigenfold
from eigenfold_core.errors import ResourceError
from eigenfold_core.location import Folder
from eigenfold_workers.execution import budget, session
from eigenfold_workers.execution.budget import machine_memory
from reference import clusters
from scale.harness import command


def declared(path, shape, **layout):
    """An array without chunks: whatever reads it fails."""
    zarr.create_array(path, shape=shape, dtype="f4", **{"chunks": (1000, shape[1])} | layout)
    return path


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(session, "machine_memory", lambda: 64 * 10**9)


def test_a_plan_reads_no_rows_and_writes_nothing(tmp_path, store):
    done = command(
        "fit", declared(tmp_path / "x", (100_000, 64)), store, "--plan", "--json", "--memory", "1GB"
    )
    plan = json.loads(done.stdout)
    assert (plan["rows"], plan["features"], plan["memory_bytes"]) == (100_000, 64, 10**9)
    assert plan["scratch_bytes"] > 100_000 * 64 * 4
    assert not store.exists()


DEMANDS = {
    "plain": lambda path: (declared(path, (100_000, 64)), {}),
    "neighbours": lambda path: (declared(path, (200_000, 8)), {"n_neighbors": 200}),
    "landmarks": lambda path: (declared(path, (500_000, 256)), {"landmarks": "all"}),
    "covariance": lambda path: (declared(path, (10_000, 6000)), {"method": "pca"}),
    "blosc": lambda path: (
        declared(path, (200_000, 384), chunks=(200_000, 384), compressors=zarr.codecs.BloscCodec()),
        {},
    ),
    "dask": lambda _: (dask.array.zeros((200_000, 384), chunks=(50_000, 384), dtype="f4"), {"workers": 8}),
}


@pytest.mark.parametrize("demand", DEMANDS)
def test_a_refusal_names_memory_that_is_then_accepted(demand, tmp_path, store, large_machine):
    data, settings = DEMANDS[demand](tmp_path / "x")
    with pytest.raises(ResourceError, match="raise --memory") as raised:
        eigenfold.fit(data, store, memory="100MB", **settings)
    assert not store.exists()
    plan = eigenfold.plan(data, store, memory=re.search(r"needs (\S+)", str(raised.value))[1], **settings)
    assert plan.least_memory_bytes == plan.memory_bytes
    with pytest.raises(ResourceError):
        eigenfold.plan(data, store, memory=plan.memory_bytes - 10**8, **settings)


@pytest.mark.parametrize(("machine", "default"), [(8e9, 4e9), (8e8, 6e8)])
def test_the_default_is_half_the_machine_or_what_the_job_needs(machine, default, rows, monkeypatch):
    monkeypatch.setattr(session, "machine_memory", lambda: int(machine))
    assert eigenfold.plan(rows).memory_bytes == default


def test_a_machine_that_is_too_small_is_refused_whatever_the_budget(rows, monkeypatch):
    monkeypatch.setattr(session, "machine_memory", lambda: 3 * 10**8)
    with pytest.raises(ResourceError, match="this machine has 300MB"):
        eigenfold.plan(rows, memory="8GB")


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000000"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "1000000"}),
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_limits_the_machine(line, files, tmp_path):
    for name, text in {"groups": line, **files}.items():
        Folder(tmp_path).write(name, text.encode())
    assert machine_memory(tmp_path / "groups", tmp_path) == 1_000_000


def test_a_disk_that_cannot_suffice_is_refused_with_the_figure(tmp_path, store, monkeypatch):
    data, usage = declared(tmp_path / "x", (1_000_000, 64)), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**8))
    with pytest.raises(ResourceError, match="which has 100MB free") as raised:
        eigenfold.fit(data, store)
    assert not store.exists()
    needed = float(re.search(r"needs ([\d.]+)GB", str(raised.value))[1])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=round(needed * 1e9)))
    assert eigenfold.plan(data, store).rows == 1_000_000


@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (8, {}),
        (256, {}),
        (24, {"landmarks": 9000}),
        (24, {"n_neighbors": 50, "landmarks": 2000}),
        (24, {"solver": "lanczos"}),
        (24, {"method": "pca"}),
    ],
    ids=str,
)
def test_the_plan_bounds_scratch_and_store(features, settings, store, monkeypatch):
    monkeypatch.setattr(budget, "_KEPT_SHARE", 1e-9)  # as on a cluster, all goes through scratch
    rows, settings, peaks, clear = clusters(12_000, features), settings | {"workers": 2}, [], Folder.clear

    def measure_and_clear(folder, prefix=""):  # scratch shrinks in no other way
        peaks.append(sum(Folder(store).sizes("scratch").values()))
        clear(folder, prefix)

    monkeypatch.setattr(Folder, "clear", measure_and_clear)
    plan = eigenfold.plan(rows, store, **settings)
    eigenfold.fit(rows, store, **settings)
    used = np.array([max(peaks), sum(Folder(store).sizes().values())])
    shares = used / [plan.scratch_bytes, plan.store_bytes]
    assert np.all((shares > 1 / 3) & (shares <= 1)), shares
