"""Eigenpairs against a float64 build and solve of the same kernel, and against closed forms."""

import logging
from functools import cache

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import pdist

import eigenfold
import reference
from eigenfold_core import coarse
from eigenfold_core.errors import ConvergenceError
from eigenfold_workers.execution import budget
from eigenfold_workers.graph.cells import _SMALLEST_BLOCK
from eigenfold_workers.solve import rounds

SOLVERS = ["randomized", "lanczos"]
# rows, settings, and whether the reference must factorise the graph
MANIFOLDS = {
    "clusters": (lambda: reference.clusters(10_000), {}, False),
    "roll": (lambda: reference.roll(20_000, 8), {}, True),
    "curve": (lambda: reference.curve(3000), {"n_components": 4}, True),
    "circle": (lambda: reference.circle(2000), {"n_neighbors": 16, "n_components": 8}, True),
    "torus": (lambda: reference.torus(60), {"n_neighbors": 12}, True),
    "noise": (lambda: reference.noise(12_000), {}, False),
}


@cache
def fitted(name, solver="randomized"):
    make, settings, _ = MANIFOLDS[name]
    return eigenfold.fit(make(), solver=solver, workers=2, **settings)


@cache
def truth(name):
    return reference.spectrum_of(fitted(name), thin=MANIFOLDS[name][2])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", MANIFOLDS)
def test_both_solvers_are_within_one_percent(name, solver):
    model = fitted(name, solver)
    np.testing.assert_array_equal(model.neighbors()[0], fitted(name).neighbors()[0])
    reference.assert_solved(model, truth(name))
    assert model.report.solver == solver
    assert len(model.report.residuals) == model.settings.n_components
    assert max(model.report.errors) <= model.settings.tolerance


@pytest.mark.slow
def test_a_curve_of_100_000_points_is_within_one_percent():
    model = eigenfold.fit(reference.curve(100_000), n_components=4)
    assert 1 - model.eigenvalues[0] < 1e-7  # beyond float32
    reference.assert_solved(model, reference.spectrum_of(model, thin=True, extra=2))


@pytest.mark.parametrize(("name", "repeats"), [("circle", 2), ("torus", 4)])
def test_repeated_eigenvalues_are_all_found(name, repeats):
    gaps = 1 - fitted(name).eigenvalues
    np.testing.assert_allclose(gaps[:repeats], gaps[0], rtol=0.005)
    assert gaps[repeats] > 1.9 * gaps[0]


def test_the_circle_has_its_closed_form_spectrum():
    steps = 2 * np.pi * np.arange(-8, 9) / 2000
    weights = np.exp(-((np.sin(steps / 2) / np.sin(steps[12] / 2)) ** 2))
    expected = 1 - np.cos(np.outer([1, 1, 2, 2, 3, 3, 4, 4], steps)) @ weights / weights.sum()
    np.testing.assert_allclose(truth("circle").gaps[:8], expected, rtol=1e-3)
    np.testing.assert_allclose(1 - fitted("circle").eigenvalues, expected, rtol=0.01)


def test_the_criteria_fail_slightly_wrong_answers():
    right = truth("roll")
    assert right.vector_errors(right.vectors[:, :1] + 0.02 * right.vectors[:, 5:6])[0] > 0.01
    assert right.value_errors(1 - 1.02 * right.gaps[:4]).min() > 0.01


def test_an_approximate_graph_stays_near_the_exact_graphs_answer():
    model = fitted("clusters")
    exact = reference.spectrum_of(model, reference.exact_neighbors(MANIFOLDS["clusters"][0](), 15))
    assert exact.value_errors(model.eigenvalues).max() < 0.1
    assert exact.vector_errors(model.embedding)[:4].max() < 0.1


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("n", "n_components", "is_direct"),
    [
        (rounds._DIRECT_UP_TO, 16, True),
        (rounds._DIRECT_UP_TO + 1, 16, False),
        (4 * rounds.block_width(100), 100, True),
        (4 * rounds.block_width(100) + 1, 100, False),
    ],
)
def test_both_sides_of_the_direct_solve_are_right(n, n_components, is_direct, solver):
    model = eigenfold.fit(reference.noise(n), n_components=n_components, solver=solver)
    assert model.report.solver == ("direct" if is_direct else solver)
    reference.assert_solved(model, reference.spectrum_of(model, extra=100))


