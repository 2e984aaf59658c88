"""Disconnected and nearly disconnected graphs."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import eigenfold
import reference
from eigenfold_core.errors import InputError


@pytest.fixture(scope="module")
def three_blobs():
    rows = reference.blobs([1000, 1000, 20])
    return rows, eigenfold.fit(rows, n_components=4)


def test_pieces_and_islands_are_reported_with_sizes_and_rows(three_blobs):
    report = three_blobs[1].report
    assert (report.n_pieces, report.n_islands) == (2, 1)
    assert [(piece.size, piece.first_row) for piece in report.pieces] == [(1000, 0), (1000, 1000)]
    assert [(island.size, island.first_row) for island in report.islands] == [(20, 2000)]


def test_pieces_are_linked_across_their_shortest_gap(three_blobs):
    rows, model = three_blobs
    (link,) = model.report.links
    assert link.distance == pytest.approx(cdist(rows[:1000], rows[1000:2000]).min(), rel=1e-3)
    assert link.distance == pytest.approx(np.linalg.norm(rows[link.rows[0]] - rows[link.rows[1]]), rel=1e-5)
    reference.assert_solved(model)


def test_an_island_is_placed_by_the_nearer_piece(three_blobs):
    first = np.asarray(three_blobs[1].embedding)[:, 0]
    assert first.shape == (2020,)
    assert np.abs(first[2000:] - first[1000:2000].mean()).max() < 0.05
    assert abs(first[:1000].mean() - first[1000:2000].mean()) > 1.9


@pytest.mark.parametrize("landmarks", ["all", 400])
def test_an_island_stays_among_the_landmarks(landmarks):
    rows = reference.blobs([1000, 1000, 20])
    model = eigenfold.fit(rows, n_components=2, landmarks=landmarks)
    result = model.project(rows[2000:])
    assert not result.is_novel.any()
    assert reference.relative_rms(result.coordinates, model.embedding[2000:]) < 0.02


@pytest.mark.parametrize("solver", ["randomized", "lanczos"])
def test_thirty_blobs_joined_by_vanishing_weights_converge(solver):
    """Each blob's last row is as far from it as from the next one, and alone in the gap."""
    rows = reference.blobs([60] * 30, features=3, apart=80)
    rows[59::60, 0] += 40
    model = eigenfold.fit(rows, n_components=8, solver=solver)
    assert model.report.n_pieces == 30
    assert len(model.report.links) == 29
    reference.assert_solved(model, reference.spectrum_of(model, thin=True))


@pytest.mark.parametrize("tolerance", [0.005, 1e-6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_three_blobs_with_five_neighbours_do_not_break_the_solver(dtype, tolerance):
    rows = reference.blobs([334, 333, 333], apart=30).astype(dtype)
    model = eigenfold.fit(rows, n_components=4, n_neighbors=5, tolerance=tolerance)
    reference.assert_solved(model, within=max(2 * tolerance, 1e-3))


def test_pieces_that_span_blocks_are_counted_once():
    rows = reference.blobs([7000, 2500, 500], features=3)
    model = eigenfold.fit(rows, n_components=3, workers=2)
    assert [piece.first_row for piece in model.report.pieces] == [0, 7000, 9500]
    assert sum(piece.size for piece in model.report.pieces + model.report.islands) == len(rows)
    reference.assert_solved(model, reference.spectrum_of(model, thin=True, extra=6))


def test_data_made_of_small_groups_is_linked_and_not_left_as_islands():
    model = eigenfold.fit(reference.blobs([20] * 40), n_components=3)
    assert model.report.n_islands <= 4
    reference.assert_solved(model)


@pytest.mark.parametrize("bandwidth", [1e-3, 1e-30])
def test_a_bandwidth_that_connects_nothing_is_refused(bandwidth):
    with pytest.raises(InputError, match=r"falls apart.*bandwidth"):
        eigenfold.fit(reference.noise(500), bandwidth=bandwidth)


def test_a_global_bandwidth_is_refused_where_none_covers_the_data():
    rows = reference.noise(800, 3)
    rows[:600] /= 1000
    with pytest.raises(InputError, match="use bandwidth adaptive"):
        eigenfold.fit(rows, bandwidth="global")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_island_does_not_grow_over_the_rounds_of_a_long_solve():
    island = reference.noise(22, 20, 1) / 20 + 0.7 * 20**0.5 * np.eye(20, dtype=np.float32)[0]
    model = eigenfold.fit(np.vstack([reference.noise(20_000, 20), island]), n_components=2, tolerance=1e-4)
    assert 22 in [island.size for island in model.report.islands]
    reference.assert_solved(model)
