"""`eigenfold fit` and `eigenfold inspect`."""

import logging
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import eigenfold
import reference
from eigenfold_core.settings import Settings

pytestmark = pytest.mark.usefixtures("rows")
FIT = "fit rows.zarr store --components 3"
STAGES = ["scan", "cells", "graph", "kernel", "solve", "landmarks", "write"]


def test_the_command_stores_what_the_function_returns_and_sums_it_up(run, rows, store):
    fields, model = run(FIT).fields, eigenfold.load(store)
    np.testing.assert_array_equal(model.embedding, eigenfold.fit(rows, n_components=3).embedding)
    assert (fields["version"], fields["rows"]) == (model.version, "500 x 3")
    assert fields["recall"].startswith("1.000 of 15")
    assert fields["components"].startswith("3, ")
    assert f"{max(model.report.residuals):.1e}" in fields["residuals"]
    assert fields["projection error"] == "0.00% with 500 landmarks"


def test_the_summary_names_copies_pieces_and_islands(run):
    rows = reference.blobs([200, 200, 20])
    zarr.create_array("blobs.zarr", data=np.vstack([rows, rows[:7]]))
    fields = run("fit blobs.zarr store").fields
    assert fields["rows"] == "427 x 5, 7 of them copies"
    assert fields["graph"] == "2 connected pieces, joined by 1 weak link; 1 small island placed by projection"


@pytest.mark.parametrize("method", ["diffusion", "laplacian", "pca"])
def test_json_is_all_that_goes_to_standard_output(run, store, method):
    printed = run(f"{FIT} --method {method} --json").json
    assert printed["promoted"]
    assert printed["report"] == eigenfold.load(store).report.model_dump(mode="json")
    assert run("inspect store --json").json.items() <= printed.items()


def test_progress_is_plain_lines_when_not_on_a_terminal(run):
    level, log = logging.getLogger("eigenfold").level, run(FIT).err
    assert all(f"{stage}: done in" in log for stage in STAGES)
    assert all(re.fullmatch(r"[\d-]{10} [\d:]{8} [ -~]+", line) for line in log.splitlines())
    assert logging.getLogger("eigenfold").level == level


def test_progress_is_a_live_line_per_stage_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-m", "eigenfold", *FIT.split()], b""
    options = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, **options) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux's end of file
            while read := terminal.read(4096):
                shown += read
        assert "projection error" in process.stdout.read()
    assert all(f"✓ {stage}" in re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode()) for stage in STAGES)


def test_flags_override_the_config_file_which_overrides_the_defaults(run):
    Path("fit.toml").write_text('n_components = 5\nn_neighbors = 9\nalpha = 0.5\nmemory = "2GB"\n')
    settings = run(f"{FIT} --config fit.toml --alpha 0 --json").json["settings"]
    assert [settings[name] for name in ("n_components", "n_neighbors", "alpha", "t")] == [3, 9, 0, 1]


@pytest.mark.parametrize(
    ("flag", "text", "value"),
    [
        ("bandwidth", "0.3", 0.3),
        ("bandwidth", "global", "global"),
        ("landmarks", "100", 100),
        ("seed", "7", 7),
    ],
)
def test_flags_take_words_and_numbers(run, flag, text, value):
    assert run(f"{FIT} --{flag} {text} --json").json["settings"][flag] == value


