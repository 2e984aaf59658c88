"""Clusters that cannot do the job, clusters that vanish, and TLS."""

import os
import re
import shutil
from pathlib import Path

import dask
import distributed
import pytest

import eigenfold
import eigenfold_workers
from eigenfold_core.errors import ResourceError
from s3_server import HOST, free_ports
from scale.dask_cluster import DaskCluster
from scale.faults import at_message
from scale.harness import assert_same_model, assert_tidy, command, resumed


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(servers):
    """A scheduler without workers."""
    servers.stop_workers()
    return servers


@pytest.fixture
def few(rows):
    return rows[:1000]


def without(package, folder):
    """The environment of a process in which the package is not installed."""
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    return first_on_path(folder)


def with_other_code(folder):
    copy = shutil.copytree(Path(eigenfold_workers.__file__).parent, folder / "eigenfold_workers")
    (copy / "newer.py").write_text("NEWER = True\n")
    return first_on_path(folder)


def first_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_no_scheduler_is_an_error(few):
    address = f"tcp://{HOST}:{free_ports(1)[0]}"
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}),
        pytest.raises(ResourceError, match=f"cannot reach the Dask scheduler at {address}"),
    ):
        eigenfold.fit(few, scheduler=address)


def test_no_workers_is_an_error(cluster, few):
    with (
        dask.config.set({"eigenfold.no-workers-timeout": "0.3s"}),
        pytest.raises(ResourceError, match="no workers"),
    ):
        eigenfold.fit(few, scheduler=cluster.address)


def test_losing_every_worker_is_an_error_and_one_machine_can_go_on(cluster, few, store, caplog):
    cluster.scale(1)
    with (
        dask.config.set({"eigenfold.no-workers-timeout": "0.3s"}),
        pytest.raises(ResourceError, match="no workers"),
        at_message("kernel: started", cluster.stop_workers),
    ):
        eigenfold.fit(few, store, scheduler=cluster.address)
    eigenfold.fit(few, store, memory="4GB", workers=1)
    assert resumed(caplog) == ("cells", "graph")
    assert_tidy(store)


def test_losing_the_scheduler_is_an_error(few, tmp_path, store):
    with DaskCluster(tmp_path) as cluster, dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        cluster.scale(1)
        with (
            pytest.raises(ResourceError, match="lost the Dask scheduler"),
            at_message("kernel: started", cluster.scheduler.kill),
        ):
            eigenfold.fit(few, store, scheduler=cluster.address)
    assert list(store.glob("scratch/*/lists-*"))


@pytest.mark.parametrize("package", ["eigenfold_workers", "zarr"])
def test_a_package_that_a_worker_lacks_is_found_first(package, cluster, data, tmp_path, store):
    cluster.scale(1, without(package, tmp_path))
    with pytest.raises(ResourceError, match=rf"^worker tcp://\S+ cannot import {package}"):
        eigenfold.fit(data, store, scheduler=cluster.address)
    assert not store.exists()


def test_a_scheduler_without_eigenfold_is_found_first(few, tmp_path):
    with DaskCluster(tmp_path, scheduler_env=without("eigenfold_workers", tmp_path)) as cluster:
        cluster.scale(1)
        with pytest.raises(ResourceError, match=r"^the scheduler cannot import eigenfold_workers"):
            eigenfold.fit(few, scheduler=cluster.address)


def test_a_worker_with_other_code_is_found_first(cluster, few, tmp_path):
    cluster.scale(1, with_other_code(tmp_path))
    with pytest.raises(ResourceError, match="another version of eigenfold"):
        eigenfold.fit(few, scheduler=cluster.address)


def test_a_worker_with_other_code_cannot_join_later(cluster, few, tmp_path):
    def upgrade():
        cluster.stop_workers()
        cluster.scale(1, with_other_code(tmp_path))

    cluster.scale(1)
    with (
        pytest.raises(ResourceError, match="another version of eigenfold"),
        at_message("cells: started", upgrade),
    ):
        eigenfold.fit(few, scheduler=cluster.address)


def test_small_workers_are_refused_with_a_limit_that_suffices(cluster, few):
    cluster.scale(1, memory="400MB")
    with pytest.raises(ResourceError, match="memory per worker") as raised:
        eigenfold.fit(few, scheduler=cluster.address)
    cluster.stop_workers()
    cluster.scale(1, memory=re.search(r"needs (\S+)", str(raised.value))[1])
    assert_same_model(eigenfold.fit(few, scheduler=cluster.address), eigenfold.fit(few, workers=1), few)


def test_tls_settings_are_honoured(data, tmp_path, store, monkeypatch):
    security = distributed.Security.temporary()
    (tmp_path / "cert.pem").write_text(security.tls_client_cert)
    (tmp_path / "key.pem").write_text(security.tls_client_key)
    env = {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}
    env["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"] = str(tmp_path / "cert.pem")
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        for part in ("cert", "key"):
            env[f"DASK_DISTRIBUTED__COMM__TLS__{role}__{part.upper()}"] = str(tmp_path / f"{part}.pem")
    tls = dask.config.collect_env(env)["distributed"]["comm"]["tls"]
    with dask.config.set(
        {"distributed.comm.tls": dask.config.merge(dask.config.get("distributed.comm.tls"), tls)}
    ):
        cluster = DaskCluster(tmp_path, env, protocol="tls")
    with cluster:
        cluster.scale(1)
        with pytest.raises(ResourceError, match="TLS settings"):
            eigenfold.fit(data, store, scheduler=cluster.address)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        done = command(
            "fit", data, store, "--method", "pca", "--components", 2, "--scheduler", cluster.address
        )
        assert done.returncode == 0, done.stderr
        assert sum(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
    assert_tidy(store)
