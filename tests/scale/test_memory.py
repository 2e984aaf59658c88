"""The smallest budget that a plan accepts is kept, as the kernel measures it from outside."""

import numpy as np
import pytest
import zarr

import eigenfold
from reference import clusters, noise, rectangle, slow_except
from scale.harness import peak_memory, saved

TALL = (200_000, 384)  # 307 MB: two copies and the interpreter are more than the budget
LAYOUTS = {
    "one shard": {"chunks": (1000, TALL[1]), "shards": TALL},
    "one chunk": {"chunks": TALL},
    "tiny chunks": {"chunks": (100, TALL[1])},
    "split columns": {"chunks": (TALL[0], 8)},
}
FLAG_OF = {"n_neighbors": "neighbors", "n_components": "components"}


def assert_fit_keeps_least_budget(data, store, env=None, **settings):
    least = eigenfold.plan(data, store, **settings).least_memory_bytes
    flags = [f"--{FLAG_OF.get(name, name)}={value}" for name, value in settings.items()]
    assert peak_memory("fit", data, store, "--memory", least, *flags, env=env) <= least
    return least


@pytest.fixture(scope="module")
def tall():
    return np.tile(noise(TALL[0], 24), TALL[1] // 24)


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "one chunk"))
def test_memory_does_not_follow_the_chunking(layout, tall, tmp_path, store):
    data = saved(tall, tmp_path / "rows.zarr", **LAYOUTS[layout])
    assert assert_fit_keeps_least_budget(data, store, method="pca", n_components=2) < 2 * tall.nbytes
    assert peak_memory("project", store, data, tmp_path / "out", "--memory", "600MB") <= 600e6
    projected = zarr.open_group(tmp_path / "out", mode="r")["coordinates"][:]
    np.testing.assert_allclose(
        projected[::997], eigenfold.load(store).project(tall[::997]).coordinates, atol=1e-4
    )


def mostly_copies():
    rows = clusters(20_000, 8)
    return rows[np.random.default_rng(0).integers(len(rows), size=3_000_000)]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        pytest.param(
            lambda: clusters(70_000, 384), {"n_neighbors": 50}, id="50 neighbours", marks=pytest.mark.slow
        ),
        pytest.param(lambda: rectangle(60_000, (1.7, 1.3, 1)), {"n_components": 64}, id="64 components"),
        pytest.param(lambda: clusters(4000, 12_000), {}, id="wide rows", marks=pytest.mark.slow),
        pytest.param(mostly_copies, {}, id="mostly copies", marks=pytest.mark.slow),
    ],
)
def test_a_diffusion_map_keeps_the_least_budget(make, settings, tmp_path, store):
    assert_fit_keeps_least_budget(saved(make(), tmp_path / "rows.zarr"), store, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["isomap", "ltsa", "kernel-pca"])
def test_the_other_methods_keep_the_least_budget(method, tmp_path, store):
    data = saved(rectangle(200_000), tmp_path / "rows.zarr")
    assert_fit_keeps_least_budget(data, store, method=method, n_components=2)


@pytest.mark.slow
def test_the_budget_covers_the_compiler(data, tmp_path, store):
    assert_fit_keeps_least_budget(data, store, env={"NUMBA_CACHE_DIR": str(tmp_path / "compiled")})
    assert list((tmp_path / "compiled").rglob("*.nbc"))


def test_projecting_many_narrow_rows_keeps_the_budget(rows, tmp_path, store):
    eigenfold.fit(rows[:300, :2], store, n_components=64)
    data = saved(np.tile(rows[:, :2], (30, 1)), tmp_path / "rows.zarr", chunks=(30 * len(rows), 2))
    assert peak_memory("project", store, data, tmp_path / "out", "--memory", "600MB") <= 600e6