def test_every_setting_is_in_the_help_and_the_manual(run):
    shown, manual = run("fit --help").out, (Path(__file__).parents[2] / "docs/usage.md").read_text()
    flags = ["--" + name.removeprefix("n_").replace("_", "-") for name in Settings.model_fields]
    assert [flag for flag in flags if f"{flag} " not in shown or f"`{flag}`" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere.zarr store", "nowhere.zarr does not exist"),
        ("folder store", "is not a Zarr array"),
        ("broken.toml store", "is not a Zarr array"),
        ("group.zarr store", "is a group; name an array in it, such as obsm/X_pca, obsm/X_umap"),
        ("nan.zarr store", "row 41 holds NaN or infinity"),
        ("inf.zarr store", "row 41 holds NaN or infinity"),
        ("few.zarr store", "10 rows are too few"),
        ("rows.zarr broken.toml", "broken.toml"),
        ("rows.zarr broken.toml/store", "broken.toml"),
        ("rows.zarr store --components 0", "n_components cannot be '0'"),
        ("rows.zarr store --components many", "n_components cannot be 'many'"),
        ("rows.zarr store --method magic", "method cannot be 'magic'"),
        ("rows.zarr store --bandwidth -1", "bandwidth cannot be '-1'"),
        ("rows.zarr store --bandwidth 1e-9", "falls apart"),
        ("rows.zarr store --alpha nan", "alpha cannot be 'nan'"),
        ("rows.zarr store --landmarks 5", "landmarks must exceed"),
        ("rows.zarr store --memory lots", "memory cannot be 'lots'"),
        ("rows.zarr store --memory 10MB", "needs 600MB of memory; raise --memory"),
        ("rows.zarr store --metric manhattan --knn cells", "use knn nndescent"),
        ("rows.zarr store --config nowhere.toml", "cannot read nowhere.toml"),
        ("rows.zarr store --config broken.toml", "is not TOML"),
        ("rows.zarr store --config unknown.toml", "colour is not a setting"),
    ],
)
def test_a_bad_input_gets_one_line_and_publishes_nothing(run, rows, store, arguments, cause):
    for name, value in ("nan", np.nan), ("inf", np.inf):
        zarr.create_array(f"{name}.zarr", data=np.insert(rows, 41, value, axis=0))
    zarr.create_array("few.zarr", data=rows[:10])
    for name in ("obsm/X_pca", "obsm/X_umap"):
        zarr.open_group("group.zarr", mode="a").create_array(name, data=rows)
    Path("folder").mkdir()
    Path("broken.toml").write_text("alpha: 1")
    Path("unknown.toml").write_text("colour = 1")
    ran = run(f"fit {arguments}")
    assert cause in ran.error
    assert ran.code == 1
    assert [*store.glob("versions/*"), *store.glob("promotions/*"), *Path().glob("nowhere*")] == []


def test_a_failed_fit_leaves_the_current_version_alone(run, rows, store, contents):
    run(FIT)
    before = contents(store)
    zarr.open_array("rows.zarr", mode="r+")[3] = np.nan
    assert "row 3" in run(FIT).error
    assert contents(store) == before


def test_a_solver_that_gives_up_exits_with_3(run):
    ran = run(f"{FIT} --max-passes 1 --tolerance 1e-6")
    assert "max_passes" in ran.error
    assert ran.code == 3


def test_an_unknown_flag_exits_with_2(run):
    ran = run(f"{FIT} --neighbours 5")
    assert (ran.code, ran.out) == (2, "")
    assert "--neighbors" in ran.err


def test_inspect_repeats_the_summary_and_adds_the_input_and_settings(run, tmp_path):
    summary, inspected = run(FIT).fields, run("inspect store").fields
    assert summary.items() <= inspected.items()
    assert (inspected["input"], inspected["settings"]) == (str(tmp_path / "rows.zarr"), "n_components = 3")


def test_inspect_finds_damage(run, store):
    run(FIT)
    next(store.glob("versions/*/embedding/c/0/0")).unlink()
    assert "embedding/c/0/0 is missing" in run("inspect store").error


@pytest.mark.parametrize("path", ["nowhere", "rows.zarr", "rows.zarr/zarr.json"])
def test_inspect_refuses_what_is_no_store(run, path):
    assert path in run(f"inspect {path}").error


@pytest.mark.parametrize(
    "command", ["fit rows.zarr store", "fit rows.zarr store --plan", "diagnose rows.zarr"]
)
def test_a_wrong_flag_is_refused_before_the_slow_imports(command):
    line = [sys.executable, "-X", "importtime", "-m", "eigenfold", *command.split(), "--neighbors", "1"]
    printed = subprocess.run(line, capture_output=True, text=True).stderr
    assert "error: n_neighbors cannot be" in printed
    assert not re.findall(r" (numba|dask)$", printed, re.MULTILINE)
