"""A fit that is killed, or finds its disk full, goes on where it stopped."""

import errno
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr

import eigenfold
from eigenfold_core.errors import ResourceError
from eigenfold_workers import draft
from eigenfold_workers.execution import journal
from reference import relative_rms
from scale.faults import at_message
from scale.harness import FLAGS, SETTINGS, STAGES, assert_same_model, assert_tidy, resumed, saved, with_fault


def killed(message, data, store, *flags, count=1):
    done = with_fault("kill_while_storing", message, "fit", data, store, *FLAGS, *flags, count=count)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return done


class InterruptedFitError(Exception):
    pass


def interrupted(message, data, store, **settings):
    def stop():
        raise InterruptedFitError

    with pytest.raises(InterruptedFitError), at_message(message, stop):
        eigenfold.fit(data, store, **SETTINGS | settings)


@pytest.mark.parametrize(
    ("message", "finished"),
    [
        ("scan: started", 0),
        *((f"{stage}: started", number) for number, stage in enumerate(STAGES)),
        ("write: started", 5),
        ("align: started", 5),
    ],
)
def test_a_killed_driver_resumes_to_the_same_model(message, finished, data, rows, store, undisturbed, caplog):
    killed(message, data, store)
    model = eigenfold.fit(data, store, **SETTINGS)
    assert resumed(caplog) == STAGES[:finished]
    assert_same_model(model, undisturbed, rows)
    assert_tidy(store)


def test_a_killed_solver_resumes_from_its_last_round(data, rows, store, caplog):
    expected = eigenfold.fit(data, **SETTINGS, tolerance=1e-4)
    rounds = [line for line in caplog.messages if line.startswith("pass ")]
    caplog.clear()
    killed("pass ", data, store, "--tolerance", 1e-4, count=2)
    model = eigenfold.fit(data, store, **SETTINGS, tolerance=1e-4)
    assert [line for line in caplog.messages if line.startswith("pass ")] == rounds[1:]
    assert_same_model(model, expected, rows)


def test_a_driver_killed_while_it_commits_leaves_one_version(data, rows, store, undisturbed):
    killed("write: done", data, store, count=2)
    assert_same_model(eigenfold.fit(data, store, **SETTINGS), undisturbed, rows)
    assert_tidy(store)


def test_a_stage_that_lost_a_file_is_done_again(data, rows, store, undisturbed, caplog):
    interrupted("solve: started", data, store)
    next(store.glob("scratch/*/lists-*/*")).unlink()
    model = eigenfold.fit(data, store, **SETTINGS)
    assert resumed(caplog) == ("cells",)
    assert_same_model(model, undisturbed, rows)


def test_landmarks_that_a_power_cut_damaged_are_not_published(data, rows, store, undisturbed, caplog):
    interrupted("write: started", data, store)
    next(store.glob("versions/*/*/rows/c/0/0")).write_bytes(b"")
    eigenfold.fit(data, store, **SETTINGS)
    assert resumed(caplog) == STAGES[:4]
    assert_same_model(eigenfold.load(store), undisturbed, rows)


def test_nothing_is_resumed_for_other_rows_at_the_same_path(rows, tmp_path, store, caplog):
    interrupted("solve: started", saved(rows, tmp_path / "rows.zarr"), store)
    changed = saved(rows[::-1], tmp_path / "rows.zarr", overwrite=True)
    model = eigenfold.fit(changed, store, **SETTINGS)
    assert resumed(caplog) == ()
    assert_same_model(model, eigenfold.fit(changed, **SETTINGS), rows)


