"""What holds for each method: storing, projecting, re-fitting, serving, and the ways back."""

import subprocess
import sys
import threading
from typing import get_args

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import trustworthiness
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits

import eigenfold
import reference
from eigenfold_core.errors import InputError
from eigenfold_core.projectors import Projector, load_projector
from eigenfold_core.settings import Metric
from eigenfold_core.store import Store
from eigenfold_service.client import ServiceError
from eigenfold_service.server import serving

ROWS, NEW = np.split(reference.s_curve(560), [500])
METHODS = {
    "diffusion": {"clusters": 2},
    "laplacian": {},
    "isomap": {},
    "lle": {},
    "ltsa": {},
    "pca": {},
    "mds": {"metric": "manhattan"},
    "kernel-pca": {},
    "tsne": {"perplexity": 10},
    "umap": {},
}


def fit(method, rows=ROWS, store=None, **settings):
    usual = {"method": method, "n_components": 2, "n_neighbors": 12}
    return eigenfold.fit(rows, store, **usual | METHODS[method] | settings)


@pytest.mark.parametrize("method", reference.slow_except(METHODS, *METHODS.keys() - {"umap"}))
def test_a_stored_model_answers_alike_alone_in_a_batch_and_over_grpc(method, store):
    fit(method, store=store)
    model = eigenfold.load(store)
    singly = np.vstack([model.project(row).coordinates for row in ROWS[::-7]])
    assert reference.relative_rms(singly, model.embedding[::-7]) < 0.01
    mixed = model.project(np.vstack([NEW, 1e6 * NEW, [np.inf, 0, 0]]))
    np.testing.assert_allclose(mixed.coordinates[:60], model.project(NEW).coordinates, atol=1e-6)
    assert np.isfinite(mixed.coordinates[:-1]).all() and mixed.is_novel[60:-1].all() and not mixed.ok[-1]
    assert mixed.is_novel[:60].sum() <= 4 and model.project(ROWS[:0]).coordinates.shape == (0, 2)
    with (
        serving(store, listen="127.0.0.1:0", allow_reconstruct=True) as server,
        eigenfold.Client(server.address) as client,
    ):
        served = client.project(NEW)
        np.testing.assert_allclose(served.coordinates, mixed.coordinates[:60], atol=1e-6)
        np.testing.assert_array_equal(served.clusters, model.project(NEW).clusters)
        np.testing.assert_allclose(
            client.reconstruct(served.coordinates), model.reconstruct(served.coordinates)
        )


QUICK = [method for method in METHODS if method != "umap"]


@pytest.mark.parametrize("method", QUICK)
def test_a_large_batch_gets_the_answers_of_one_thread(method, store):
    model, rows = fit(method, store=store), reference.s_curve(17_000, seed=1)
    rows[[5, 16_999]] = np.nan
    np.testing.assert_equal(
        vars(model.project(rows)), vars(load_projector(Store(store).open()).project(rows))
    )


@pytest.mark.parametrize(("n", "limit", "expected"), [(17_000, 2, 2), (17_000, 1, 1), (5000, 2, 1)])
def test_only_a_large_batch_takes_threads_and_only_those_allowed(n, limit, expected, monkeypatch):
    model, threads, project = fit("pca"), set(), Projector.project
    together = threading.Barrier(expected, timeout=30)

    def watched(projector, rows):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            together.wait()
        return project(projector, rows)

    monkeypatch.setattr(Projector, "project", watched)
    with threadpool_limits(limit, "blas"):
        before = threadpool_info()
        model.project(reference.s_curve(n))
        assert threadpool_info() == before
    assert len(threads) == expected


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("method", ["laplacian", "isomap", "lle", "ltsa", "pca", "mds", "kernel-pca"])
def test_the_global_scale_changes_only_coordinates_in_the_inputs_units(method, scale):
    unit = scale if method in ("isomap", "pca", "mds") else 1
    plain, scaled = fit(method), fit(method, ROWS.astype(float) * scale)
    assert reference.relative_rms(scaled.embedding / unit, plain.embedding) < 0.01
    placed = scaled.project(NEW * scale).coordinates
    assert reference.relative_rms(placed / unit, plain.project(NEW).coordinates) < 0.01