@pytest.mark.parametrize("n", [2047, 2048, 2 * _SMALLEST_BLOCK - 1, 2 * _SMALLEST_BLOCK + 1])
def test_both_sides_of_a_second_region_and_a_second_block_are_right(n):
    model = eigenfold.fit(reference.roll(n), n_components=4, workers=2)
    reference.assert_solved(model, reference.spectrum_of(model, thin=True, extra=4))


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(coarse, "_DENSE_UP_TO", 0), (rounds, "_FLOAT32_FROM", 1)],
    ids=["lu", "f64"],
)
def test_the_paths_of_larger_problems_give_the_same_answer(monkeypatch, module, name, value):
    monkeypatch.setattr(module, name, value)
    reference.assert_solved(eigenfold.fit(reference.clusters(1000), n_components=4))


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": 0},
        {"alpha": 0.5},
        {"bandwidth": 0.3},
        {"bandwidth": "global"},
        {"metric": "cosine"},
        {"metric": "manhattan", "recall": 1},
        {"n_neighbors": 8},
        {"n_components": 1},
        {"method": "laplacian"},
    ],
    ids=str,
)
def test_every_kernel_is_the_documented_one(settings):
    rows = reference.s_curve(700)
    model = eigenfold.fit(rows, **{"n_components": 5} | settings)
    neighbors = reference.exact_neighbors(rows, model.report.n_neighbors, model.settings.metric)
    reference.assert_solved(model, reference.spectrum_of(model, neighbors))


