"""One matrix gives one model, however it is kept. Its names and ids come along."""

import shutil

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from scipy import sparse
from scipy.stats import spearmanr

import eigenfold
import reference
from eigenfold_core.errors import InputError
from eigenfold_service.server import serving
from eigenfold_workers.inputs import sparse_source

pytestmark = pytest.mark.filterwarnings(
    "ignore:Writing zarr v2", "ignore:.*onsolidated metadata", "ignore:.*specification"
)

ROWS = np.maximum(np.round(8 * reference.clusters(400)), 0)
GENES, CELLS = [f"gène {n}" for n in range(24)], [f"cell-{n}" for n in range(400)]
FRAME = pd.DataFrame(ROWS, CELLS, GENES)


def cells(matrix=ROWS):
    obs = pd.DataFrame(
        {"kind": pd.Categorical(np.resize(["a", "b"], 400)), "mass": np.arange(1.0, 401)}, CELLS
    )
    return anndata.AnnData(matrix.copy(), obs, pd.DataFrame(index=GENES))


def saved(data, path):
    data.write_h5ad(path) if path.suffix == ".h5ad" else data.write_zarr(path)
    return path


def in_part(part, path):
    data = cells(0 * ROWS)
    getattr(data, part)["rows"] = sparse.csr_matrix(ROWS) if part == "layers" else ROWS
    return saved(data, path) / part / "rows"


def written(write, path):
    write(path)
    return path