@pytest.mark.parametrize("method", ["isomap", "ltsa", "mds", "kernel-pca"])
def test_shifted_and_shuffled_rows_keep_their_coordinates_and_signs(method):
    order = np.random.default_rng(0).permutation(500)
    moved, plain = (fit(method, rows) for rows in (ROWS[order] + 1.5, ROWS))
    assert reference.relative_rms(moved.embedding, np.asarray(plain.embedding)[order]) < 0.01


@pytest.mark.parametrize("n", [0, 1, 2])
@pytest.mark.parametrize("method", METHODS)
def test_too_few_rows_are_refused_before_anything_is_written(method, n, store):
    with pytest.raises(InputError, match=r"\d rows? (are too few|is too few|of 3 features give at most)"):
        fit(method, ROWS[:n], store)
    assert not store.exists()


@pytest.mark.parametrize("features", [12, 13])
@pytest.mark.parametrize("method", QUICK)
def test_one_row_more_than_the_neighbours_is_enough(method, features):
    rows = reference.noise(13, features)
    model = fit(method, rows)
    assert np.linalg.matrix_rank(np.asarray(model.embedding)) == 2
    assert reference.relative_rms(model.project(rows).coordinates, model.embedding) < 0.02


@pytest.mark.parametrize("method", QUICK)
def test_rows_that_are_mostly_copies_of_five_keep_their_neighbours(method):
    which = np.concatenate([np.arange(500), np.arange(750) % 5])
    model = fit(method, ROWS[which])
    embedding = np.asarray(model.embedding)
    np.testing.assert_allclose(embedding, embedding[which], atol=1e-6)
    assert trustworthiness(ROWS, embedding[:500]) > 0.9
    with pytest.raises(InputError, match="all rows are identical"):
        fit(method, ROWS[[0] * 100])


@pytest.mark.parametrize("method", QUICK)
def test_read_only_rows_work_and_nothing_is_changed(method, store, contents):
    rows = ROWS.astype(np.float32)
    rows.flags.writeable = False
    model, before = fit(method, rows, store, metric="cosine"), contents(store)
    first, writable = model.project(rows).coordinates, rows.copy()
    np.testing.assert_array_equal(model.project(writable).coordinates, first)
    np.testing.assert_array_equal(writable, rows)
    assert contents(store) == before


def test_a_fresh_process_projects_identically_with_every_method_and_metric(tmp_path):
    kinds = {method: {"method": method} for method in QUICK}
    kinds |= {metric: {"method": "kernel-pca", "metric": metric} for metric in get_args(Metric)}
    rows, expected = np.maximum(np.round(reference.clusters(100, 100)), 0), {}
    rows[:, 0] = 1  # so that every row has a direction
    for kind, settings in kinds.items():
        data = cdist(rows, rows) if kind == "precomputed" else rows
        expected[kind] = fit(rows=data, store=tmp_path / kind, **settings).project(rows).coordinates
    np.save(tmp_path / "rows.npy", rows)
    script = """
import sys, eigenfold, numpy
rows = numpy.load("rows.npy")
numpy.savez("found", **{kind: eigenfold.load(kind).project(rows).coordinates for kind in sys.argv[1:]})
"""
    subprocess.run([sys.executable, "-c", script, *kinds], cwd=tmp_path, check=True)
    assert np.isfinite(list(expected.values())).all()
    np.testing.assert_equal(dict(np.load(tmp_path / "found.npz")), expected)


@pytest.mark.parametrize("method", ["isomap", "ltsa", "mds", "kernel-pca"])
def test_a_refit_keeps_the_coordinates(method, store):
    rows = reference.s_curve(3060)
    before = fit(method, rows[:3000], store)
    after = eigenfold.refit(store, rows[60:])
    assert eigenfold.load(store).version == after.version != before.version
    assert reference.relative_rms(after.embedding[:-60], before.embedding[60:]) < 0.05


def test_a_server_does_not_reconstruct_unless_allowed(store):
    fit("pca", store=store)
    with serving(store, listen="127.0.0.1:0") as server, eigenfold.Client(server.address) as client:
        with pytest.raises(ServiceError, match=r"PERMISSION_DENIED.*--allow-reconstruct"):
            client.reconstruct([0, 0])
        with pytest.raises(InputError, match="only a diffusion map"):
            client.project(NEW, t=2)