def test_nothing_is_resumed_after_an_upgrade(data, rows, store, undisturbed, caplog, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(journal, "code_digest", lambda: "an earlier release")
        interrupted("write: started", data, store)
    model = eigenfold.fit(data, store, **SETTINGS)
    assert resumed(caplog) == ()
    assert_same_model(model, undisturbed, rows)
    assert_tidy(store)


@pytest.mark.parametrize(("before", "after", "kept"), [("1GB", "2GB", 3), ("2GB", "1GB", 0)])
def test_stages_are_resumed_if_their_blocks_fit_the_budget(before, after, kept, data, store, caplog):
    interrupted("solve: started", data, store, memory=before)
    eigenfold.fit(data, store, **SETTINGS, memory=after)
    assert resumed(caplog) == STAGES[:kept]


CHANGES = [{"alpha": 0.5}, {"method": "laplacian"}]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_another_kernel_or_method_resumes_from_the_graph(change, data, rows, store, caplog):
    interrupted("landmarks: started", data, store)
    model = eigenfold.fit(data, store, **SETTINGS, **change)
    assert resumed(caplog) == ("cells", "graph")
    assert_same_model(model, eigenfold.fit(data, **SETTINGS, **change), rows)
    assert_tidy(store)


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_another_kernel_or_method_takes_the_graph_of_the_current_version(change, data, store, caplog):
    settings = SETTINGS | {"landmarks": "all"}
    first = eigenfold.fit(data, store, **settings)
    caplog.clear()
    second = eigenfold.fit(data, store, **settings, **change, promote=True)
    assert not [line for line in caplog.messages if line.startswith("probing")]
    np.testing.assert_array_equal(np.asarray(second.neighbors()[0]), np.asarray(first.neighbors()[0]))
    assert relative_rms(second.embedding, eigenfold.fit(data, **settings, **change).embedding) < 0.01


@pytest.mark.parametrize(
    ("array", "finished"), [("projector/values", 3), ("graph/lists", 1), ("projector/rows", 0)]
)
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_damage_to_a_file_that_a_stage_shares_with_the_draft_voids_the_stage(
    array, finished, is_cut_short, data, rows, store, caplog
):
    interrupted("align: started", data, store, landmarks="all")
    with next(store.glob(f"versions/*/{array}/c/0/0")).open("r+b") as file:
        file.truncate(8192) if is_cut_short else file.write(bytes(4096))
    model = eigenfold.fit(data, store, **SETTINGS | {"landmarks": "all"})
    assert resumed(caplog) == STAGES[:finished]
    assert_same_model(model, eigenfold.fit(data, **SETTINGS | {"landmarks": "all"}), rows)


@pytest.mark.parametrize("case", ["usual", "scratch elsewhere", "another file system"])
def test_a_version_is_the_same_whether_it_shares_files_with_scratch_or_copies_them(
    case, data, store, tmp_path, monkeypatch
):
    def refuse(self, file, link=Path.hardlink_to):
        if "scratch" in file.relative_to(store).parts:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(self, file)

    def arrays(of):
        names = "projector/rows", "projector/values", "graph/lists"
        return [zarr.open_array(next(of.glob("versions/*")) / name)[:] for name in names]

    settings = SETTINGS | {"landmarks": "all"}
    eigenfold.fit(data, tmp_path / "first", **settings)
    if case == "another file system":
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    settings |= {"scratch": str(tmp_path / "elsewhere")} if case == "scratch elsewhere" else {}
    interrupted("write: started", data, store, **settings)
    version = next(store.glob("versions/*"))
    assert (version / "projector/rows/c/0/0").stat().st_nlink == (2 if case == "usual" else 1)
    eigenfold.fit(data, store, **settings)
    assert all(file.stat().st_nlink == 1 for file in version.rglob("*") if file.is_file())
    np.testing.assert_equal(arrays(store), arrays(tmp_path / "first"))


def test_large_lists_are_stored_in_chunks_though_scratch_has_them_in_one_file(data, store, monkeypatch):
    whole = eigenfold.fit(data, **SETTINGS).neighbors()[0]
    monkeypatch.setattr(draft, "_CHUNK_BYTES", 100_000)
    monkeypatch.setattr(draft, "_LARGEST_SHARED", 1_600_000)
    model = eigenfold.fit(data, store, **SETTINGS)
    assert len(model.manifest.arrays["graph/lists"].checksums) > 16
    np.testing.assert_array_equal(model.neighbors()[0], whole)


def test_scratch_elsewhere_is_cleaned_and_other_files_there_stay(data, store, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (scratch / "notes.txt").touch()
    interrupted("solve: started", data, store, scratch=str(scratch))
    assert list(scratch.rglob("*.npy"))
    eigenfold.fit(data, store, **SETTINGS, scratch=str(scratch))
    assert [path.name for path in scratch.iterdir()] == ["notes.txt"]
    assert_tidy(store)


def test_the_same_fit_cannot_run_twice_at_once(data, rows, store, undisturbed):
    def again():
        with pytest.raises(ResourceError, match="already running"):
            eigenfold.fit(data, store, **SETTINGS)

    with at_message("kernel: started", again):
        assert_same_model(eigenfold.fit(data, store, **SETTINGS), undisturbed, rows)


@pytest.mark.parametrize(("stage", "finished"), [("graph", 1), ("write", 5)])
def test_a_full_disk_is_one_clear_error_and_loses_nothing(
    stage, finished, rows, tmp_path, store, undisturbed, undisturbed_store, caplog
):
    shutil.copytree(undisturbed_store, store)
    fewer = saved(rows[:-500], tmp_path / "fewer.zarr")
    done = with_fault("fill_the_disk", f"{stage}: started", "fit", fewer, store, *FLAGS)
    assert done.returncode == 1
    assert re.fullmatch(r"error: the disk of \S+ is full; .*", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr
    assert_same_model(eigenfold.load(store), undisturbed, rows)
    model = eigenfold.fit(fewer, store, **SETTINGS)
    assert resumed(caplog) == STAGES[:finished]
    assert eigenfold.load(store).version == model.version != undisturbed.version
    assert_tidy(store, versions=2)