def with_long_indices(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def labelled():
    return xarray.DataArray(ROWS, {"cell": CELLS, "gene": GENES}, name="counts")


NAMED = {
    "AnnData": lambda _: cells(),
    "sparse AnnData": lambda _: cells(sparse.csc_matrix(ROWS)),
    "backed AnnData": lambda at: anndata.read_h5ad(saved(cells(sparse.csr_matrix(ROWS)), at / "a.h5ad"), "r"),
    **{
        f"{form.__name__} in {name}": lambda at, name=name, form=form: saved(cells(form(ROWS)), at / name)
        for name in ("a.h5ad", "a.zarr")
        for form in (np.asarray, sparse.csr_matrix, sparse.csc_matrix)
    },
    "zipped": lambda at: shutil.make_archive(
        saved(cells(sparse.csr_matrix(ROWS)), at / "a.zarr"), "zip", at, "a.zarr"
    ),
    "layer in Zarr": lambda at: in_part("layers", at / "a.zarr"),
    "layer in h5ad": lambda at: in_part("layers", at / "a.h5ad"),
    "DataFrame": lambda _: FRAME.assign(kind="text"),
    "CSV": lambda at: written(FRAME.assign(kind="text").to_csv, at / "a [1].csv"),
    "TSV": lambda at: written(
        lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-8-sig"), at / "a.tsv.gz"
    ),
    "Parquet": lambda at: written(FRAME.to_parquet, at / "a.parquet"),
    "DataArray": lambda _: labelled(),
    "xarray's Zarr 2": lambda at: written(
        lambda path: labelled().to_zarr(path, zarr_format=2), at / "x.zarr"
    ),
    "xarray's Zarr 3": lambda at: written(labelled().to_zarr, at / "x.zarr") / "counts",
    "packed by xarray": lambda at: written(
        lambda path: labelled().to_zarr(
            path, encoding={"counts": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
        ),
        at / "x.zarr",
    ),
}
BARE = {
    "CSR": lambda _: sparse.csr_array(ROWS),
    "CSC of bytes": lambda _: sparse.csc_matrix(ROWS.astype(np.uint8)),
    "CSR with 64-bit indices": lambda _: with_long_indices(sparse.csr_array(ROWS)),
    "CSC with 64-bit indices": lambda _: with_long_indices(sparse.csc_array(ROWS.astype(np.float64))),
    "COO with repeats": lambda _: sparse.coo_array(
        (np.tile(ROWS.ravel() / 2, 2), np.tile(np.indices(ROWS.shape).reshape(2, -1), 2))
    ),
    "sparse Dask": lambda _: dask.array.from_array(ROWS, (150, 10)).map_blocks(sparse.csr_matrix),
    "obsm": lambda at: in_part("obsm", at / "a.zarr"),
    "npy": lambda at: written(lambda path: np.save(path, np.asfortranarray(ROWS)), at / "a.npy"),
    "frames": lambda _: ROWS.reshape(400, 8, 3),
    "Dask frames": lambda _: dask.array.from_array(ROWS.reshape(400, 8, 3), (90, 3, 2)),
    "Zarr frames": lambda at: zarr.create_array(
        at / "f.zarr", data=1 + ROWS.reshape(400, 8, 3), chunks=(90, 3, 2)
    ),
    "CSV without a header": lambda at: written(
        lambda path: np.savetxt(path, ROWS, delimiter=","), at / "a.csv"
    ),
    "Parquet of lists": lambda at: written(pd.DataFrame({"vector": list(ROWS)}).to_parquet, at / "a.parquet"),
}


@pytest.fixture(scope="module")
def plain():
    return eigenfold.fit(ROWS, n_components=3)


@pytest.mark.parametrize("form", NAMED | BARE)
def test_every_form_gives_the_same_model(form, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_source, "_BYTES_PER_VALUE", 10**6)  # so that columns come in several bands
    model = eigenfold.fit((NAMED | BARE)[form](tmp_path), n_components=3)
    np.testing.assert_allclose(model.embedding, plain.embedding, atol=1e-4)
    assert model.feature_names == (GENES if form in NAMED else None)
    if form in NAMED or form == "obsm":
        assert np.asarray(model.row_ids).tolist() == CELLS


@pytest.mark.parametrize(
    "name", ["10x-10k-subset.zarr", "10x_pbmc68k_reduced.zarr.zip", "anndata_v0.7.8.zarr.zip"]
)
def test_real_stores_fit_as_they_are(name, real_data):
    model = eigenfold.fit(real_data(f"zarr/{name}"), n_components=3, pca=10)
    assert len(model.feature_names) == model.manifest.input.features
    assert len(set(np.asarray(model.row_ids))) == model.report.rows
    assert np.isfinite(model.embedding).all()


def test_a_lost_chunk_of_a_sparse_matrix_is_not_read_as_zeros(tmp_path):
    path = saved(cells(sparse.csr_matrix(ROWS)), tmp_path / "a.zarr")
    max((file for file in (path / "X/data").rglob("*") if file.name.isdigit()), key=str).unlink()
    with pytest.raises(InputError, match="never stored"):
        eigenfold.fit(path)


def test_sparse_rows_are_never_all_made_dense():
    rows = sparse.random_array((100_000, 30_000), density=1e-5, rng=0)
    with pytest.raises(InputError, match="12GB made dense; reduce them with --pca 50"):
        eigenfold.plan(rows)
    assert eigenfold.plan(rows, pca=50).scratch_bytes < 500e6


def test_named_queries_are_matched_by_name(store):
    model = eigenfold.fit(FRAME, store, n_components=3)
    expected, shuffled = model.project(ROWS).coordinates, FRAME[GENES[::-1]].assign(extra=7.0)
    lacking = shuffled.drop(columns=GENES[0])
    filled = model.project(FRAME.assign(**{GENES[0]: ROWS[:, 0].mean()})).coordinates
    with serving(store, listen="127.0.0.1:0") as server, eigenfold.Client(server.address) as client:
        assert client.model().feature_names == GENES
        for asked in (model, client):
            np.testing.assert_array_equal(asked.project(shuffled).coordinates, expected)
            np.testing.assert_array_equal(asked.project(shuffled.iloc[5]).coordinates, expected[5:6])
            np.testing.assert_array_equal(
                asked.project(cells(sparse.csr_matrix(ROWS))[:, ::-1]).coordinates, expected
            )
            np.testing.assert_allclose(asked.project(lacking).coordinates, filled, atol=1e-3)
            assert asked.project(lacking).coverage == 23 / 24
            with pytest.raises(InputError, match="18 of the model's 24 named features"):
                asked.project(FRAME[GENES[6:]])


def test_a_refit_on_reordered_columns_keeps_the_coordinates(store):
    before = eigenfold.fit(FRAME, store, n_components=3)
    np.testing.assert_allclose(
        eigenfold.refit(store, FRAME[GENES[::-1]]).embedding, before.embedding, atol=0.01
    )


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr", None])
def test_scanpy_works_on_what_is_written_back(name, tmp_path):
    import scanpy

    data = anndata.AnnData(reference.curve(1500))
    target = saved(data, tmp_path / name) if name else data
    model = eigenfold.fit(target, n_components=9, clusters=3)
    assert "obsm/X_diffmap" in model.write_back(target)
    with pytest.raises(InputError, match=r"X_diffmap.*would be replaced"):
        model.write_back(target)
    model.write_back(target, overwrite=True)
    if name:
        data = anndata.read_h5ad(target) if name == "a.h5ad" else anndata.read_zarr(target)
    np.testing.assert_array_equal(data.X, reference.curve(1500))
    np.testing.assert_array_equal(data.obs["eigenfold_cluster"].astype(int), model.clusters)
    data.uns["iroot"] = 0
    scanpy.tl.dpt(data)
    np.testing.assert_allclose(data.obs["dpt_pseudotime"], model.pseudotime("0"), atol=0.01)
    assert spearmanr(data.obs["dpt_pseudotime"], range(1500)).statistic > 0.99
    drawn = (
        scanpy.pl.diffmap(data, color="eigenfold_cluster", components="2,3", show=False)
        .collections[0]
        .get_offsets()
    )
    assert len(drawn) == 1500 and np.ptp(drawn, axis=0).min() > 0.01


@pytest.mark.parametrize("k", [10, 15])
def test_the_graph_that_is_written_back_is_the_kernel_of_the_fit(k):
    data = anndata.AnnData(reference.s_curve(300))
    eigenfold.fit(data, n_components=2, n_neighbors=k).write_back(data)
    indices, distances = reference.exact_neighbors(data.X, k)
    np.testing.assert_allclose(
        np.take_along_axis(data.obsp["distances"].toarray(), indices, 1), distances, 1e-4
    )
    kernel = sparse.csr_array(reference.kernel_from(indices, distances)).toarray()
    np.testing.assert_allclose(data.obsp["connectivities"].toarray() + np.eye(300), kernel, atol=1e-4)


def test_only_mutual_edges_are_written_back_from_a_fit_on_those():
    data = anndata.AnnData(reference.s_curve(300))
    eigenfold.fit(data, n_components=2, edges="mutual").write_back(data)
    asks = data.obsp["distances"].toarray() > 0
    assert (asks != asks.T).any()
    np.testing.assert_array_equal(data.obsp["connectivities"].toarray() > 0, asks & asks.T)


def test_a_copy_is_written_back_with_the_mutual_edges_of_its_original():
    rows = reference.s_curve(300)
    data = anndata.AnnData(np.vstack([rows, rows[:30]]))
    eigenfold.fit(data, n_components=2, edges="mutual").write_back(data)
    edges = data.obsp["connectivities"]
    assert edges.data.all()
    assert edges[300:].nnz > 30
    np.testing.assert_array_equal(edges[300:, :300].toarray(), edges[:30, :300].toarray())


def test_other_cells_are_not_written_to():
    with pytest.raises(InputError, match="not the cells of the fit"):
        eigenfold.fit(cells(), n_components=2).write_back(cells()[::-1].copy())