@pytest.mark.parametrize("t", [0, 0.5, 1, 8])
def test_coordinates_are_eigenvectors_times_eigenvalues_to_the_t(t):
    model = eigenfold.fit(reference.s_curve(300), n_components=5, t=t)
    np.testing.assert_allclose(
        model.embedding, model.eigenvectors * model.eigenvalues**t, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("t", [1, 3])
def test_distance_over_all_coordinates_is_the_diffusion_distance(t):
    rows = reference.s_curve(120)
    weights = reference.normalised(reference.kernel_from(*reference.exact_neighbors(rows, 15)), 1).toarray()
    degrees = weights.sum(axis=1)
    reached = np.linalg.matrix_power(weights / degrees[:, None], t)
    embedding = np.asarray(eigenfold.fit(rows, n_components=119, t=t).embedding)
    np.testing.assert_allclose(pdist(embedding), pdist(reached / np.sqrt(degrees / degrees.sum())), rtol=1e-3)


def test_laplacian_eigenmaps_solve_the_generalised_problem():
    rows = reference.s_curve(600)
    weights = reference.kernel_from(*reference.exact_neighbors(rows, 15)).toarray()
    degrees = np.diag(weights.sum(axis=1))
    values, vectors = scipy.linalg.eigh(degrees - weights, degrees, subset_by_index=(1, 3))
    model = eigenfold.fit(rows, method="laplacian", n_components=3, t=5)
    np.testing.assert_allclose(1 - model.eigenvalues, values, rtol=0.01)
    expected = np.abs(vectors) * np.sqrt(degrees.sum())
    assert reference.relative_rms(np.abs(model.embedding), expected) < 0.01


def test_tight_groups_across_cells_are_found_in_few_passes(monkeypatch):
    """Each group is a long, thin ring, so cells cut it up. It carries an eigenvector of its own."""
    rng = np.random.default_rng(0)
    planes = np.linalg.qr(rng.normal(size=(40, 10, 2)))[0]
    rings = 1.1 * reference.circle(100) @ planes.mT + 1.3 * rng.normal(size=(40, 1, 10))
    rows = np.vstack([reference.noise(20_000, 10), *(rings + 0.15 * rng.normal(size=rings.shape))])
    model = eigenfold.fit(rows, workers=3)
    reference.assert_solved(model, reference.spectrum_of(model, extra=20))
    monkeypatch.setattr("eigenfold_workers.solve.aggregation.find_traps", lambda *_: (None, 0))
    assert model.report.passes < eigenfold.fit(rows, workers=3).report.passes


def clusters_with_tight_groups(seed):
    """The rows, and a number of components."""
    rng = np.random.default_rng(seed)
    features, n, clusters = (
        rng.choice([2, 3, 5, 8, 12]),
        rng.choice([3000, 12_000, 20_000]),
        rng.choice([1, 6, 24]),
    )
    count, apart, n_components = (
        n // rng.choice([60, 160, 500]),
        rng.uniform(1.6, 2.6),
        rng.choice([4, 16, 16, 30]),
    )
    bulk = rng.normal(size=(n, features))
    bulk += apart * rng.normal(size=(clusters, features))[rng.integers(clusters, size=n)]
    centres = bulk[:count, None] + rng.normal(size=(count, 1, features)) / 2
    offsets = rng.normal(size=(count, rng.choice([25, 60, 120]), features)) / rng.uniform(4, 9, (count, 1, 1))
    return np.vstack([bulk, *(centres + offsets)]), int(n_components)


@pytest.mark.parametrize(
    "seed", [3, 26, 170], ids=["few-rows", "cells-that-are-seldom-left", "shallow-traps-behind-tight-edges"]
)
def test_no_tight_group_is_missed(seed):
    rows, n_components = clusters_with_tight_groups(seed)
    model = eigenfold.fit(rows, n_components=n_components, workers=1)
    reference.assert_solved(model, reference.spectrum_of(model, extra=14))
    assert model.report.passes < 70


def test_a_widespread_vector_is_found_among_more_traps_than_the_block_holds(monkeypatch):
    rng = np.random.default_rng(0)
    bulk = reference.noise(20_000, 10) + 3.6 * np.eye(10)[0] * rng.choice([-1, 1], (20_000, 1))
    groups = bulk[:60, None] + rng.normal(size=(60, 1, 10)) / 2 + rng.normal(size=(60, 40, 10)) / 8
    starts, start = [], coarse.CoarseProblem.start_beside_traps
    monkeypatch.setattr(
        coarse.CoarseProblem, "start_beside_traps", lambda *given: starts.append(start(*given)) or starts[0]
    )
    model = eigenfold.fit(np.vstack([bulk, *groups]))
    assert starts[0] is not None
    reference.assert_solved(model, reference.spectrum_of(model, extra=20))
    sides = np.asarray(model.eigenvectors)[:20_000].T @ np.sign(bulk[:, 0]) / 20_000
    assert np.linalg.norm(sides) > 0.8


def angle_error(**settings):
    """The largest error in degrees, on a circle sampled ten times as densely on one side as on the other."""
    grid = np.linspace(0, 2 * np.pi, 20_001)
    shares = np.cumsum(11 + 9 * np.cos(grid))
    angles = np.interp(np.random.default_rng(0).uniform(size=3000), shares / shares[-1], grid)
    x, y = np.asarray(eigenfold.fit(reference.on_circles(angles), n_components=2, **settings).embedding).T
    turns = [np.exp(1j * (sign * np.arctan2(y, x) - angles)) for sign in (1, -1)]
    return min(np.degrees(np.abs(np.angle(turn / turn.mean()))).max() for turn in turns)


def test_a_global_bandwidth_with_alpha_1_removes_density():
    assert angle_error(bandwidth="global", alpha=1) < 2


@pytest.mark.parametrize(
    "settings", [{"bandwidth": "global", "alpha": 0}, {"bandwidth": "adaptive"}], ids=str
)
def test_other_kernels_follow_density(settings):
    assert angle_error(**settings) > 10


def test_two_components_of_a_rectangle_are_its_two_sides():
    rows = reference.rectangle(3000)
    embedding = np.asarray(eigenfold.fit(rows, n_components=2).embedding)
    cosines = np.cos(np.pi * rows / (1.6, 1))
    assert np.abs(np.diag(np.corrcoef(embedding.T, cosines.T), 2)).min() > 0.97


def test_a_solver_out_of_passes_says_so_and_publishes_nothing(store, caplog):
    with (
        caplog.at_level(logging.INFO, "eigenfold"),
        pytest.raises(ConvergenceError, match="raise max_passes"),
    ):
        eigenfold.fit(reference.roll(3000), store, tolerance=1e-6, max_passes=15)
    assert any(message.startswith("pass ") for message in caplog.messages)
    with pytest.raises(eigenfold.EigenfoldError, match="no current version"):
        eigenfold.load(store)


def test_vectors_that_sit_out_a_round_are_still_right(monkeypatch):
    widths, filtered = [], rounds.filtered

    def watched(runner, operator, vectors, *rest):
        widths.append(vectors.get(0, "x").shape[1])
        return filtered(runner, operator, vectors, *rest)

    monkeypatch.setattr(rounds, "filtered", watched)
    reference.assert_solved(eigenfold.fit(reference.clusters(12_000), n_components=32))
    assert min(widths) < widths[0]


def test_vectors_that_do_not_fit_in_memory_come_out_the_same(monkeypatch):
    rows = reference.clusters(12_000)
    expected = np.asarray(eigenfold.fit(rows, workers=2).embedding)
    monkeypatch.setattr(budget, "_KEPT_SHARE", 1e-4)
    np.testing.assert_array_equal(eigenfold.fit(rows, workers=2).embedding, expected)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_block_that_ends_among_nearly_equal_eigenvalues_is_within_one_percent(seed):
    model = eigenfold.fit(reference.noise(12_000, 10, seed), n_components=24)
    reference.assert_solved(model, reference.spectrum_of(model, extra=24))
