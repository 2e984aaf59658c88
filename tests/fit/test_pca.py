"""PCA against scikit-learn."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import eigenfold
import reference
from eigenfold_core.errors import InputError


def spread(n, features=12, seed=0):
    return reference.turned(reference.noise(n, features, seed) * 0.8 ** np.arange(features), features).astype(
        float
    )


@pytest.mark.parametrize(
    ("make", "n_components"),
    [
        pytest.param(lambda: spread(1000), 5, id="plain"),
        pytest.param(lambda: spread(1000), 12, id="every-component"),
        pytest.param(lambda: spread(100_000), 5, id="several-slabs"),
        pytest.param(lambda: spread(10, 40), 9, id="wider-than-tall"),
        pytest.param(lambda: spread(2), 1, id="two-rows"),
        pytest.param(lambda: spread(100, 1), 1, id="one-feature"),
        pytest.param(lambda: spread(1000) + 1e9, 5, id="far-from-zero"),
        pytest.param(lambda: spread(1000) * 1e-6, 5, id="tiny"),
        pytest.param(lambda: spread(1000) * 1e6, 5, id="huge"),
        pytest.param(lambda: spread(1000) * np.r_[1e7, np.ones(11)], 5, id="one-dominant-feature"),
        pytest.param(lambda: np.repeat(spread(50), range(1, 51), axis=0), 5, id="copies"),
    ],
)
def test_scores_signs_and_variances_are_scikit_learns(make, n_components):
    rows = make()
    model = eigenfold.fit(rows, method="pca", n_components=n_components, workers=2)
    peer = PCA(n_components, svd_solver="full").fit(rows)
    expected, deviations = peer.transform(rows), np.sqrt(peer.explained_variance_)
    np.testing.assert_allclose(model.eigenvalues, peer.explained_variance_, rtol=1e-4)
    np.testing.assert_allclose(model.embedding / deviations, expected / deviations, atol=1e-3)
    np.testing.assert_allclose(model.project(rows).coordinates / deviations, expected / deviations, atol=1e-3)


def test_cosine_is_pca_of_unit_vectors():
    rows = spread(500)
    model = eigenfold.fit(rows, method="pca", metric="cosine", n_components=3)
    np.testing.assert_allclose(model.embedding, PCA(3).fit_transform(normalize(rows)), atol=1e-5)


def test_the_mean_is_frozen_in_the_model():
    rows = reference.blobs([300, 300]).astype(float)
    model, expected = eigenfold.fit(rows, method="pca", n_components=2), PCA(2).fit_transform(rows)
    np.testing.assert_allclose(model.project(rows[300:]).coordinates, expected[300:], atol=1e-3)
    np.testing.assert_allclose(model.project(rows[0]).coordinates, expected[:1], atol=1e-3)


def test_components_beyond_the_rank_are_zero_and_leaving_the_plane_is_novel():
    rows = reference.turned(reference.rectangle(2000), 10)
    model = eigenfold.fit(rows, method="pca", n_components=5)
    assert np.abs(np.asarray(model.embedding)[:, 2:]).max() < 1e-5
    assert model.project(reference.turned(reference.rectangle(2000, seed=1), 10)).is_novel.mean() < 0.03
    assert model.project(rows[:10] + 0.01).is_novel.all()


def test_the_graph_stages_are_skipped():
    model = eigenfold.fit(spread(100), method="pca", n_components=2)
    assert not {"cells", "graph", "kernel", "landmarks"} & model.report.seconds.keys()
    with pytest.raises(InputError, match="no neighbour graph"):
        model.neighbors()


@pytest.mark.parametrize(
    ("rows", "n_components", "message"),
    [
        (np.ones((0, 3)), 1, "too few"),
        (np.ones((1, 3)), 1, "too few"),
        (spread(100), 13, "at most 12 components"),
        (spread(5), 5, "at most 4 components"),
        (spread(100) * 1e60, 2, "rescale"),
        (spread(100) * 1e-60, 2, "rescale"),
    ],
)
def test_impossible_requests_name_the_limit(rows, n_components, message):
    with pytest.raises(InputError, match=message):
        eigenfold.fit(rows, method="pca", n_components=n_components)