@pytest.mark.parametrize("t", [0, 2.5, 40])
def test_another_diffusion_time_needs_no_new_fit(t, store):
    model, expected = fit("diffusion", store=store), fit("diffusion", t=t).project(NEW).coordinates
    np.testing.assert_allclose(model.project(NEW, t=t).coordinates, expected, atol=1e-5)
    with serving(store, listen="127.0.0.1:0") as server, eigenfold.Client(server.address) as client:
        np.testing.assert_allclose(client.project(NEW, t=t).coordinates, expected, atol=1e-5)
        np.testing.assert_allclose(next(client.stream([NEW], t=t)).coordinates, expected, atol=1e-5)


def test_pseudotime_follows_a_curve_from_its_root():
    times = np.asarray(eigenfold.fit(reference.curve(1000), n_components=8).pseudotime(0))
    assert (times[0], times.max()) == (0, 1) and np.corrcoef(times, np.arange(1000))[0, 1] > 0.97
    with pytest.raises(InputError, match="row numbers from 0 to 499"):
        fit("diffusion").pseudotime(500)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("diffusion", {}),
        ("diffusion", {"bandwidth": "global"}),
        ("diffusion", {"metric": "manhattan", "recall": 1}),
        ("diffusion", {"metric": "periodic"}),
        ("diffusion", {"metric": "correlation"}),
        ("diffusion", {"edges": "mutual"}),
        ("laplacian", {"metric": "cosine", "standardize": True, "pca": 4}),
        ("pca", {"standardize": True}),
        ("kernel-pca", {}),
    ],
    ids=str,
)
def test_jacobians_match_finite_differences(method, settings):
    rows, new = np.split(reference.turned(reference.s_curve(560), 6).astype(float) + 0.3, [500])
    model, step = fit(method, rows, **settings), 3e-4 * np.eye(6)
    differences = [
        (model.project(new + h).coordinates - model.project(new - h).coordinates) / 6e-4 for h in step
    ]
    expected = np.stack(differences, axis=2)
    errors = np.linalg.norm(model.jacobian(new) - expected, axis=(1, 2)) / np.linalg.norm(
        expected, axis=(1, 2)
    )
    assert np.quantile(errors, 0.8) < 0.01  # the rest step across a kink, where a neighbour changes rank


def test_one_coordinate_gives_back_the_flow_over_a_step(real_data):
    rows = np.random.default_rng(0).permutation(np.load(real_data("ns_step.npz"))["X"])
    model = eigenfold.fit(rows[100:], method="isomap", n_components=1, n_neighbors=10)
    back = model.reconstruct(model.project(rows[:100]).coordinates)
    error = np.linalg.norm(back - rows[:100]) / np.linalg.norm(rows[:100] - rows[100:].mean(axis=0))
    assert error < 2 * 0.0002


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("pca", {"n_components": 3, "standardize": True}),
        ("ltsa", {"pca": 3}),
        ("isomap", {"metric": "periodic"}),
    ],
    ids=str,
)
def test_reconstruction_undoes_the_preparation(method, settings):
    rows = reference.s_curve(2000)
    model = fit(method, rows, **settings)
    assert reference.relative_rms(model.reconstruct(model.project(NEW).coordinates), NEW) < 0.03


ESTIMATORS = [
    eigenfold.DiffusionMap(n_neighbors=5),
    eigenfold.LaplacianEigenmap(n_neighbors=5),
    eigenfold.Isomap(1, n_neighbors=5),
    eigenfold.LocallyLinearEmbedding(1, n_neighbors=5),
    eigenfold.LocallyLinearEmbedding(1, n_neighbors=5, method="ltsa"),
    eigenfold.PCA(1),
    eigenfold.ClassicalMDS(1),
    eigenfold.KernelPCA(),
    pytest.param(eigenfold.TSNE(perplexity=2), marks=pytest.mark.slow),
    pytest.param(eigenfold.UMAP(n_neighbors=5), marks=pytest.mark.slow),
    eigenfold.SpectralClustering(2, n_neighbors=5),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimators_pass_scikit_learns_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert {r["check_name"]: repr(r["exception"]) for r in results if r["status"] == "failed"} == {}


def test_estimators_work_in_a_grid_search():
    rows, labels = make_moons(400, noise=0.06, random_state=0)
    grid = {"diffusionmap__n_neighbors": [10, 200]}
    search = GridSearchCV(make_pipeline(eigenfold.DiffusionMap(), LogisticRegression()), grid, cv=3)
    assert search.fit(rows, labels).best_params_ == {"diffusionmap__n_neighbors": 10}
    assert search.best_score_ > 0.99
