"""A re-fit follows every kind of change to the rows, and is as good as a cold fit."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest

import eigenfold
from reference import assert_solved, clusters, noise, recall, relative_rms
from refit.helpers import SMALL, current, damage, files_of, moved, save, sheet

N = 3000
CHANGES = {  # today's rows, as numbers into a pool whose first N were yesterday's
    "appended": np.arange(N + 150),
    "prepended": np.r_[N : N + 150, :N],
    "removed": np.delete(np.arange(N), np.s_[::25]),
    "replaced": np.where(np.arange(N) % 50, np.arange(N), N + np.arange(N) // 50),
    "shuffled": np.random.default_rng(0).permutation(N),
    "copied": np.r_[:N, :60],
    "more than doubled": np.arange(3 * N),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_row_keeps_its_coordinates(store, change):
    pool, today = sheet(3 * N), CHANGES[change]
    before, after = eigenfold.fit(pool[:N], store, **SMALL), eigenfold.refit(store, pool[today])
    assert current(store) == after.version != before.version
    assert after.embedding.shape == (len(today), 3) and after.settings == before.settings
    most = {"shuffled": 0.005, "more than doubled": 0.12}.get(change, 0.05)
    assert (
        moved(np.asarray(after.embedding)[today < N], np.asarray(before.embedding)[today[today < N]]) < most
    )


@pytest.mark.parametrize("landmarks", ["all", 500])
def test_nothing_of_a_removed_row_is_left_after_a_prune(store, cli, landmarks):
    rows = sheet(N)
    rows[:20] += np.arange(1, 21, dtype=np.float32)[:, None] * 3  # outliers, alone in their cells

    def stored_rows():
        """Those with any value in the store. The model scales by a power of two, which keeps the mantissa."""
        words = [np.frombuffer(data, np.uint32, len(data) // 4) for data in files_of(store).values()]
        pairs = [(w[:-1] & 0x7FFFFF).astype(np.int64) << 23 | w[1:] & 0x7FFFFF for w in words]
        first, second = (rows.view(np.uint32)[:, :2] & 0x7FFFFF).astype(np.int64).T
        return np.flatnonzero(np.isin(first << 23 | second, np.concatenate(pairs)))

    eigenfold.fit(rows, store, landmarks=landmarks, **SMALL)
    removed = np.union1d(stored_rows()[:60], np.arange(20))
    assert len(removed) >= 60
    eigenfold.refit(store, np.delete(rows, removed, axis=0), promote=True)
    cli("prune", store, "--keep", 0)
    assert len(stored_rows()) >= 400
    assert not np.isin(removed, stored_rows()).any()


def test_a_removed_row_that_was_a_centre_is_not_carried_over(store):
    rows = np.random.default_rng(0).random((4000, 6), np.float32)
    rows[7] += 1000

    def farthest_centre(model):
        return np.abs(model._version.array("graph/regions").read()).max()

    before = farthest_centre(eigenfold.fit(rows, store, **SMALL))
    assert farthest_centre(eigenfold.refit(store, np.delete(rows, 7, axis=0), promote=True)) < before / 100


@pytest.mark.parametrize("before", [1, 0.9])
def test_a_recall_of_one_is_exact_after_a_refit(store, before):
    pool = noise(12_240, 16)
    eigenfold.fit(pool[:12_000], store, recall=before, n_components=2)
    exact = eigenfold.fit(pool[240:], recall=1, n_components=2).neighbors()[1]
    again = eigenfold.fit(pool[240:], store, recall=1, n_components=2, promote=True)
    np.testing.assert_array_equal(again.neighbors()[1], exact)


def test_unchanged_input_changes_nothing(store, tmp_path, cli):
    model = eigenfold.fit(save(tmp_path / "rows.zarr", sheet(500)), store, **SMALL)
    save(tmp_path / "rows.zarr", sheet(500))
    before, result = files_of(store), cli("refit", store)
    assert result.code == 0 and "unchanged" in result.out and model.version in result.out
    assert "cells" not in result.err
    assert files_of(store) == before


def test_one_changed_value_is_noticed(store, tmp_path):
    model = eigenfold.fit(save(tmp_path / "rows.zarr", rows := sheet(500)), store, **SMALL)
    rows[321, 4] = np.nextafter(rows[321, 4], np.float32(9))
    save(tmp_path / "rows.zarr", rows)
    assert eigenfold.refit(store).version != model.version


@pytest.mark.parametrize(
    "key", ["embedding/c/0/0", "graph/lists/c/0/0", "frame/hashes/c/0", "frame/first/c/0/0"]
)
def test_unchanged_input_mends_a_damaged_version(store, key):
    eigenfold.fit(rows := sheet(1000), store, **SMALL)
    before = eigenfold.refit(store, rows[10:])
    wanted = np.asarray(before.embedding)
    damage(store, before.version, key)
    eigenfold.refit(store, rows[10:])
    assert moved(eigenfold.load(store).embedding, wanted) < 0.01


def tomorrow(rows, change):
    if change == "a new cluster":  # beside the others, and touching them
        edge = rows[rows[:, 0].argmax()]
        return np.vstack(
            [rows, edge + 0.3 * (clusters(400, count=1, seed=5) - clusters(400, count=1).mean(0))]
        )
    if change == "a hole":
        return rows[np.argsort(np.linalg.norm(rows - rows[0], axis=1))[600:]]
    return np.vstack([rows[240:], clusters(240, seed=9)])


@pytest.mark.parametrize("landmarks", ["all", 2000])
def test_the_old_vectors_spare_passes(store, landmarks):
    rows, settings = noise(12_240, 12), {"n_components": 6, "landmarks": landmarks}
    eigenfold.fit(rows[:-240], store, **settings)
    warm, cold = eigenfold.refit(store, rows[240:], promote=True), eigenfold.fit(rows[240:], **settings)
    assert warm.report.passes < cold.report.passes


def test_the_first_filter_grows_with_the_churn(store, caplog):
    pool, first_measured = noise(16_000, 6), []
    for changed in (0, 60, 400, 3000):
        caplog.clear()
        with caplog.at_level(logging.INFO, "eigenfold"):
            eigenfold.fit(pool[changed : 12_000 + changed], store, n_components=6, promote=True)
        first_measured.append(
            int(next(m for m in caplog.messages if m.startswith("pass "))[5:].split(":")[0])
        )
    assert first_measured[1:] == [11, 13, 17]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no such advice")
def test_a_refit_leaves_what_is_served_in_the_cache(store, monkeypatch):
    before, dropped = eigenfold.fit(rows := sheet(N), store, **SMALL), set()

    def note(descriptor, *_):
        dropped.add(Path(f"/proc/self/fd/{descriptor}").resolve().relative_to(store.resolve()).parts[:3])

    monkeypatch.setattr(os, "posix_fadvise", note)
    eigenfold.refit(store, rows[50:])
    assert dropped == {("versions", before.version, name) for name in ("graph", "eigenvectors", "embedding")}


@pytest.mark.parametrize(
    ("change", "landmarks"),
    [("churn", "all"), ("a new cluster", "all"), ("a hole", "all"), ("churn", 2000), ("a new cluster", 2000)],
)
def test_a_warm_fit_is_as_good_as_a_cold_one(store, caplog, change, landmarks):
    rows, settings = clusters(12_000), {"n_components": 6, "landmarks": landmarks}
    eigenfold.fit(rows, store, **settings)
    rows = tomorrow(rows, change)
    with caplog.at_level(logging.INFO, "eigenfold"):
        warm = eigenfold.refit(store, rows, promote=True)
    assert "reusing the neighbours" in caplog.text
    cold = eigenfold.fit(rows, **settings)

    found = [recall(rows, model.neighbors()[0]) for model in (warm, cold)]
    assert found[0] >= max(0.98, found[1] - 0.005)
    newest = np.asarray(warm.neighbors()[0])[-240:]
    nearest = np.argsort(((rows[-240:, None] - rows) ** 2).sum(axis=2), axis=1)[:, 1:16]
    assert np.mean([np.isin(a, b).mean() for a, b in zip(newest, nearest, strict=True)]) >= 0.96
    assert_solved(Unaligned(warm))
    errors = [relative_rms(m.project(rows).coordinates, m.embedding) for m in (warm, cold)]
    assert errors[0] < 1.25 * errors[1] + 0.005


class Unaligned:
    """A model whose embedding is its eigenvectors, which is what a solver's answer is compared with."""

    def __init__(self, model):
        self._model, self.embedding = model, model.eigenvectors

    def __getattr__(self, name):
        return getattr(self._model, name)


