"""Input, scratch and store on a real S3 server."""

import errno
import math
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr

import eigenfold
from eigenfold_core.errors import DamagedError, InputError, MissingError, ResourceError, StoreError
from eigenfold_core.location import locate
from eigenfold_core.location.bucket import OUTAGE_SECONDS
from eigenfold_core.location.lease import LEASE_SECONDS
from eigenfold_workers.execution.scratch import Scratch
from reference import relative_rms
from s3_server import s3_server
from scale.faults import at_message
from scale.harness import (
    FLAGS,
    SETTINGS,
    STAGES,
    assert_same_model,
    assert_tidy,
    command,
    resumed,
    saved,
    with_fault,
)
from scale.relay import Relay


@pytest.fixture
def relay(s3, monkeypatch):
    with Relay(s3_server().port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT", s3_server().environment(relay.port)["AWS_ENDPOINT"])
        yield relay


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return locate(tmp_path / "place" if request.param == "folder" else request.getfixturevalue("s3"))


@pytest.mark.parametrize("size", [0, 10, 40 << 20])
def test_parts_are_read_back_end_to_end(place, size):
    data = np.random.default_rng(0).bytes(size)
    place.write("a/b", data[:3], memoryview(data)[3:])
    assert bytes(place.read("a/b")) == data
    assert bytes(place.read("a/b", 2, min(size, 7))) == data[2:7]


def test_a_cleared_folder_is_gone_and_its_namesakes_stay(place):
    for key in ("a/b/c", "ab/c", "d"):
        place.write(key, b"12")
    place.clear("a")
    assert place.sizes() == {"ab/c": 2, "d": 2}
    with pytest.raises(MissingError):
        place.read("a/b/c")


def test_only_the_first_creator_wins(place):
    assert [place.create("key", data) for data in (b"first", b"second")] == [True, False]
    assert bytes(place.read("key")) == b"first"


def test_a_place_is_held_by_one_job_at_a_time(place):
    with place.held(), pytest.raises(ResourceError, match="already running"), place.held():
        pass
    with place.held():
        place.write("key", b"")
    assert "key" in place.sizes()


@pytest.mark.parametrize("ending", ["runs#2", "runs?", "runs?key=1"])
def test_a_url_that_would_name_another_prefix_is_refused(s3, rows, ending):
    locate(s3).write("runs/notes", b"mine")
    with pytest.raises(InputError, match="URL"):
        eigenfold.fit(rows[:50], method="pca", n_components=2, scratch=f"{s3}/{ending}")
    assert locate(s3).sizes() == {"runs/notes": 4}


def test_a_file_url_must_hold_a_whole_path(tmp_path):
    assert locate(tmp_path.as_uri()) == locate(f"file://localhost{tmp_path}") == locate(tmp_path)
    for url in ("file://store", "file://models/store", "file://"):
        with pytest.raises(InputError, match="file:///"):
            locate(url)


@pytest.mark.parametrize("value", ["5m", "-1", "nan"])
@pytest.mark.parametrize("variable", [LEASE_SECONDS, OUTAGE_SECONDS])
def test_a_time_that_is_no_number_is_named(s3, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=variable), locate(s3).held():
        pass


def test_a_file_system_without_hard_links_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    with pytest.raises(StoreError, match="hard links"):
        locate(tmp_path).create("key", b"")
    assert not locate(tmp_path).sizes()


def test_a_few_scattered_rows_do_not_cost_their_whole_block(s3, relay):
    values = np.random.default_rng(0).random((20_000, 128))
    table = Scratch(locate(s3)).table("rows", [0, 12_000, 20_000])
    for block in table.blocks:
        table.put(block, rows=values[slice(*table.span(block))])
    wanted = np.array([19_999, 3, 11_999, 3, 6000, 12_000, 5])
    np.testing.assert_array_equal(table.take("rows", wanted), values[wanted])
    assert relay.counts["down"] < values.nbytes / 100


def test_input_scratch_and_store_on_s3_give_the_model_of_a_folder(s3, rows, undisturbed):
    data = saved(rows, f"{s3}/rows.zarr", chunks=(1000, 12), shards=(6000, 12))
    eigenfold.fit(data, f"{s3}/store", **SETTINGS, scratch=f"{s3}/scratch")
    assert_same_model(eigenfold.load(f"{s3}/store"), undisturbed, rows)
    assert_tidy(f"{s3}/store")
    assert not locate(f"{s3}/scratch").sizes()


def test_project_reads_and_writes_s3(s3, rows, undisturbed, undisturbed_store):
    done = command("project", undisturbed_store, saved(rows, f"{s3}/rows.zarr"), f"{s3}/out.zarr")
    assert done.returncode == 0, done.stderr
    output = zarr.open_group(locate(f"{s3}/out.zarr").zarr_store(read_only=True), mode="r")
    np.testing.assert_allclose(output["coordinates"][:], undisturbed.project(rows).coordinates, atol=1e-6)
    assert {key.split("/")[0] for key in locate(f"{s3}/out.zarr").sizes()} == {*output, "zarr.json"}


def test_a_killed_driver_resumes_from_s3(s3, data, rows, undisturbed, caplog, monkeypatch):
    done = with_fault("kill", "pass ", "fit", data, s3, *FLAGS)
    assert done.returncode == -signal.SIGKILL, done.stderr
    monkeypatch.setenv("EIGENFOLD_LEASE_SECONDS", "0.5")
    model = eigenfold.fit(data, s3, **SETTINGS)
    assert resumed(caplog) == STAGES[:3]
    assert_same_model(model, undisturbed, rows)
    assert_tidy(s3)


@pytest.mark.parametrize("stage", ["scan", "solve"])
def test_a_short_outage_is_retried(stage, s3, relay, rows, undisturbed):
    data = saved(rows, f"{s3}/rows.zarr", chunks=(1000, 12))
    with at_message(f"{stage}: started", lambda: setattr(relay, "failures", 4)):
        model = eigenfold.fit(data, f"{s3}/store", **SETTINGS)
    assert relay.failures == 0
    assert_same_model(model, undisturbed, rows)


@pytest.mark.parametrize(("stage", "finished"), [("kernel", 2), ("write", 4)])
@pytest.mark.slow
def test_a_long_outage_is_one_clear_error_and_loses_nothing(
    stage, finished, s3, relay, data, rows, caplog, monkeypatch
):
    served = eigenfold.fit(rows[:-500], s3, **SETTINGS)
    with monkeypatch.context() as patch:
        patch.setenv(OUTAGE_SECONDS, "0.3")
        with (
            pytest.raises(StoreError, match=r"^cannot \w+ .*s3://.*run it again$"),
            at_message(f"{stage}: started", lambda: setattr(relay, "failures", math.inf)),
        ):
            eigenfold.fit(data, s3, **SETTINGS)
    relay.failures = 0
    monkeypatch.setenv("EIGENFOLD_LEASE_SECONDS", "0.5")
    assert eigenfold.load(s3).version == served.version
    model = eigenfold.fit(data, s3, **SETTINGS)
    assert resumed(caplog) == STAGES[:finished]
    assert relative_rms(model.embedding[:-500], served.embedding) < 0.1
    assert_tidy(s3, versions=2)


def test_an_outage_while_reading_the_input_loses_nothing(s3, relay, rows, store, caplog, monkeypatch):
    data, settings = saved(rows, f"{s3}/rows.zarr"), SETTINGS
    with pytest.raises(ZeroDivisionError), at_message("solve: started", lambda: 1 / 0):
        eigenfold.fit(data, store, **settings)
    monkeypatch.setenv(OUTAGE_SECONDS, "0.3")
    with (
        pytest.raises(InputError, match="cannot read rows"),
        at_message("scan: started", lambda: setattr(relay, "failures", math.inf)),
    ):
        eigenfold.fit(data, store, **settings)
    relay.failures = 0
    eigenfold.fit(data, store, **settings)
    assert resumed(caplog) == STAGES[:3]


def test_an_absent_input_chunk_is_not_read_as_zeros(s3, rows, store):
    data = saved(rows, f"{s3}/rows.zarr", chunks=(1000, 12))
    locate(data).remove("c/7/0")
    with pytest.raises(InputError, match=r"row 7000.*never stored"):
        eigenfold.fit(data, store, **SETTINGS)


@pytest.mark.parametrize("damage", ["missing", "checksum"])
def test_a_damaged_model_does_not_load(damage, s3, rows):
    model = eigenfold.fit(rows[:300], s3, n_components=2)
    key, bucket = f"versions/{model.version}/embedding/c/0/0", locate(s3)
    if damage == "missing":
        bucket.remove(key)
    else:
        bucket.write(key, bytes(bucket.read(key))[::-1])
    with pytest.raises(DamagedError, match=damage):
        eigenfold.load(s3)


def test_a_wrong_secret_is_one_line_that_does_not_hold_it(s3, data, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    with pytest.raises(StoreError, match=r"^cannot .*credentials.*$") as raised:
        eigenfold.fit(data, s3)
    assert "mistyped-secret" not in str(raised.value)
