"""The paths for large data, on manifolds whose answers are known."""

import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import pdist
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import eigenfold
import reference
from eigenfold_workers.methods import isomap
from reference import affine_r2, procrustes_error, roll_with_truth


@pytest.mark.parametrize("landmarks", ["auto", 3000])
@pytest.mark.parametrize("method", ["isomap", "ltsa"])
def test_a_roll_is_unrolled_with_its_held_out_rows(method, landmarks):
    rows, truth = roll_with_truth(25_000)
    model = eigenfold.fit(rows[1000:], method=method, n_components=2, landmarks=landmarks, workers=2)
    new = model.project(rows[:1000]).coordinates
    assert affine_r2(np.vstack([new, model.embedding]), truth).min() > 0.99
    assert affine_r2(new, truth[:1000]).min() > 0.99
    assert model.report.projection_error < 0.01


def test_geodesics_across_blocks_are_scipys(monkeypatch):
    rows, seen, geodesics = reference.roll(13_000), {}, isomap.geodesics

    def recorded(runner, adjacency, sources):
        paths = geodesics(runner, adjacency, sources)
        seen.update(
            blocks=len(adjacency.blocks), sources=sources[:20], paths=paths[0].whole("distances")[:, :20]
        )
        return paths

    monkeypatch.setattr(isomap, "geodesics", recorded)
    model = eigenfold.fit(rows, method="isomap", n_components=2, recall=1, workers=3)
    row_of = model._version.array("graph/first_row").read()
    expected = dijkstra(kneighbors_graph(rows, 15, mode="distance"), False, row_of[seen["sources"]])
    assert seen["blocks"] == 3
    np.testing.assert_allclose(
        seen["paths"] / model._projector.prepare.scale, expected[:, row_of].T, rtol=1e-4, atol=1e-5
    )


def test_residual_variance_levels_off_at_the_dimension():
    report = eigenfold.fit(reference.roll(3000), method="isomap", n_components=4).report
    assert report.residual_variance[0] > 0.005 > 0.001 > max(report.residual_variance[1:])


def test_a_sphere_has_no_flat_map_and_its_spectrum_comes_in_shells():
    rows = reference.sphere(6000)
    flat, solid = eigenfold.fit(rows, method="isomap", n_components=3).report.residual_variance[1:]
    assert flat > 0.15 and solid < 0.04  # chords are not quite arcs
    gaps = 1 - eigenfold.fit(rows, n_components=8, bandwidth="global").eigenvalues
    np.testing.assert_allclose(gaps / gaps[:3].mean(), [1] * 3 + [3] * 5, rtol=0.08)  # l (l + 1)


def test_a_hole_bends_isomap_but_not_ltsa():
    rows, truth = roll_with_truth(8000, hole=True)
    bent, straight = (eigenfold.fit(rows, method=m, n_components=2).embedding for m in ("isomap", "ltsa"))
    assert affine_r2(straight, truth).min() > 0.995
    assert affine_r2(bent, truth).min() < 0.98


def test_isomap_joins_pieces_by_their_gaps_and_places_islands():
    rows = reference.blobs([400, 400, 20], apart=50)
    model = eigenfold.fit(rows, method="isomap", n_components=2)
    centres = [np.asarray(part).mean(axis=0) for part in np.split(np.asarray(model.embedding), [400, 800])]
    between, _, to_island = pdist(centres)
    assert 45 < between < 60 and to_island < 10
    assert (model.report.n_pieces, model.report.n_islands) == (2, 1)


@pytest.mark.parametrize("method", ["isomap", "lle", "ltsa", "kernel-pca"])
def test_copies_get_equal_coordinates_and_change_nothing(method):
    rows = reference.s_curve(300)
    twice = np.asarray(eigenfold.fit(np.tile(rows, (2, 1)), method=method, n_components=2).embedding)
    np.testing.assert_array_equal(twice[:300], twice[300:])
    assert procrustes_error(twice[:300], eigenfold.fit(rows, method=method, n_components=2).embedding) < 1e-3


def test_lle_keeps_fewer_landmarks_where_the_factor_would_fill_in(monkeypatch):
    monkeypatch.setattr("eigenfold_workers.methods.locally_linear._USUAL_BAND_BYTES", 10**7)
    model = eigenfold.fit(reference.noise(3000, 10), method="lle")
    assert model.report.landmarks == 1500 and np.isfinite(model.embedding).all()


@pytest.mark.parametrize("landmarks", reference.slow_except(["auto", 600], 600))
@pytest.mark.parametrize("method", reference.slow_except(["tsne", "umap"], "tsne"))
def test_a_picture_is_seeded_keeps_neighbours_and_stays_put_in_a_refit(method, landmarks, store):
    rows, settings = reference.clusters(1300), {"method": method, "landmarks": landmarks, "perplexity": 12}
    model = eigenfold.fit(rows[:1000], store, **settings)
    picture = np.asarray(model.embedding)
    np.testing.assert_array_equal(picture, eigenfold.fit(rows[:1000], **settings).embedding)
    assert model.report.n_neighbors == (36 if method == "tsne" else 15)
    assert trustworthiness(rows, np.vstack([picture, model.project(rows[1000:]).coordinates])) > 0.94
    assert reference.relative_rms(model.project(rows[:1000]).coordinates, picture) < 1e-3
    assert "mean nothing" in model._repr_html_()
    refitted = eigenfold.refit(store, rows[20:1020])
    assert reference.relative_rms(refitted.embedding[:980], picture[20:]) < 0.15
    assert eigenfold.load(store).version == refitted.version


def rings(n, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n)
    rows = reference.on_circles(rng.uniform(0, 2 * np.pi, n)) * (1 + labels[:, None])
    return rows + rng.normal(scale=0.05, size=rows.shape), labels


def test_spectral_clusters_are_found_given_to_new_rows_and_keep_their_labels(store):
    (rows, labels), (new, new_labels) = rings(3000), rings(3000, seed=1)
    model = eigenfold.fit(rows, store, n_components=2, clusters=3)
    found = model.project(np.vstack([new, [np.nan, 0]])).clusters
    assert adjusted_rand_score([*labels, *new_labels], [*np.asarray(model.clusters), *found[:-1]]) == 1
    assert found[-1] == -1
    assert model.report.cluster_sizes == sorted(np.bincount(labels), reverse=True)
    smallest = new[new_labels == np.bincount(labels).argmin()]
    refitted = eigenfold.refit(store, np.vstack([rows, smallest[:400]]), promote=True)
    np.testing.assert_array_equal(refitted.clusters[:3000], model.clusters)
