"""Nothing moves the served coordinates unless it passed its checks or was asked to."""

import json
import shutil

import numpy as np
import pytest

import eigenfold
from eigenfold_core.manifest import Report
from eigenfold_core.store import Store
from eigenfold_workers.gate import failed_checks
from reference import noise
from refit.helpers import SMALL, current, damage, files_of, moved, save, sheet

ROWS = sheet(1500)
SMALL_FLAGS = "--components", 3, "--neighbors", 12
HELD_BACK = 3


@pytest.fixture
def rows(tmp_path):
    return save(tmp_path / "rows.zarr", ROWS)


@pytest.fixture
def served(rows, store):
    return eigenfold.fit(rows, store, **SMALL)


@pytest.mark.parametrize(
    ("tonight", "reason"),
    [
        pytest.param(noise(1500, 6), "moved by", id="another distribution"),
        pytest.param(ROWS[ROWS[:, 0] > np.median(ROWS[:, 0])], "moved by", id="half the manifold"),
        pytest.param(ROWS * 1000, "moved by", id="other units"),
        pytest.param(ROWS * np.float32(1e30), "moved by|too large", id="huge values"),
        pytest.param(ROWS[:, :5], "number of features", id="a lost column"),
    ],
)
def test_a_candidate_that_fails_is_kept_but_not_served(served, rows, store, tonight, reason):
    save(rows, tonight)
    with pytest.warns(eigenfold.HeldBackWarning, match=reason):
        candidate = eigenfold.refit(store)
    assert current(store) == served.version
    kept = eigenfold.load(store, candidate.version)
    assert kept.report.held_back and np.isfinite(kept.embedding).all()


def test_the_command_says_why_and_how_to_serve_it(served, rows, store, cli):
    save(rows, noise(1500, 6))
    result = cli("refit", store, "--json")
    printed = json.loads(result.out)
    assert result.code == HELD_BACK and not printed["promoted"] and "moved by" in printed["held_back"][0]
    assert f"eigenfold promote STORE {printed['version']}" in result.err
    assert "moved by" in cli("inspect", store, "--version", printed["version"]).out
    assert [v["state"] for v in json.loads(cli("versions", store, "--json").out)] == ["current", "held back"]


def test_max_drift_decides_and_a_refused_input_is_not_fitted_twice(served, rows, store, cli):
    save(rows, ROWS[30:])
    assert cli("refit", store, "--max-drift", 0.0001).code == HELD_BACK
    before = files_of(store)
    assert cli("refit", store, "--max-drift", 0.0001).code == HELD_BACK
    assert files_of(store) == before
    assert cli("refit", store).code == 0 and current(store) != served.version


def test_the_next_night_does_not_undo_a_rollback(served, rows, store, cli):
    save(rows, ROWS[30:])
    assert cli("refit", store).code == cli("rollback", store).code == 0
    result = cli("refit", store)
    assert result.code == HELD_BACK and "rolled back" in result.err and current(store) == served.version
    save(rows, ROWS[40:])
    assert cli("refit", store).code == 0 and current(store) != served.version


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [(0.001, 0.04, True), (0.1, 0.14, True), (0.001, 0.06, False), (0.1, 0.16, False), (0.1, np.nan, False)],
)
def test_projection_error_may_not_grow_by_half(before, after, passes):
    fields = {"rows": 1, "solver": "direct", "residuals": [], "errors": []}
    reports = [Report(projection_error=error, **fields) for error in (after, before)]
    assert (failed_checks(*reports, max_drift=0.2) == []) == passes


def test_too_few_landmarks_are_held_back(served, store):
    with pytest.warns(eigenfold.HeldBackWarning, match="projection error rose"):
        eigenfold.fit(ROWS, store, landmarks=16, max_drift=10, **SMALL)
    assert current(store) == served.version


@pytest.mark.parametrize("flags", [(), ("--promote",)])
def test_a_fit_that_does_not_converge_is_never_served(served, rows, store, cli, flags):
    save(rows, ROWS[30:])
    result = cli("fit", rows, store, *SMALL_FLAGS, "--max-passes", 2, "--tolerance", 1e-5, *flags)
    assert result.code == HELD_BACK and "raise max_passes" in result.err
    assert Store(store).names() == [current(store)] == [served.version]


def test_corrupt_input_is_an_error_that_leaves_the_store_alone(served, rows, store, cli):
    (rows / "c/1/0").write_bytes(b"half written")
    before, result = files_of(store), cli("refit", store)
    assert result.code == 1 and "cannot read rows" in result.err and files_of(store) == before


def test_a_plain_fit_is_aligned_like_a_refit(served, store):
    model = eigenfold.fit(ROWS[30:], store, seed=5, solver="lanczos", **SMALL)
    assert current(store) == model.version
    assert moved(model.embedding, served.embedding[30:]) < 0.05


@pytest.mark.parametrize(
    "flags",
    [("--method", "pca"), ("--components", 2), ("--neighbors", 20), ("--t", 3), ("--metric", "cosine")],
    ids=lambda flags: flags[0],
)
def test_a_plain_fit_with_another_meaning_waits_for_promote(served, rows, store, cli, flags):
    result = cli("fit", rows, store, *SMALL_FLAGS, *flags)
    assert result.code == HELD_BACK and flags[0].strip("-") in result.err.splitlines()[-1]
    assert current(store) == served.version
    assert cli("fit", rows, store, *SMALL_FLAGS, *flags, "--promote").code == 0
    assert current(store) != served.version and eigenfold.load(store).report.drift is None


def test_a_new_frame_waits_for_promote(served, rows, store, cli):
    save(rows, ROWS[30:])
    assert cli("refit", store, "--new-frame").code == HELD_BACK and current(store) == served.version


def test_promote_overrides_the_gate_and_still_aligns(served, store):
    model = eigenfold.refit(store, ROWS[30:], max_drift=1e-6, promote=True)
    assert current(store) == model.version and model.report.held_back
    assert moved(model.embedding, served.embedding[30:]) < 0.05


DAMAGES = {
    "manifest": lambda store, name: damage(store, name, "manifest.json"),
    "projector": lambda store, name: damage(store, name, "projector/values/c/0/0"),
    "folder": lambda store, name: shutil.rmtree(store / "versions" / name),
}


@pytest.mark.parametrize("part", DAMAGES)
def test_a_fit_over_a_damaged_version_waits_for_promote(served, rows, store, cli, part):
    DAMAGES[part](store, served.version)
    result = cli("fit", rows, store, *SMALL_FLAGS)
    assert result.code == HELD_BACK and "damaged" in result.err.splitlines()[-1]
    assert current(store) == served.version
    assert cli("fit", rows, store, *SMALL_FLAGS, "--promote").code == 0
    assert eigenfold.load(store).version != served.version


@pytest.mark.parametrize("part", DAMAGES)
def test_a_rollback_and_a_refit_mend_a_damaged_store_in_the_same_frame(served, rows, store, cli, part):
    broken = eigenfold.refit(store, save(rows, ROWS[30:]))
    DAMAGES[part](store, broken.version)
    assert cli("rollback", store).code == cli("refit", store).code == 0
    assert moved(eigenfold.load(store).embedding, served.embedding[30:]) < 0.05