def test_recall_does_not_wear_off_over_the_nights(store):
    eigenfold.fit(rows := clusters(9000), store, n_components=2)
    for night in range(1, 6):
        model = eigenfold.refit(
            store, rows := np.vstack([rows[900:], clusters(900, seed=night)]), promote=True
        )
    assert recall(rows, model.neighbors()[0]) >= 0.98


def test_a_refit_refuses_other_settings_but_accepts_the_same(store):
    model = eigenfold.fit(rows := sheet(200), store, **SMALL)
    assert eigenfold.refit(store, rows, **SMALL).version == model.version
    with pytest.raises(eigenfold.EigenfoldError, match="use fit to change n_components"):
        eigenfold.refit(store, rows, n_components=2)


def test_a_refit_of_an_array_in_memory_asks_for_the_data(store):
    eigenfold.fit(sheet(200), store, **SMALL)
    with pytest.raises(eigenfold.EigenfoldError, match="pass the data"):
        eigenfold.refit(store)


def test_a_refit_of_a_mistyped_store_creates_nothing(store, cli):
    result = cli("refit", store)
    assert result.code == 1 and "check the path" in result.err and not store.exists()


@pytest.mark.parametrize("apart", [0, 4, 5.5, 7])
def test_a_refit_finds_the_eigenvector_that_new_rows_bring(store, apart):
    """The gaps are wide, so the previous vectors are only filtered, beside a rough coarse level."""
    rows, group = noise(25_000, 6), noise(500, 6, seed=1) / 2 + apart * np.eye(6, dtype=np.float32)[0]
    assert 1 - eigenfold.fit(rows, store, n_components=8).manifest.eigenvalues[-1] > 0.01
    assert_solved(eigenfold.refit(store, np.vstack([rows[500:], group]), promote=True, new_frame=True))


@pytest.mark.parametrize(("seed", "count", "apart"), [(2, 24, 0.73), (3, 18, 0.74)])
def test_a_few_new_rows_with_an_eigenvector_just_past_the_wanted_do_not_spoil_those(
    store, seed, count, apart
):
    rows = noise(20_000, 20) * np.linspace(1.2, 0.8, 20, dtype=np.float32)
    group = 0.55 * noise(count, 20, seed) + apart * 20**0.5 * np.eye(20, dtype=np.float32)[-1]
    eigenfold.fit(rows, store, n_components=8)
    assert_solved(
        eigenfold.refit(store, np.vstack([rows, group]), promote=True, new_frame=True), within=0.007
    )
