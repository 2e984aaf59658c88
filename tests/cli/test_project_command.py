"""`eigenfold project`."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import zarr

import eigenfold
import reference
from eigenfold_workers import projecting
from eigenfold_workers.inputs import sources


@pytest.fixture
def model(rows, store):
    return eigenfold.fit(rows, store, n_components=2)


@pytest.mark.parametrize("slab_bytes", [sources._SLAB_BYTES, 1200])
def test_the_output_is_what_the_model_answers(run, model, monkeypatch, slab_bytes):
    monkeypatch.setattr(sources, "_SLAB_BYTES", slab_bytes)
    new = reference.s_curve(701, seed=1)
    new[5], new[600] = np.nan, 1000
    zarr.create_array("new.zarr", data=new, chunks=(50, 2))
    printed, expected = run("project store new.zarr out.zarr --json").json, model.project(new)
    counts = {"rows": 701, "novel": expected.is_novel.sum(), "not_ok": 1}
    assert printed == {"version": model.version, "coverage": 1, **counts}
    output = zarr.open_group("out.zarr", mode="r")
    assert output.attrs["version"] == model.version
    assert sorted(output) == ["coordinates", "novelty", "status"]
    for name in output:
        np.testing.assert_allclose(output[name][:], getattr(expected, name), rtol=1e-6)


def test_no_rows_give_an_empty_output(run, model):
    zarr.create_array("empty.zarr", shape=(0, 3), dtype="f4")
    assert run("project store empty.zarr out.zarr").fields["rows"] == "0"
    assert zarr.open_array("out.zarr/coordinates", mode="r")[:].shape == (0, 2)


def test_a_named_version_is_used(run, model, rows, store):
    eigenfold.fit(rows, store, n_components=3, promote=True)
    assert (
        run(f"project store rows.zarr out.zarr --version {model.version}").fields["version"] == model.version
    )
    assert zarr.open_array("out.zarr/coordinates", mode="r").shape == (500, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("store wide.zarr out.zarr", "points have 4 features but the model was fitted on 3"),
        ("store nowhere.zarr out.zarr", "does not exist"),
        ("store holed.zarr out.zarr", "never stored"),
        ("nowhere rows.zarr out.zarr", "no current version"),
        ("store rows.zarr out.zarr --version old", "no version 'old'"),
        ("store rows.zarr rows.zarr/out", "inside the input"),
        ("store rows.zarr wide.zarr", "already exists"),
        ("store rows.zarr store", "already exists"),
        ("store rows.zarr notes.txt", "notes.txt"),
    ],
)
def test_a_bad_request_gets_one_line_and_changes_no_file(
    run, model, rows, tmp_path, contents, arguments, cause
):
    zarr.create_array("wide.zarr", data=reference.noise(10, 4))
    zarr.create_array("holed.zarr", data=rows, chunks=(100, 3)).resize((600, 3))
    Path("notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert cause in run(f"project {arguments}").error
    assert contents(tmp_path) == before
    assert not Path("out.zarr").exists()


def test_a_finished_output_is_not_overwritten(run, model):
    assert run("project store rows.zarr out.zarr").code == 0
    assert "already exists" in run("project store rows.zarr out.zarr").error


def test_the_model_is_loaded_once(run, model, monkeypatch):
    monkeypatch.setattr(sources, "_SLAB_BYTES", 1200)
    monkeypatch.setattr(projecting, "load_projector", load := Mock(wraps=projecting.load_projector))
    assert run("project store rows.zarr out.zarr --workers 1").code == 0
    assert load.call_count == 1
