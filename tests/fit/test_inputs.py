"""One matrix in every form gives one result; what cannot be read is refused by name."""

import dask.array
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import eigenfold
import reference
from eigenfold_core.errors import InputError
from eigenfold_workers.inputs import open_input

ROWS = np.round(10 * reference.clusters(301, 12) + 64).clip(1, 127).astype(np.float32)  # exact in every type


def fit(data, store=None, **more):
    return eigenfold.fit(data, store, n_components=3, **more)


@pytest.fixture(scope="module")
def expected():
    return fit(ROWS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.zarr"


def assert_same_fit(model, expected):
    assert model.manifest.input.fingerprint == expected.manifest.input.fingerprint
    np.testing.assert_array_equal(model.embedding, expected.embedding)


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (301, 12)},
        {"chunks": (100, 12)},  # the last chunk has one row
        {"chunks": (5000, 64)},
        {"chunks": (301, 1)},
        {"chunks": (7, 5)},
        {"chunks": (20, 6), "shards": (100, 12)},
        {"chunks": (64, 12), "compressors": None},
        {"chunks": (64, 5), "zarr_format": 2},
        {"chunks": (64, 5), "zarr_format": 2, "order": "F", "fill_value": None},
    ],
    ids=str,
)
def test_any_zarr_layout_gives_the_same_fit_and_is_not_written_to(path, contents, expected, layout):
    zarr.create_array(path, data=ROWS, **layout)
    before = contents(path)
    assert_same_fit(fit(path), expected)
    assert contents(path) == before


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "i1", "i2", "u4", "i8", "u8", ">f4", ">i4"])
def test_any_number_type_gives_the_same_fit(path, expected, dtype):
    zarr.create_array(path, data=ROWS.astype(dtype), zarr_format=2 if dtype[0] == ">" else 3)
    assert_same_fit(fit(path), expected)


def _in_group(path):
    zarr.open_group(path, mode="w").create_array("obsm/X", data=ROWS)
    return f"{path}/obsm/X"


def _zipped(path):
    with zarr.storage.ZipStore(path, mode="w") as archive:
        zarr.create_array(archive, data=ROWS)
    return zarr.open_array(zarr.storage.ZipStore(path, mode="r"), mode="r")


def _mapped(path):
    np.save(path.with_suffix(".npy"), ROWS)
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


FORMS = {
    "inside-a-group": _in_group,
    "zipped": _zipped,
    "mapped": _mapped,
    "opened": lambda path: zarr.create_array(path, data=ROWS),
    "file-url": lambda path: (zarr.create_array(path, data=ROWS), path.as_uri())[1],
    "dask": lambda _: dask.array.from_array(ROWS, chunks=(100, 5)),
    "dask-computed": lambda _: dask.array.from_array(ROWS.T * 2, chunks=50).T / 2,
    "dask-empty-chunks": lambda _: dask.array.from_array(ROWS, chunks=((0, 300, 0, 1, 0), (12,))),
    "fortran": lambda _: np.asfortranarray(ROWS),
    "strided": lambda _: ROWS.repeat(2, axis=1)[:, ::2],
    "lists": lambda _: ROWS.tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_container_gives_the_same_fit(path, expected, form):
    assert_same_fit(fit(FORMS[form](path)), expected)


def test_a_dask_graph_is_run_once():
    runs = []

    def counted(block):
        runs.append(len(block))
        return block

    fit(dask.array.from_array(ROWS, chunks=(100, 12)).map_blocks(counted, meta=ROWS[:0]))
    assert sum(runs) == len(ROWS)


def test_a_dask_array_whose_chunks_belie_its_shape_is_refused():
    data = dask.array.from_array(ROWS, chunks=(100, 12)).map_blocks(lambda block: block[::2], meta=ROWS[:0])
    with pytest.raises(InputError, match="chunk"):
        fit(data)


def test_an_old_anndata_store_is_read(real_data):
    path = real_data("zarr/10x-10k-subset.zarr") / "X"
    model = fit(path, method="pca")
    scores = model.project(zarr.open_array(path, mode="r")[:500]).coordinates
    assert reference.relative_rms(scores, model.embedding[:500]) < 1e-5


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(3, 50), st.integers(2, 14), st.sampled_from([2, 3]), st.booleans())
def test_chunks_that_hold_only_the_fill_value_are_read_if_they_were_stored(
    height, width, version, is_sharded
):
    rows = ROWS[:40] * (np.arange(40) % 20 < 8)[:, None]
    shards = (2 * height, width) if is_sharded and version == 3 else None
    layout = {"chunks": (height, width), "shards": shards, "zarr_format": version}
    array = zarr.create_array({}, data=rows, config={"write_empty_chunks": True}, **layout)
    np.testing.assert_array_equal(open_input(array).source.read(0, 40), rows)


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        ({}, "c/1/1"),
        ({"fill_value": 7}, "c/1/1"),
        ({"fill_value": np.nan}, "c/1/1"),
        ({"zarr_format": 2}, "1.1"),
        ({"zarr_format": 2, "fill_value": None}, "1.1"),
        ({"chunks": (50, 3), "shards": (100, 6)}, "c/1/1"),
    ],
    ids=str,
)
def test_an_absent_chunk_is_refused(path, store, layout, key):
    zarr.create_array(path, data=ROWS, **{"chunks": (100, 6)} | layout)
    (path / key).unlink()
    with pytest.raises(InputError, match=r"chunk at row 100, column 6 .* never stored"):
        fit(path, store)
    assert not list(store.glob("versions/*"))


