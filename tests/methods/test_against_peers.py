"""On small data each method is scikit-learn's, for the fit and for new rows."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import decomposition, manifold
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

import eigenfold
import reference
from reference import procrustes_error

CURVE = reference.s_curve(1200).astype(float)
DIGITS = load_digits().data[:1200] + reference.noise(1200, 64) / 10  # no tied distances
PAIRS = {
    "pca": (eigenfold.PCA(5), decomposition.PCA(5), DIGITS),
    "kernel pca": (
        eigenfold.KernelPCA(4, gamma=0.5),
        decomposition.KernelPCA(4, kernel="rbf", gamma=0.5),
        CURVE,
    ),
    "isomap": (eigenfold.Isomap(n_neighbors=12), manifold.Isomap(n_neighbors=12), CURVE),
    "isomap of digits": (eigenfold.Isomap(5), manifold.Isomap(n_neighbors=15, n_components=5), DIGITS),
    "isomap by manhattan": (
        eigenfold.Isomap(metric="manhattan", options={"recall": 1}),
        manifold.Isomap(n_neighbors=15, metric="manhattan"),
        CURVE,
    ),
    **{
        f"{method} lle{name}": (
            eigenfold.LocallyLinearEmbedding(n_neighbors=k, method=method),
            manifold.LocallyLinearEmbedding(n_neighbors=k, method=method, eigen_solver="dense"),
            rows,
        )
        for method in ("standard", "ltsa")
        for name, k, rows in (("", 12, CURVE), (" of few", 12, CURVE[:450]), (" of digits", 30, DIGITS))
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_fit_and_transform_match_scikit_learn(name):
    ours, theirs, rows = PAIRS[name]
    fitted, new = rows[:-200], rows[-200:]
    both = ours.fit_transform(fitted), theirs.fit_transform(fitted)
    assert procrustes_error(*both) < 0.01
    assert procrustes_error(*both, then=(ours.transform(new), theirs.transform(new))) < 0.01


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "precomputed"])
def test_classical_scaling_matches_scikit_learn(metric):
    rows = cdist(DIGITS[:600], DIGITS[:600], "chebyshev") if metric == "precomputed" else DIGITS[:600]
    ours = eigenfold.ClassicalMDS(3, metric=metric).fit(rows)
    assert (
        procrustes_error(ours.embedding_, manifold.ClassicalMDS(3, metric=metric).fit_transform(rows)) < 0.01
    )
    assert reference.relative_rms(ours.transform(rows[:50]), ours.embedding_[:50]) < 1e-4


def test_landmarks_carry_scaling_and_kernel_pca_to_the_other_rows():
    rows = reference.s_curve(2500).astype(float)
    model = eigenfold.fit(rows, method="kernel-pca", bandwidth=1.5, n_components=4, landmarks=400)
    expected = decomposition.KernelPCA(4, kernel="rbf", gamma=1.5**-2, eigen_solver="arpack").fit_transform(
        rows
    )
    assert procrustes_error(model.embedding, expected) < 0.02
    model = eigenfold.fit(
        cdist(rows, rows), method="mds", metric="precomputed", n_components=3, landmarks=100
    )
    assert procrustes_error(model.embedding, rows) < 1e-3


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [(np.ones((5, 6)), "must be square"), (np.exp(-cdist(CURVE[:30], CURVE[:30])), "not similarities")],
)
def test_a_matrix_that_is_not_of_distances_is_refused(matrix, cause):
    with pytest.raises(ValueError, match=cause):
        eigenfold.fit(matrix, method="mds", metric="precomputed", n_components=2)


def counts(n, features):
    rng = np.random.default_rng(0)
    rates = np.exp(
        rng.normal(size=(n, 6)) @ (rng.normal(size=(6, features)) * np.linspace(0.2, 0.5, 6)[:, None])
    )
    return sparse.csr_array(rng.poisson(0.05 * rates).astype(np.float32))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("form", [sparse.csr_array, lambda rows: rows.toarray()], ids=["sparse", "dense"])
def test_pca_of_wide_rows_matches_a_full_svd(form, standardize):
    rows = counts(700, 2500)
    model = eigenfold.fit(form(rows), method="pca", n_components=10, standardize=standardize)
    dense = StandardScaler(with_std=standardize).fit_transform(rows.toarray().astype(float))
    expected = decomposition.PCA(10, svd_solver="full").fit(dense)
    assert model.report.solver == "randomized"
    np.testing.assert_allclose(model.eigenvalues, expected.explained_variance_, rtol=1e-3)
    assert procrustes_error(model.embedding, expected.transform(dense)) < 0.01
    assert reference.relative_rms(model.project(form(rows[:20])).coordinates, model.embedding[:20]) < 1e-4


def test_a_pca_in_front_is_frozen():
    rows = reference.turned(reference.blobs([400, 400], apart=30) * [1, 3, 2, 0.1, 0.1], 40)
    model = eigenfold.fit(rows, pca=3, n_components=3)
    expected = eigenfold.fit(decomposition.PCA(3).fit_transform(rows.astype(float)), n_components=3)
    assert procrustes_error(model.embedding, expected.embedding) < 0.01
    for some in (slice(400), slice(1)):
        assert reference.relative_rms(model.project(rows[some]).coordinates, model.embedding[some]) < 1e-3


def test_the_diffusion_map_matches_pydiffmap():
    from pydiffmap.diffusion_map import DiffusionMap

    rows, bandwidth = CURVE[:600], 0.35
    peer = DiffusionMap.from_sklearn(n_evecs=4, epsilon=bandwidth**2 / 4, alpha=1, k=200).fit(rows)
    model = eigenfold.fit(rows, n_components=4, bandwidth=bandwidth, n_neighbors=199)
    np.testing.assert_allclose(1 - model.eigenvalues, -peer.evals * bandwidth**2 / 4, rtol=0.01)
    ours = np.asarray(model.eigenvectors)
    assert procrustes_error(ours / np.linalg.norm(ours, axis=0), peer.evecs) < 0.01
