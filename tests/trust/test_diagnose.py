"""`diagnose` and each fit's own judgement, on data whose faults are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness

import eigenfold
import reference
from eigenfold.verdict import verdict_of
from eigenfold_core import quality
from eigenfold_workers.diagnosis import examine
from reference import affine_r2, roll_with_truth


def flat_torus(n, dimension):
    return reference.on_circles(*np.random.default_rng(0).uniform(0, 2 * np.pi, (dimension, n)))


@pytest.mark.parametrize("dimension", reference.slow_except(range(1, 9), 1, 2, 8))
@pytest.mark.parametrize("shape", [reference.sphere, flat_torus])
def test_both_dimension_estimates_are_within_15_percent(shape, dimension, monkeypatch):
    monkeypatch.setattr(
        "eigenfold_workers.diagnosis.examine._Sample._vectors", lambda *_: None
    )  # spares time
    found = eigenfold.diagnose(reference.turned(shape(10_000, dimension), 24))
    finest = found.scales[0]
    np.testing.assert_allclose([found.dimension, finest.likelihood, finest.ratio], dimension, rtol=0.15)
    assert found.n_suspects == 0 and "lie near a manifold" in found.verdict[0]


@pytest.mark.parametrize(("n", "noise", "k"), [(1500, 0.6, 15), (1000, 0.3, 25), (3000, 0.7, 15)])
def test_a_short_circuit_is_named_and_the_suggestion_unrolls_it(n, noise, k):
    rows, truth = roll_with_truth(n, noise=noise)
    found = eigenfold.diagnose(rows, n_neighbors=k)
    assert "short circuits" in " ".join(found.verdict)
    assert all(abs(truth[a, 0] - truth[b, 0]) > 20 for a, b in (edge.rows for edge in found.suspects))

    def arc_explained(**settings):
        return affine_r2(eigenfold.fit(rows, method="isomap", **settings).embedding[:, :2], truth)[0]

    assert arc_explained(n_neighbors=k) < 0.95
    assert arc_explained(**found.suggested) > 0.99
    assert arc_explained(n_neighbors="auto") > 0.99


def test_a_bridge_across_a_horseshoe_is_listed_and_pruned():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0.5, 2 * np.pi - 0.5, 3000)
    shoe = reference.on_circles(angles) * rng.uniform(0.9, 1.1, (3000, 1))
    rows = np.vstack([shoe, np.column_stack([np.full(10, np.cos(0.5)), np.linspace(-0.4, 0.4, 10)])])
    suspects = eigenfold.diagnose(rows).suspects
    assert suspects and all(max(edge.rows) >= 3000 for edge in suspects)
    bridged, pruned = (
        eigenfold.fit(rows, method="isomap", n_components=1, edges=e) for e in ("union", "mutual")
    )
    assert (
        affine_r2(bridged.embedding[:3000], angles) < 0.9
        and affine_r2(pruned.embedding[:3000], angles) > 0.99
    )


def test_clean_data_has_a_stable_range_and_no_faults():
    found = eigenfold.diagnose(reference.roll(5000))
    assert found.stable_neighbors[0] <= 15 < found.stable_neighbors[1] and found.stable_bandwidths
    assert (found.n_suspects, found.pieces, found.suggested["n_neighbors"]) == (0, [5000], 15)


def test_pieces_and_copies_are_counted():
    rows = reference.blobs([600, 400])
    found = eigenfold.diagnose(np.vstack([rows, rows[:250]]))
    assert (found.pieces, found.distinct_rows, found.n_suspects) == ([600, 400], 1000, 0)
    assert "20.0% of the rows are copies" in " ".join(found.verdict)


def test_more_pieces_than_are_listed_are_counted(monkeypatch):
    monkeypatch.setattr("eigenfold_workers.diagnosis.examine._Sample._vectors", lambda *_: None)
    centres = 100 * np.indices((12, 10)).reshape(2, -1).T
    found = eigenfold.diagnose(centres.repeat(40, axis=0) + reference.noise(4800, 2))
    assert "the graph has 120 pieces" in " ".join(found.verdict)
    assert (found.n_pieces, found.pieces) == (120, [40] * 100)


@pytest.fixture
def diagnosed(monkeypatch):
    """The diagnoses that are made, as they are made."""
    made, diagnose = [], examine.diagnose
    monkeypatch.setattr(examine, "diagnose", lambda *given: made.append(diagnose(*given)) or made[-1])
    return made


def test_a_plan_with_automatic_neighbours_makes_no_diagnosis(diagnosed):
    rows = reference.roll(500)
    assert eigenfold.plan(rows, n_neighbors="auto").store_bytes == eigenfold.plan(rows).store_bytes
    assert diagnosed == []


def test_automatic_neighbours_do_not_take_the_weights_for_a_feature(diagnosed):
    table = pd.DataFrame(reference.curve(400)).add_prefix("x")
    weights = np.random.default_rng(0).uniform(1, 100, 400)
    eigenfold.fit(table.assign(mass=weights), weights="mass", n_neighbors="auto", n_components=2)
    assert diagnosed[0].scales == eigenfold.diagnose(table).scales


@pytest.mark.parametrize(("method", "edges"), [("isomap", "mutual"), ("lle", "union"), ("pca", "union")])
def test_automatic_neighbours_prune_edges_only_where_the_method_can(method, edges, monkeypatch):
    found = SimpleNamespace(suggested={"n_neighbors": 12, "edges": "mutual"})
    monkeypatch.setattr(examine, "diagnose", lambda *_: found)
    settings = eigenfold.fit(
        reference.s_curve(300), method=method, n_components=2, n_neighbors="auto"
    ).settings
    assert (settings.n_neighbors, settings.edges) == (12, edges)


@pytest.mark.parametrize("features", [6, 30, 300])
def test_pure_noise_is_called_that(features):
    rows = reference.noise(2000, features)
    assert "no low-dimensional structure" in eigenfold.diagnose(rows).verdict[0]
    verdict = verdict_of(eigenfold.fit(rows, n_components=4).manifest)
    assert verdict.level == "bad" and "no low-dimensional structure" in verdict.cautions[0]


def test_a_high_dimension_comes_with_a_caution():
    assert (
        "estimates run low"
        in eigenfold.diagnose(reference.turned(reference.sphere(2000, 14), 200)).verdict[0]
    )


def test_the_harmonics_of_a_long_strip_are_marked():
    """cos(jπx / 4.5) for j = 1 to 4 come before cos(πy), and all later ones are products of those."""
    model = eigenfold.fit(reference.rectangle(8000, (4.5, 1)), n_components=8, bandwidth="global")
    assert model.report.quality.harmonics == [2, 3, 4, 6, 7, 8]
    assert verdict_of(model.manifest).level == "good"
    assert np.argmax(model.report.gaps) == 0


def test_a_coordinate_on_a_few_outliers_is_marked():
    rows = reference.noise(3000, 5) * [3, 2, 0.1, 0.1, 0.1]
    rows[:4, 4] = 40
    assert eigenfold.fit(rows, method="pca", n_components=4).report.quality.localised == [3]


def test_trustworthiness_and_continuity_are_scikit_learns():
    rows = reference.roll(300)
    given, flat = (cdist(points, points) + np.diag([np.inf] * 300) for points in (rows, rows[:, :2]))
    assert quality.neighborhood_score(given, flat, 10) == pytest.approx(
        trustworthiness(rows, rows[:, :2], n_neighbors=10)
    )
    judged = eigenfold.fit(reference.roll(3000), method="isomap", n_components=2).report.quality
    assert min(judged.trustworthiness, judged.continuity) > 0.99 > 0.98 > judged.pca_trustworthiness


@pytest.mark.parametrize(
    "settings",
    [{}, {"landmarks": 3000}, {"method": "ltsa"}, {"method": "pca"}, {"method": "kernel-pca"}],
    ids=str,
)
@pytest.mark.parametrize("make", [reference.roll, reference.clusters])
def test_novelty_marks_few_ordinary_rows_and_nearly_all_strays(make, settings):
    rows = make(18_000, 24)
    model = eigenfold.fit(rows[:12_000], **{"n_components": 4} | settings)
    strays = rows[12_000:13_000] + reference.noise(1000, 24) * rows.std()
    assert 0.005 <= model.project(rows[12_000:]).is_novel.mean() <= 0.02
    assert model.project(strays).is_novel.mean() >= 0.95
