"""Chunks too large to decode at once give the same rows as small ones."""

import numcodecs
import numpy as np
import pytest
import zarr

import eigenfold
from eigenfold_core.errors import InputError
from eigenfold_core.location import locate
from eigenfold_workers.execution.budget import Budget
from reference import noise
from scale.harness import saved

ROWS = noise(5000, 20) * np.arange(1, 21, dtype=np.float32)
PCA = {"method": "pca", "n_components": 3}
LAYOUTS = {
    "zstd": {},
    "raw": {"compressors": None},
    "big-endian": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "ragged edges": {"chunks": (3000, 15)},
    "larger than the array": {"chunks": (6000, 32)},
    "format 2 zstd": {"zarr_format": 2, "compressors": numcodecs.Zstd()},
    "format 2 raw": {"zarr_format": 2, "compressors": None},
}


@pytest.fixture(autouse=True)
def tiny_tasks(monkeypatch):
    """No chunk of these tests can be decoded whole."""
    monkeypatch.setattr(Budget, "local", lambda *_: Budget(2, 100_000, 0, 200_000))


def assert_reads_as(data, rows, **settings):
    found, expected = eigenfold.fit(data, **PCA, **settings), eigenfold.fit(rows, **PCA)
    np.testing.assert_allclose(np.asarray(found.embedding), np.asarray(expected.embedding), atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_giant_chunk_is_streamed(layout, tmp_path):
    assert_reads_as(saved(ROWS, tmp_path / "x", **{"chunks": ROWS.shape} | LAYOUTS[layout]), ROWS)


def test_a_giant_chunk_is_streamed_from_s3(s3):
    assert_reads_as(saved(ROWS, s3, chunks=ROWS.shape), ROWS)


@pytest.mark.parametrize("layout", ["zstd", "raw"])
def test_a_chunk_that_is_cut_short_is_an_error(layout, tmp_path):
    data = locate(saved(ROWS, tmp_path / "x", chunks=ROWS.shape, **LAYOUTS[layout]))
    data.write("c/0/0", bytes(data.read("c/0/0"))[:-1000])
    with pytest.raises(InputError, match="cannot read rows"):
        eigenfold.fit(str(data), **PCA)


def test_an_absent_chunk_is_read_as_its_fill_value_only_on_request(tmp_path):
    data = saved(ROWS, tmp_path / "x", chunks=(3000, 20))
    locate(data).remove("c/1/0")
    with pytest.raises(InputError, match=r"row 3000.*never stored"):
        eigenfold.fit(data, **PCA)
    assert_reads_as(data, ROWS * (np.arange(5000) < 3000)[:, None], allow_missing_chunks=True)
