"""Metrics, standardising and weights mean the same in the fit and in projection."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.preprocessing import StandardScaler

import eigenfold
import reference
from eigenfold_core.errors import InputError

RNG = np.random.default_rng(0)
SMOOTH = reference.clusters(9000, 80).astype(float)
# rows, and the squared distances that the metric stands for
METRICS = {
    "correlation": (SMOOTH + RNG.normal(size=(9000, 1)), lambda a, b: 2 * cdist(a, b, "correlation")),
    "periodic": (
        RNG.uniform(-9, 9, (9000, 3)),
        lambda a, b: (4 * np.sin((a[:, None] - b) / 2) ** 2).sum(axis=2),
    ),
    "jaccard": (SMOOTH > 0.2, lambda a, b: 2 * cdist(a, b, "jaccard")),
    "hamming": (np.round(SMOOTH).astype(int), lambda a, b: 80 * cdist(a, b, "hamming")),
}


@pytest.mark.parametrize("metric", METRICS)
def test_neighbours_are_scipys_and_rows_project_onto_themselves(metric):
    rows, squares = METRICS[metric]
    model = eigenfold.fit(rows, metric=metric, n_components=4)
    near, distances = (np.asarray(part[:300]) for part in model.neighbors())
    true = squares(rows[:300], rows)
    np.testing.assert_allclose(distances**2, np.take_along_axis(true, near, 1), rtol=1e-3, atol=1e-6)
    assert np.mean(distances**2 <= np.sort(true, axis=1)[:, 15:16] * (1 + 1e-4)) >= 0.975
    assert reference.relative_rms(model.project(rows[:300]).coordinates, model.embedding[:300]) < 0.02


def test_a_whole_turn_changes_nothing():
    angles = METRICS["periodic"][0][:800, :2]
    model = eigenfold.fit(angles, metric="periodic", n_components=4)
    np.testing.assert_allclose(model.project(angles + 2 * np.pi).coordinates, model.embedding, atol=1e-3)


def test_a_constant_row_has_no_correlation():
    rows = np.vstack([SMOOTH[:100], np.full(80, 0.1)])
    with pytest.raises(InputError, match="row 100 holds no direction"):
        eigenfold.fit(rows, metric="correlation")
    assert eigenfold.fit(rows[:100], metric="correlation").project(rows[99:]).ok.tolist() == [True, False]


def test_rows_that_share_almost_no_feature_still_get_real_neighbours():
    rows = np.zeros((3000, 1200), np.float32)
    rows[np.arange(3000).repeat(2), RNG.integers(1200, size=6000)] = 1
    model = eigenfold.fit(sparse.csr_array(rows), metric="cosine", n_components=4)
    near = np.asarray(model.neighbors()[0])
    assert near.min() >= 0 and (near != np.arange(3000)[:, None]).all() and model.report.recall >= 0.98
    assert np.isfinite(model.embedding).all()


def test_standardising_is_scikit_learns_and_frozen():
    rows = np.column_stack([reference.s_curve(700) * [1e4, 1, 1e-3] + [5, 1e3, 0], np.full(700, 0.1)])
    scaler, model = (
        StandardScaler().fit(rows[:600]),
        eigenfold.fit(rows[:600], standardize=True, n_components=3),
    )
    expected = eigenfold.fit(scaler.transform(rows[:600]), n_components=3)
    np.testing.assert_allclose(model.embedding, expected.embedding, atol=0.01)
    np.testing.assert_allclose(
        model.project(rows[650]).coordinates,
        expected.project(scaler.transform(rows[650:651])).coordinates,
        atol=0.01,
    )


def test_whole_weights_are_copies(tmp_path, store):
    rows, weights = reference.s_curve(600), RNG.integers(1, 6, 600)
    copied = eigenfold.fit(np.repeat(rows, weights, axis=0), alpha=0.5, n_components=3)
    expected = np.asarray(copied.embedding)[np.cumsum(weights) - 1]
    np.save(tmp_path / "weights.npy", weights / 7)
    frame = pd.DataFrame(rows, columns=list("xyz")).assign(w=weights)
    for data, given in ((frame, "w"), (rows, tmp_path / "weights.npy"), (rows, weights)):
        model = eigenfold.fit(data, weights=given, alpha=0.5, n_components=3)
        np.testing.assert_allclose(model.embedding, expected, atol=0.01)
        np.testing.assert_allclose(model.project(rows).coordinates, expected, atol=0.01)


def test_weights_undo_a_bias_in_sampling():
    """With α = 1/2 on a circle of constant potential, the two slowest modes relax equally fast."""
    angles = np.sort(RNG.vonmises(0, 1, 3000) / 2 + np.pi * RNG.integers(2, size=3000))
    settings = {"metric": "periodic", "alpha": 0.5, "bandwidth": 0.08, "n_neighbors": 400, "n_components": 2}
    biased, unbiased = (
        1 - eigenfold.fit(angles[:, None], weights=w, **settings).eigenvalues
        for w in (None, np.exp(-np.cos(2 * angles)))
    )
    assert biased[1] > 2 * biased[0] and unbiased[1] < 1.2 * unbiased[0]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (np.ones(99), "each of the 100 rows"),
        (np.arange(100), "row 0 has a weight of 0"),
        ("mass", "is not found"),
    ],
)
def test_bad_weights_are_refused(weights, cause):
    with pytest.raises(InputError, match=cause):
        eigenfold.fit(SMOOTH[:100], weights=weights)


def test_a_refit_notices_new_weights_and_does_not_forget_them(store):
    rows, weights = reference.s_curve(500), np.linspace(1, 1.1, 500)
    first = eigenfold.fit(rows, store, weights=weights, n_components=2)
    assert eigenfold.refit(store, rows, weights=weights).version == first.version
    assert eigenfold.refit(store, rows, weights=weights[::-1]).version != first.version
    with pytest.raises(InputError, match="pass today's weights"):
        eigenfold.refit(store, rows)
