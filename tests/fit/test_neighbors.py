"""The kNN graph against exact search."""

import math

import numpy as np
import pytest

import eigenfold
import reference
from eigenfold_core.errors import InputError
from eigenfold_workers.graph.neighbors import _EXACT_WORK
from eigenfold_workers.graph.truth import Truth

LAST_EXACT = math.isqrt(int(_EXACT_WORK / (20 + 32)))  # rows of 20 features


def graph_of(rows, **settings):
    model = eigenfold.fit(rows, n_components=2, **settings)
    return model, *map(np.asarray, model.neighbors())


def assert_well_formed(rows, indices, distances, metric="euclidean", k=15):
    """k different other rows, nearest first, at their true distances."""
    assert indices.shape == distances.shape == (len(rows), k)
    assert 0 <= indices.min() <= indices.max() < len(rows)
    assert (indices != np.arange(len(rows))[:, None]).all()
    assert (np.diff(np.sort(indices)) > 0).all()
    assert (np.diff(distances) >= 0).all()
    rows = reference.comparable(rows, metric)[0]
    true = np.linalg.norm(rows[::7, None] - rows[indices[::7]], 1 if metric == "manhattan" else 2, axis=2)
    np.testing.assert_allclose(distances[::7], true, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "metric"),
    [
        pytest.param(lambda: reference.clusters(20_000), "euclidean", id="clusters"),
        pytest.param(lambda: reference.clusters(12_000), "cosine", id="clusters-cosine"),
        pytest.param(lambda: reference.roll(20_000, 32), "euclidean", id="roll"),
        pytest.param(
            lambda: reference.noise(LAST_EXACT + 1), "euclidean", id="noise-just-too-many-for-exact"
        ),
        pytest.param(lambda: reference.clusters(4000, 300), "euclidean", id="wide"),
        pytest.param(lambda: reference.clusters(10_000).astype(float) + 1e7, "euclidean", id="far-from-zero"),
    ],
)
def test_recall_is_met_and_reported(make, metric):
    rows = make()
    model, indices, distances = graph_of(rows, metric=metric)
    measured = reference.recall(rows, indices, metric)
    assert measured >= 0.98
    assert model.report.recall == pytest.approx(measured, abs=0.01)
    assert_well_formed(rows, indices, distances, metric)


@pytest.mark.parametrize(
    ("n", "settings"),
    [
        (LAST_EXACT, {}),
        (LAST_EXACT + 1, {"recall": 1}),
        (600, {"metric": "cosine"}),
        (600, {"metric": "manhattan", "recall": 1}),
        (600, {"n_neighbors": 3}),
        (600, {"n_neighbors": 200}),
    ],
)
def test_small_inputs_and_recall_1_are_exact(n, settings):
    rows, metric = reference.noise(n), settings.get("metric", "euclidean")
    _, indices, distances = graph_of(rows, **settings)
    assert reference.recall(rows, indices, metric) == 1
    assert_well_formed(rows, indices, distances, metric, settings.get("n_neighbors", 15))


@pytest.mark.parametrize("target", [0.8, 0.998])
def test_other_recall_targets_are_met(target):
    rows = reference.clusters(10_000)
    assert reference.recall(rows, graph_of(rows, recall=target)[1]) >= target


@pytest.mark.parametrize("settings", [{"knn": "nndescent"}, {"metric": "manhattan"}], ids=str)
@pytest.mark.slow
def test_nndescent_gives_a_graph_and_a_projection_as_good(settings):
    rows, metric = reference.clusters(3000), settings.get("metric", "euclidean")
    model, indices, distances = graph_of(rows, **settings)
    assert reference.recall(rows, indices, metric) >= 0.98
    assert_well_formed(rows, indices, distances, metric)
    reference.assert_solved(model)
    assert reference.relative_rms(model.project(rows).coordinates, model.embedding) < 0.02


def test_the_recall_measure_fails_a_graph_of_another_metric():
    rows = reference.noise(600)
    assert reference.recall(rows, reference.exact_neighbors(rows, 15, "manhattan")[0]) < 0.8


def test_binary_rows_that_share_almost_nothing_get_real_neighbours():
    rng, rows = np.random.default_rng(0), np.zeros((2500, 600), np.uint8)
    rows[np.arange(len(rows))[:, None], rng.integers(600, size=(len(rows), 2))] = 1
    rows = np.unique(rows, axis=0)
    model, indices, distances = graph_of(rows, metric="cosine")
    assert_well_formed(rows, indices, distances, "cosine")
    assert min(model.report.recall, reference.recall(rows, indices, "cosine", sample=200)) >= 0.98
    assert np.isfinite(np.asarray(model.embedding)).all()


def test_real_molecular_distances_meet_recall_and_accuracy(real_data):
    rows = np.load(real_data("ala2.npz"))["X"][::4]
    model = eigenfold.fit(rows, n_components=6)
    assert reference.recall(rows, model.neighbors()[0]) >= 0.98
    reference.assert_solved(model)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_sample_that_measures_recall_has_its_exact_neighbours(monkeypatch, metric):
    """Most cells of a roll lie too far from a sampled row to be searched."""
    found, search = [], Truth.search

    def watched(runner, nodes, *rest):
        found.append((search(runner, nodes, *rest), nodes.table.whole("rows")))
        raise InputError("enough")

    monkeypatch.setattr(Truth, "search", watched)
    monkeypatch.setattr("eigenfold_workers.graph.truth._BOUNDED_FROM", 0)
    with pytest.raises(InputError, match="enough"):
        eigenfold.fit(reference.roll(12_000), metric=metric, workers=2)
    truth, rows = found[0]
    expected = reference.exact_neighbors(rows, 16, metric)[1][truth.nodes]
    np.testing.assert_allclose(truth.distances, expected, rtol=1e-4)
