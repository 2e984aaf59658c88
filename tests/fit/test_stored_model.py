"""What a fit leaves in its store, and what loading it checks."""

import gc
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr

import eigenfold
import reference
from eigenfold_core.errors import DamagedError, MissingError, StoreError
from eigenfold_workers import draft, views

ROWS, NEW = reference.clusters(350), reference.clusters(20, seed=1)
KINDS = {
    "diffusion": {},
    "laplacian": {"method": "laplacian"},
    "cosine": {"metric": "cosine"},
    "manhattan": {"metric": "manhattan", "recall": 1},
    "subset": {"landmarks": 100},
    "pca": {"method": "pca"},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A folder with a store of each kind, and the models as `fit` returned them."""
    folder = tmp_path_factory.mktemp("stores")
    return folder, {
        kind: eigenfold.fit(ROWS, folder / kind, n_components=3, **settings)
        for kind, settings in KINDS.items()
    }


@pytest.fixture
def version(stores, store):
    """The folder of the one version in a copy of a store, which the test may damage."""
    shutil.copytree(stores[0] / "diffusion", store)
    return next(store.glob("versions/*"))


@pytest.mark.parametrize("kind", ["diffusion", "subset", "pca"])
def test_plain_zarr_reads_every_array(stores, kind):
    model = stores[1][kind]
    folder = stores[0] / kind / "versions" / model.version
    group = zarr.open_group(folder, mode="r")
    for name, record in model.manifest.arrays.items():
        stored = b"".join(path.read_bytes() for path in (folder / name / "c").rglob("*") if path.is_file())
        assert (group[name].shape, group[name].dtype) == (record.shape, record.dtype)
        assert group[name][:].tobytes() == stored
    np.testing.assert_array_equal(group["embedding"][:], model.embedding)


@pytest.mark.parametrize("kind", ["diffusion", "pca"])
def test_a_store_holds_only_json_and_the_manifests_numbers(stores, kind):
    folder, model = stores[0] / kind, stores[1][kind]
    assert sorted(path.name for path in folder.iterdir()) == ["promotions", "versions"]
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if path.suffix == ".json":
            json.loads(path.read_text())
        else:
            name = path.relative_to(folder / "versions" / model.version).as_posix().partition("/c/")[0]
            assert np.dtype(model.manifest.arrays[name].dtype).kind in "fiu"


def test_a_fresh_process_projects_identically_from_moved_stores(stores, tmp_path):
    shutil.copytree(stores[0], tmp_path, dirs_exist_ok=True)
    np.save(tmp_path / "new.npy", NEW)
    script = """
import sys, eigenfold, numpy
new = numpy.load("new.npy")
numpy.savez("found", **{kind: eigenfold.load(kind).project(new).coordinates for kind in sys.argv[1:]})
assert "dask" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, *KINDS], cwd=tmp_path, check=True)
    expected = {kind: model.project(NEW).coordinates for kind, model in stores[1].items()}
    np.testing.assert_equal(dict(np.load(tmp_path / "found.npz")), expected)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("array", ["embedding", "projector/rows", "graph/lists"])
def test_a_damaged_chunk_is_named_on_load(store, version, array, damage):
    DAMAGE[damage](version / array / "c/0/0")
    with pytest.raises(DamagedError, match=f"{array}/c/0/0"):
        eigenfold.load(store)


def test_without_verifying_damage_shows_when_its_part_is_read(store, version):
    flip_a_bit(version / "embedding/c/0/0")
    model = eigenfold.load(store, verify=False)
    assert model.project(NEW).ok.all()
    with pytest.raises(DamagedError, match="checksum"):
        model.embedding.compute()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_manifest_is_refused(store, version, damage):
    DAMAGE[damage](version / "manifest.json")
    with pytest.raises(StoreError, match=version.name):
        eigenfold.load(store)


@pytest.mark.parametrize(
    ("change", "message"), [({"eigenvalues": [0.5] * 7}, "damaged"), ({"format": 99}, "upgrade eigenfold")]
)
def test_an_edited_or_newer_manifest_is_refused(store, version, change, message):
    path = version / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StoreError, match=message):
        eigenfold.load(store)


def test_loading_a_wrong_path_creates_nothing(store):
    with pytest.raises(MissingError, match="no current version"):
        eigenfold.load(store)
    assert not store.exists()


def test_a_version_is_loaded_by_name(store, version):
    assert eigenfold.load(store, version.name).version == version.name
    with pytest.raises(MissingError, match="has no version 'latest'"):
        eigenfold.load(store, "latest")


def test_lazy_arrays_outlive_a_model_without_a_store(stores):
    embedding = eigenfold.fit(ROWS, n_components=3).embedding
    gc.collect()
    np.testing.assert_array_equal(embedding, stores[1]["diffusion"].embedding)


def test_arrays_of_many_chunks_read_like_those_of_one(stores, store, monkeypatch):
    expected = stores[1]["diffusion"]
    neighbors = np.array(expected.neighbors())
    monkeypatch.setattr(draft, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(views, "_NEIGHBORS_AT_ONCE", 1000)
    model = eigenfold.fit(ROWS, store, n_components=3)
    assert min(model.embedding.npartitions, model.neighbors()[0].npartitions) > 1
    np.testing.assert_array_equal(model.embedding, expected.embedding)
    np.testing.assert_array_equal(model.neighbors(), neighbors)
    in_zarr = zarr.open_array(store / "versions" / model.version / "embedding", mode="r")
    np.testing.assert_array_equal(in_zarr[:], expected.embedding)
