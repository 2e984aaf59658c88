"""Coordinates stay where they were."""

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group
from sklearn.decomposition import PCA

import eigenfold
from eigenfold_core.alignment import procrustes
from reference import noise, rectangle
from refit.helpers import SMALL, current, moved, nights, sheet

pytestmark = pytest.mark.filterwarnings("error::eigenfold.HeldBackWarning")


@pytest.mark.parametrize("spreads", [[1] * 6, [100, 30, 10, 3, 1, 0.3]], ids=["even", "falling"])
def test_procrustes_recovers_a_planted_map_that_drops_columns(spreads):
    source = noise(300, 6).astype(float) * spreads
    target = source @ ortho_group.rvs(6, random_state=1)[:, :3] + [5, 6, 7]
    rotation, offset = procrustes(source, target)
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(3), atol=1e-12)
    assert moved(source @ rotation + offset, target) < 1e-3


@pytest.mark.parametrize("spare", [1, 1e-4, 0])
def test_procrustes_leaves_out_spare_columns_that_fit_only_by_chance(spare):
    source = noise(300, 6).astype(float) * [1, 1, 1, spare, spare, spare]
    target = source[:, :3] @ ortho_group.rvs(3, random_state=1)
    rotation, offset = procrustes(source, target + 0.02 * noise(300, 3, seed=1))
    assert moved(source @ rotation + offset, target) < 0.005


def test_procrustes_agrees_with_scipy_where_it_is_square():
    source, target = (rows - rows.mean(axis=0) for rows in noise(400, 4).astype(float).reshape(2, 200, 4))
    np.testing.assert_allclose(procrustes(source, target)[0], orthogonal_procrustes(source, target)[0])


def disagreement_of_two_samples(rows, store, seed):
    """Between the stored coordinates of the rows that two 95% samples share: aligned, and raw."""
    rng = np.random.default_rng(seed)
    first, second = (np.sort(rng.permutation(len(rows))[: len(rows) * 95 // 100]) for _ in range(2))
    before = eigenfold.fit(rows[first], store, n_components=8)
    after = eigenfold.refit(store, rows[second])
    _, theirs, ours = np.intersect1d(first, second, return_indices=True)
    wanted = np.asarray(before.embedding)[theirs]
    return [moved(np.asarray(found)[ours, :8], wanted) for found in (after.embedding, after.raw_embedding)]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_two_samples_of_an_almost_square_rectangle_agree(store, seed):
    aligned, raw = disagreement_of_two_samples(rectangle(10_000, (1, 1.02)), store, seed)
    assert aligned < 0.03 < raw


def test_two_samples_of_a_molecule_agree(store, real_data):
    aligned, raw = disagreement_of_two_samples(np.load(real_data("ala2.npz"))["X"], store, seed=0)
    assert aligned < 0.03 < raw


def test_a_swap_at_the_cut_is_absorbed(store):
    rows = rectangle(5000, (1.04, 1.04))
    wide, tall = rows[rows[:, 1] < 0.95], rows[rows[:, 0] < 0.95]
    before, after = eigenfold.fit(wide, store, n_components=1), eigenfold.refit(store, tall)
    assert abs(np.corrcoef(before.embedding[:, 0], wide[:, 0])[0, 1]) > 0.9
    assert abs(np.corrcoef(after.eigenvectors[:, 0], tall[:, 1])[0, 1]) > 0.9
    assert abs(np.corrcoef(after.embedding[:, 0], tall[:, 0])[0, 1]) > 0.9


@pytest.mark.parametrize("method", ["diffusion", "laplacian", "pca"])
def test_stored_served_and_raw_coordinates_fit_together(store, method):
    rows = sheet(2000)
    before = eigenfold.fit(rows, store, method=method, n_components=2)
    after = eigenfold.refit(store, rows := next(nights(rows)))
    rotation, offset = after.transform
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(2), atol=1e-9)
    assert moved(np.asarray(after.raw_embedding) @ rotation + offset, after.embedding) < 1e-5
    assert moved(eigenfold.load(store).project(rows).coordinates, after.embedding) < 0.005
    measured = moved(after.project(rows).coordinates, before.project(rows).coordinates)
    assert after.report.drift.aligned_to == before.version
    assert after.report.drift.after == pytest.approx(measured, abs=1e-4)


def test_a_pca_refit_is_scikit_learns_turned_to_the_old_axes(store):
    spreads = np.array([3, 3, 3, 1, 1, 1, 0.5, 0.5, 0.2, 0.2], np.float32)  # the leading axes are arbitrary
    old, new = (noise(5000, 10, seed) * spreads + 40 for seed in (0, 1))
    before, after = eigenfold.fit(old, store, method="pca", n_components=3), eigenfold.refit(store, new)
    expected = PCA(3, svd_solver="full").fit(new.astype(float))
    np.testing.assert_allclose(after.eigenvalues, expected.explained_variance_, rtol=1e-4)
    assert moved(after.raw_embedding[:, :3], expected.transform(new.astype(float))) < 1e-3
    assert moved(after.embedding, before.project(new).coordinates) < 0.01
    assert after.report.drift.before > 0.3


def test_thirty_nights_end_about_where_a_direct_alignment_would(store):
    rows, probes = sheet(3000), sheet(2000, seed=7)
    start = eigenfold.fit(rows, store, n_components=5)
    advised, stored = 0, start.project(probes).coordinates
    for _, tonight in zip(range(30), nights(rows), strict=False):
        model = eigenfold.refit(store, tonight)
        if model.report.drift.backfill:
            advised, stored = advised + 1, model.project(probes).coordinates
        assert moved(model.project(probes).coordinates, stored) < 0.06  # for one who follows the advice
    assert advised < 15

    wanted, raw = start.project(tonight).coordinates, np.asarray(model.raw_embedding, float)
    padded = np.pad(wanted - wanted.mean(axis=0), [(0, 0), (0, raw.shape[1] - 5)])
    rotation = orthogonal_procrustes(raw - raw.mean(axis=0), padded)[0][:, :5]
    direct = moved((raw - raw.mean(axis=0)) @ rotation + wanted.mean(axis=0), wanted)
    assert moved(model.embedding, wanted) < 1.5 * direct
    assert model.report.drift.since_first < 1.5 * direct


@pytest.mark.parametrize("promoted", ["by the flag", "afterwards"])
def test_nights_are_calm_again_after_a_forced_change(store, cli, promoted):
    eigenfold.fit(sheet(2000), store, **SMALL)
    rows = sheet(2000, seed=1) + 3
    if promoted == "by the flag":
        forced = eigenfold.refit(store, rows, promote=True)
    else:
        with pytest.warns(eigenfold.HeldBackWarning):
            forced = eigenfold.refit(store, rows)
        cli("promote", store, forced.version)
    assert current(store) == forced.version and forced.report.drift.backfill
    after = eigenfold.refit(store, rows[40:])
    assert moved(after.embedding, forced.embedding[40:]) < 0.05


def test_a_new_frame_serves_the_eigenvectors_as_they_are(store):
    eigenfold.fit(rows := sheet(2000), store, **SMALL)
    aligned = eigenfold.refit(store, rows[40:])
    fresh = eigenfold.refit(store, rows[40:], new_frame=True, promote=True)
    assert current(store) == fresh.version != aligned.version
    np.testing.assert_allclose(fresh.embedding, fresh.raw_embedding[:, :3], atol=1e-5)
    assert eigenfold.refit(store, rows).report.drift.aligned_to == fresh.version
