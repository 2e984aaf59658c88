"""Projection agrees with the fit, and with itself."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import eigenfold
import reference
from eigenfold import RowStatus
from eigenfold_core.errors import InputError
from eigenfold_core.manifest import CodeRecord
from eigenfold_core.projectors import base, load_projector
from eigenfold_workers.landmarks.index import _EXACT_UP_TO

# a maker of n rows for a seed, n, settings
KINDS = {
    "exact": (reference.roll, 2000, {}),
    "beam": (reference.clusters, 12_000, {}),
    "subset": (reference.roll, 20_000, {"landmarks": 3000}),
    "cosine": (reference.clusters, 2000, {"metric": "cosine"}),
    "pca": (reference.clusters, 4000, {"method": "pca"}),
}


@cache
def fitted(kind):
    """A model, its rows, and as many new rows of the same distribution."""
    make, n, settings = KINDS[kind]
    rows = make(n)
    return eigenfold.fit(rows, n_components=4, **settings), rows, make(4000, seed=1)


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "laplacian"},
        {"method": "pca"},
        {"metric": "cosine"},
        {"metric": "manhattan", "recall": 1},
        {"bandwidth": "global"},
        {"bandwidth": 0.3},
        {"alpha": 0},
        {"t": 0.5},
        {"t": 10},
    ],
    ids=str,
)
def test_training_rows_come_back_one_at_a_time(settings):
    rows, order = reference.s_curve(500), np.random.default_rng(0).permutation(500)
    model = eigenfold.fit(rows, n_neighbors=12, n_components=3, **settings)
    found = np.vstack([model.project(row).coordinates for row in rows[order]])
    assert reference.relative_rms(found, np.asarray(model.embedding)[order]) < 0.002


@pytest.mark.parametrize("n", [_EXACT_UP_TO, _EXACT_UP_TO + 1, 12_000])
def test_training_rows_come_back_on_both_sides_of_the_exact_search(n):
    rows = reference.clusters(n)
    model = eigenfold.fit(rows)
    error = reference.relative_rms(model.project(rows).coordinates, model.embedding)
    assert (model.manifest.projector.beam == 0) == (n <= _EXACT_UP_TO)
    assert error < 0.02
    assert model.report.projection_error == pytest.approx(error, abs=0.01)


def test_real_cells_come_back(real_data):
    rows = np.log1p(np.load(real_data("paul15.npz"))["X"])
    model = eigenfold.fit(rows)
    assert reference.relative_rms(model.project(rows).coordinates, model.embedding) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_answer_does_not_depend_on_its_batch(kind):
    model, _, new = fitted(kind)
    new, far = new[:50], 1000 + 100 * reference.noise(500, new.shape[1])

    def answers(rows):
        result = model.project(rows)
        return np.column_stack([result.coordinates, result.novelty])

    together = answers(new)
    assert_same(np.vstack([answers(row) for row in new]), together)
    assert_same(answers(new[::-1])[::-1], together)
    assert_same(answers(np.vstack([far, new, far]))[500:550], together)


def test_a_batch_taken_in_steps_keeps_its_order(monkeypatch):
    model, _, new = fitted("exact")
    expected = model.project(new[:100]).coordinates
    monkeypatch.setattr(base, "_STEP_VALUES", 3 * 33)
    assert_same(model.project(new[:100]).coordinates, expected)


def test_new_rows_land_where_a_fit_with_them_puts_them():
    rows = reference.rectangle(4200)
    whole = np.asarray(eigenfold.fit(rows, n_components=2).embedding)
    model = eigenfold.fit(rows[:4000], n_components=2)
    matrix = np.linalg.lstsq(np.asarray(model.embedding), whole[:4000])[0]
    assert reference.relative_rms(model.project(rows[4000:]).coordinates @ matrix, whole[4000:]) < 0.05


def test_projection_is_continuous_under_exact_search():
    """Zoom in on the largest step along a line. A jump would keep its size."""
    model, ends = eigenfold.fit(reference.rectangle(300), n_components=2), np.array([[0.3, 0.2], [0.9, 0.7]])
    largest = []
    for count in (5000, 100, 100):
        points = np.linspace(*ends, count)
        steps = np.abs(np.diff(model.project(points).coordinates, axis=0)).max(axis=1)
        ends = points[steps.argmax() :][:2]
        largest.append(steps.max())
    assert largest[-1] < largest[0] / 20


@pytest.mark.parametrize("kind", KINDS)
def test_about_one_percent_of_ordinary_rows_are_novel(kind):
    model, _, new = fitted(kind)
    assert 0.002 < model.project(new).is_novel.mean() < 0.025


@pytest.mark.parametrize("settings", [{}, {"bandwidth": 1.0}, {"landmarks": 100}, {"method": "pca"}], ids=str)
def test_far_points_get_finite_coordinates_and_rising_novelty(settings):
    rows = reference.rectangle(500, (1,) * 32)
    result = eigenfold.fit(rows, n_components=4, **settings).project(np.outer([10, 1e3, 1e6, 1e300], rows[0]))
    assert np.isfinite(result.coordinates).all()
    assert result.is_novel.all()
    assert (np.diff(result.novelty) > 0).all()


@pytest.mark.parametrize("method", ["diffusion", "pca"])
def test_a_withheld_cluster_is_novel(method):
    rows = reference.blobs([1000, 200], apart=12)
    assert eigenfold.fit(rows[:1000], method=method, n_components=2).project(rows[1000:]).is_novel.all()


@pytest.mark.parametrize("kind", KINDS)
def test_bad_rows_get_a_status_and_spoil_no_other(kind):
    model, _, new = fitted(kind)
    rows = new[:1000].copy()
    rows[10], rows[20, 1], rows[30, 2] = 0, np.nan, -np.inf
    result, expected = model.project(rows), np.zeros(1000)
    expected[[10, 20, 30]] = RowStatus.ZERO_VECTOR * (kind == "cosine"), *[RowStatus.NOT_FINITE] * 2
    np.testing.assert_array_equal(result.status, expected)
    np.testing.assert_array_equal(np.isfinite(result.coordinates).all(axis=1), result.ok)
    assert_same(result.coordinates[31:], model.project(new[31:1000]).coordinates)


def test_a_row_that_shares_no_feature_with_the_fit_is_novel():
    model = eigenfold.fit(np.pad(reference.s_curve(500), ((0, 0), (0, 1))), metric="cosine", n_components=2)
    result = model.project([0, 0, 0, 1])
    assert (result.ok & result.is_novel).all()
    assert np.isfinite(result.coordinates).all()


def test_a_subset_of_landmarks_reports_its_true_error():
    model, rows, _ = fitted("subset")
    error = reference.relative_rms(model.project(rows).coordinates, model.embedding)
    assert model.report.landmarks == pytest.approx(3000, abs=30)
    assert error < 0.03
    assert error / 2 < model.report.projection_error < 2 * error


@pytest.mark.parametrize("landmarks", [16, 499, 500, 10_000])
def test_any_allowed_number_of_landmarks_works_and_leaves_the_embedding_alone(landmarks):
    rows = reference.rectangle(500)
    model = eigenfold.fit(rows, n_components=2, landmarks=landmarks)
    assert model.report.landmarks == min(landmarks, 500)
    np.testing.assert_array_equal(model.embedding, eigenfold.fit(rows, n_components=2).embedding)
    error = reference.relative_rms(model.project(rows).coordinates, model.embedding)
    assert error < (0.6 if landmarks == 16 else 0.05)


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("method", ["diffusion", "pca"])
def test_neither_the_input_nor_the_model_is_changed(store, contents, method, writeable):
    rows = reference.clusters(500)
    rows.flags.writeable = writeable
    model = eigenfold.fit(rows, store, method=method, metric="cosine", n_components=2)
    stored, first = contents(store), model.project(rows).coordinates
    np.testing.assert_array_equal(model.project(rows).coordinates, first)
    np.testing.assert_array_equal(rows, reference.clusters(500))
    assert rows.flags.writeable == writeable
    assert contents(store) == stored


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.float64, np.ndarray.tolist, lambda x: x.astype(">f4")]
)
def test_queries_of_any_layout_get_the_same_answer(convert):
    model, _, new = fitted("exact")
    assert_same(model.project(convert(new[:20])).coordinates, model.project(new[:20]).coordinates)


@pytest.mark.parametrize("kind", ["exact", "pca"])
def test_an_empty_batch_gets_an_empty_answer(kind):
    model, rows, _ = fitted(kind)
    result = model.project(rows[:0])
    assert (result.coordinates.shape, result.novelty.shape, result.version) == ((0, 4), (0,), model.version)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.ones((5, 4)), "4 features but the model was fitted on 3"),
        (np.ones((2, 2, 3)), "6 features"),
        (1.0, "not a point"),
        ([[1, 2, 3], [1, 2]], "different lengths"),
        (["a", "b", "c"], "floats or integers"),
        (np.ones(3, complex), "floats or integers"),
        (np.ma.masked_equal([1, 2, -999], -999), "masked"),
    ],
)
def test_unusable_queries_are_refused(points, message):
    with pytest.raises(InputError, match=message):
        fitted("exact")[0].project(points)


def test_rows_that_carry_a_vector_alone_stay_landmarks():
    groups = [3 * axis + reference.noise(60, 6, seed) / 20 for seed, axis in enumerate(np.eye(6), 1)]
    rows = np.vstack([reference.noise(12_000, 6), *groups])
    model = eigenfold.fit(rows, n_components=6, landmarks=1500)
    assert model.report.landmarks <= 1500
    assert reference.relative_rms(model.project(rows[12_000:]).coordinates, model.embedding[12_000:]) < 0.05


def test_a_subset_does_not_reach_across_gaps_that_the_graph_respects():
    """Each group has more rows than neighbours, and fewer landmarks."""
    centres = np.repeat(reference.noise(300, 8, seed=1), 40, axis=0)
    rows = centres + reference.noise(12_000, 8) / 7
    model = eigenfold.fit(rows, n_components=4, landmarks=1200)
    error = reference.relative_rms(model.project(rows).coordinates, model.embedding)
    assert error < 0.03


@pytest.mark.parametrize(("features", "code_bytes"), [(50, 64), (300, 192)])
def test_landmarks_give_the_same_answers_with_their_codes_as_without(features, code_bytes):
    rows, new = np.split(np.sin(reference.noise(6500, 8) @ reference.noise(8, features, seed=1) / 3), [6000])
    rows[:200] = rows[0] + (rows[:200] - rows[0]) / 1000  # closer together than a code can tell
    new = np.vstack([new, rows[:50], 2 * new[:5], 1e9 * new[:5]])
    coded = load_projector(eigenfold.fit(rows, n_components=4)._version)
    assert coded.arrays["coded_rows"].shape == (6000, code_bytes)
    plain = type(coded)(coded.record.model_copy(update={"codes": CodeRecord()}), coded.arrays, "euclidean")
    found, expected = coded.project(new), plain.project(new)
    is_same = (found.coordinates == expected.coordinates).all(axis=1)
    assert is_same.mean() > 0.9 and is_same[500:550].all() and is_same[-5:].all()
    assert reference.relative_rms(found.coordinates[:-5], expected.coordinates[:-5]) < 0.005
    assert np.mean(found.novelty == expected.novelty) > 0.98  # the two searches may miss different landmarks


def test_codes_that_were_stored_without_sizes_are_ignored():
    rows = reference.noise(6000, 8) @ reference.noise(8, 64, seed=1)
    coded = load_projector(eigenfold.fit(rows, n_components=4)._version)
    earlier = dict(coded.arrays)
    earlier["codes"], earlier["code_reaches"] = earlier.pop("coded_rows"), earlier.pop("code_sizes")[:, 1]
    plain = type(coded)(coded.record.model_copy(update={"codes": CodeRecord()}), coded.arrays, "euclidean")
    found = type(coded)(coded.record, earlier, "euclidean").project(rows[:200])
    np.testing.assert_array_equal(found.coordinates, plain.project(rows[:200]).coordinates)


def test_a_thin_manifold_has_no_codes():
    model = eigenfold.fit(reference.rectangle(20_000, (100, 1)) @ reference.noise(2, 64), n_components=2)
    assert model.manifest.projector.codes == CodeRecord()


@pytest.mark.parametrize(
    ("settings", "t"),
    [
        ({}, None),
        ({}, 3),
        ({"metric": "cosine"}, None),
        ({"standardize": True}, None),
        ({"clusters": 3}, None),
    ],
)
def test_a_point_alone_gets_its_answer_in_a_batch_from_any_thread(settings, t):
    rows = reference.noise(6200, 48).astype(np.float32)
    projector = eigenfold.fit(rows[200:], n_components=3, **settings)._projector.asked(t=t)
    rows[0], rows[1, 5] = 0, np.nan
    batch = projector.project(rows[:200])
    with ThreadPoolExecutor(4) as pool:
        coordinates, novelty, status, clusters = zip(
            *pool.map(projector.project_point, rows[:200]), strict=True
        )
    np.testing.assert_array_equal(coordinates, batch.coordinates)
    np.testing.assert_array_equal(novelty, batch.novelty)
    np.testing.assert_array_equal(status, batch.status)
    assert list(clusters) == ([None] * 200 if batch.clusters is None else batch.clusters.tolist())
    with pytest.raises(InputError, match="have 1 features"):
        projector.project_point(rows[2, :1])
