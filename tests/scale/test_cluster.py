"""Fitting and projecting on a scheduler with four worker processes."""

import shutil
import signal

import dask.array
import numpy as np
import psutil
import pytest
import zarr
from scipy import sparse

import eigenfold
from eigenfold_core.errors import InputError, ResourceError
from eigenfold_core.location import locate
from reference import assert_solved, recall, relative_rms, roll
from s3_server import HOST, s3_server
from scale.dask_cluster import DaskCluster
from scale.faults import at_message
from scale.harness import (
    FLAGS,
    SETTINGS,
    STAGES,
    assert_same_model,
    assert_tidy,
    command,
    eventually,
    resumed,
    saved,
    with_fault,
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    env = s3_server().environment() if shutil.which("weed") else {}
    with DaskCluster(tmp_path_factory.mktemp("cluster"), env) as cluster:
        yield cluster


@pytest.fixture
def cluster(servers):
    servers.scale(4)
    return servers


@pytest.fixture(scope="module")
def on_cluster(servers, data):
    servers.scale(4)
    return eigenfold.fit(data, **SETTINGS, scheduler=servers.address)


def tasks_done(cluster):
    """Once the workers are idle: the tasks of a fit that failed may still be running."""
    eventually(lambda: not any(cluster.client.processing().values()))
    eventually(
        lambda: not any(cluster.client.run(lambda dask_worker: dask_worker.state.executing_count).values())
    )
    return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_four_workers_give_the_embedding_of_one_machine(on_cluster, undisturbed):
    assert relative_rms(on_cluster.embedding, undisturbed.embedding) < undisturbed.settings.tolerance


def test_four_workers_solve_the_problem(on_cluster, rows):
    assert recall(rows, on_cluster.neighbors()[0]) >= 0.98
    assert_solved(on_cluster)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "isomap"},
        {"method": "ltsa", "landmarks": 2000},
        {"method": "kernel-pca", "landmarks": 500},
        {"clusters": 2, "pca": 3},
    ],
    ids=str,
)
def test_the_other_methods_give_the_embedding_of_one_machine(cluster, settings):
    rows = sparse.csr_array(roll(9000))
    there, here = (
        eigenfold.fit(rows, n_components=2, scheduler=at, **settings) for at in (cluster.address, None)
    )
    assert relative_rms(there.embedding, here.embedding) < 0.01


def test_the_cluster_listens_on_loopback_only(cluster):
    processes = [psutil.Process(process.pid) for process in (cluster.scheduler, *cluster.workers)]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {HOST}


@pytest.mark.parametrize(
    "kind", [np.asarray, lambda rows: dask.array.from_array(rows, (5000, 5))], ids=["numpy", "dask"]
)
def test_an_active_client_is_used_for_arrays(kind, cluster, rows, store, on_cluster):
    before = tasks_done(cluster)
    with cluster.client.as_current():
        model = eigenfold.fit(kind(rows), store, **SETTINGS)
    assert all(count > before[worker] for worker, count in tasks_done(cluster).items())
    assert_same_model(model, on_cluster, rows)
    assert_tidy(store)


def test_workers_need_to_share_only_s3(cluster, s3, rows, on_cluster):
    data = saved(rows, f"{s3}/rows.zarr", chunks=(1000, 12))
    model = eigenfold.fit(data, f"{s3}/store", **SETTINGS, scheduler=cluster.address)
    assert_same_model(model, on_cluster, rows)
    assert_tidy(f"{s3}/store")


def test_pca_on_the_cluster_is_that_of_one_machine(cluster, data):
    here = eigenfold.fit(data, method="pca", n_components=3)
    there = eigenfold.fit(data, method="pca", n_components=3, scheduler=cluster.address)
    assert relative_rms(there.embedding, here.embedding) < 1e-5


def test_a_refit_on_the_cluster_keeps_the_coordinates(cluster, rows, store, undisturbed, undisturbed_store):
    shutil.copytree(undisturbed_store, store)
    model = eigenfold.refit(store, rows[200:], scheduler=cluster.address)
    assert relative_rms(model.embedding, undisturbed.embedding[200:]) < 0.1


def test_project_on_the_cluster(cluster, data, rows, tmp_path, undisturbed, undisturbed_store):
    done = command("project", undisturbed_store, data, tmp_path / "out", "--scheduler", cluster.address)
    assert done.returncode == 0, done.stderr
    found = zarr.open_group(tmp_path / "out", mode="r")["coordinates"][:]
    np.testing.assert_allclose(found, undisturbed.project(rows).coordinates, atol=1e-6)


def test_an_error_in_a_task_reaches_the_caller_as_it_is(cluster, rows, tmp_path, store):
    data = saved(rows, tmp_path / "rows.zarr", chunks=(1000, 12))
    locate(data).remove("c/7/0")
    with pytest.raises(InputError, match=r"^the chunk at row 7000"):
        eigenfold.fit(data, store, scheduler=cluster.address)


@pytest.mark.parametrize("what", ["input", "store", "scratch"])
def test_a_path_that_workers_do_not_share_is_found_first(what, cluster, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {name: str(tmp_path / name) for name in ("input", "store", "scratch")}
    paths[what] = f"/proc/self/cwd/{what}"  # another folder in every process
    before = tasks_done(cluster)
    with pytest.raises(ResourceError, match=rf"^worker tcp://.*(not share|not read).*/proc/self/cwd/{what}"):
        eigenfold.fit(
            saved(rows, paths["input"]), paths["store"], scratch=paths["scratch"], scheduler=cluster.address
        )
    assert tasks_done(cluster) == before


@pytest.mark.parametrize("stage", ["scan", *STAGES, "write"])
def test_a_killed_worker_changes_nothing(stage, cluster, data, rows, tmp_path, store, on_cluster):
    # The scan stores nothing, so there the worker dies on opening a chunk.
    moment, folder = ("open", f"{data}/c") if stage == "scan" else ("os.rename", str(store))
    victim = str(tmp_path / "victim")

    def die_if_first():
        import os
        import sys

        def hook(event, arguments):
            if event == moment and str(arguments[0]).startswith(folder):
                try:
                    os.mkdir(victim)  # noqa: PTH102
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    with at_message(f"{stage}: started", lambda: cluster.client.run(die_if_first)):
        model = eigenfold.fit(data, store, **SETTINGS, scheduler=cluster.address)
    assert [worker.poll() for worker in cluster.workers].count(-signal.SIGKILL) == 1
    assert_same_model(model, on_cluster, rows)
    assert_tidy(store)


def test_a_killed_driver_resumes_on_the_cluster(cluster, data, rows, store, on_cluster, caplog):
    flags = (*FLAGS, "--scheduler", cluster.address)
    assert with_fault("kill", "pass ", "fit", data, store, *flags).returncode == -signal.SIGKILL
    model = eigenfold.fit(data, store, **SETTINGS, scheduler=cluster.address)
    assert resumed(caplog) == STAGES[:3]
    assert_same_model(model, on_cluster, rows)