def test_rows_added_by_a_resize_but_never_written_are_refused(path):
    zarr.create_array(path, data=ROWS[:300], chunks=(100, 12)).resize((400, 12))
    with pytest.raises(InputError, match="chunk at row 300"):
        fit(path)


def test_absent_chunks_may_be_allowed_as_their_fill_value(path):
    rows = ROWS.copy()
    rows[100:200, 6:] = 0
    zarr.create_array(path, data=rows, chunks=(100, 6))
    assert not (path / "c/1/1").exists()
    assert_same_fit(fit(path, allow_missing_chunks=True), fit(rows))


def test_an_undecodable_chunk_is_refused(path):
    zarr.create_array(path, data=ROWS, chunks=(100, 12))
    (path / "c/1/0").write_bytes(b"not zstd")
    with pytest.raises(InputError, match="cannot read rows"):
        fit(path)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rows_that_are_not_finite_are_named_across_slabs(value):
    rows = reference.noise(60_000)
    rows[[5, 59_999], 3] = value
    with pytest.raises(InputError, match="rows 5, 59999 hold NaN or infinity"):
        fit(rows, workers=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ROWS[0], r"reshape it to \(rows, features\)"),
        (lambda: ROWS[:, :0], "0 features"),
        (lambda: ROWS.astype(complex), "floats or integers"),
        (lambda: ROWS.astype(str), "floats or integers"),
        (lambda: [[1, 2], [3]], "different lengths"),
        (lambda: np.ma.masked_greater(ROWS, 80), "masked"),
        (lambda: dask.array.ma.masked_greater(dask.array.from_array(ROWS), 80), "masked"),
        (lambda: dask.array.from_array(ROWS)[dask.array.from_array(ROWS[:, 0] > 0)], "compute_chunk_sizes"),
        (zarr.storage.MemoryStore, "pass a path"),
        (lambda: None, "pass a path"),
    ],
)
def test_other_objects_are_refused_with_a_remedy(make, message):
    with pytest.raises(InputError, match=message):
        fit(make())


def test_a_store_inside_the_input_is_refused(path, contents):
    zarr.create_array(path, data=ROWS)
    before = contents(path)
    with pytest.raises(InputError, match="inside the input"):
        fit(path, path / "store")
    assert contents(path) == before


@pytest.mark.parametrize("stored", [ROWS, np.asfortranarray(ROWS.reshape(-1, 4, 3), ">i2")], ids=["C", "F"])
def test_tasks_read_a_npy_file_without_ast_which_fails_under_threads(tmp_path, monkeypatch, stored):
    np.save(tmp_path / "rows.npy", stored)
    source = open_input(tmp_path / "rows.npy").source
    with monkeypatch.context() as patched:
        patched.delattr("ast.literal_eval")
        rows = source.read(100, 301)
    np.testing.assert_array_equal(rows, ROWS[100:])


def test_a_npy_file_that_is_cut_short_after_opening_is_refused(tmp_path):
    np.save(file := tmp_path / "rows.npy", ROWS)
    source = open_input(file).source
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="cannot read"):
        source.read(0, 301)
