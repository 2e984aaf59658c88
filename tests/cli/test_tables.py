"""Tables in and out, through the commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import eigenfold
import reference

IDS = ["=1+1", "-5", 'a "b", c', "ünï", *(f"row{n}" for n in range(4, 300))]
FRAME = pd.DataFrame(reference.s_curve(300).astype(float).round(4), columns=list("xyz"))
FIT = "fit rows.csv store --components 2 --clusters 2"


@pytest.fixture
def fitted(run):
    FRAME.assign(name=IDS, batch=7)[["batch", "name", *"xyz"]].to_csv("rows.csv", index=False)
    assert run(f"{FIT} --id-column name --skip-columns batch").code == 0
    return eigenfold.load("store")


@pytest.mark.parametrize("command", ["export store", "project store rows.csv"])
def test_ids_and_clusters_reach_every_format(run, fitted, command):
    for name in ("out.zarr", "out.npy", "out.parquet", "out.csv"):
        assert run(f"{command} {name}").code == 0
        assert "already exists" in run(f"{command} {name}").error
    group, parquet, csv = (
        zarr.open_group("out.zarr", mode="r"),
        pd.read_parquet("out.parquet"),
        pd.read_csv("out.csv"),
    )
    columns = ["coordinate_1", "coordinate_2"]
    for coordinates in (group["coordinates"][:], np.load("out.npy"), parquet[columns], csv[columns]):
        np.testing.assert_allclose(coordinates, fitted.embedding, atol=1e-3)
    for clusters in (group["clusters"][:], parquet["cluster"], csv["cluster"]):
        np.testing.assert_array_equal(clusters, fitted.clusters)
    assert group["ids"][:].tolist() == parquet["id"].tolist() == IDS
    assert csv["id"].tolist() == ["'=1+1", *IDS[1:]]  # a spreadsheet would run the first
    assert not list(Path().glob(".*"))


def test_reconstruct_takes_what_export_wrote(run, fitted):
    assert run("export store out.parquet").code == run("reconstruct store out.parquet back.csv").code == 0
    back = pd.read_csv("back.csv")
    assert list(back) == ["id", *"xyz"]
    np.testing.assert_allclose(back[list("xyz")], fitted.reconstruct(fitted.embedding), atol=1e-6)


def test_a_refit_reads_the_table_as_the_fit_did(run, fitted):
    Path("rows.csv").write_text("".join(Path("rows.csv").read_text().splitlines(keepends=True)[:-3]))
    assert (
        run("refit store --json").json["input"] | {"rows": 297, "features": 3}
        == run("inspect store --json").json["input"]
    )


PLAIN = FRAME.to_csv(index=False)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        "Exported on Monday\n\n" + PLAIN,
        PLAIN.replace("\n", "\r\n  \n", 9) + ",,\n\n",
        PLAIN.replace("\n", ",\n"),
        FRAME.to_csv(),
        FRAME.to_csv(index_label="ID", quoting=1),
    ],
    ids=["Windows", "semicolons", "title", "empty rows", "empty column", "index", "quoted, with ids"],
)
def test_a_csv_file_as_people_save_it_gives_the_same_fit(run, text):
    Path("rows.csv").write_bytes(text.encode())
    assert run(FIT).code == 0
    model = eigenfold.load("store")
    assert model.feature_names == list("xyz")
    np.testing.assert_allclose(model.embedding, eigenfold.fit(FRAME, n_components=2).embedding, atol=1e-5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((PLAIN + "1,oops,3\n").encode(), "column 'y' of .* such as 'oops'"),
        ((PLAIN + "1,,3\n").encode(), "row 300 holds NaN"),
        (FRAME.to_csv(index=False, header=[0, 1, 2]).encode(), "may be a header"),
        (PLAIN.encode("utf-16"), "UTF-8"),
        (b"", "no numeric column"),
        ((PLAIN + ",".join(map(str, FRAME.sum()))).encode(), "is the total of the others"),
    ],
    ids=["stray word", "empty cell", "numbered header", "UTF-16", "empty", "totals"],
)
def test_an_ambiguous_csv_file_is_refused_with_the_cause(run, content, cause):
    Path("rows.csv").write_bytes(content)
    assert pd.Series(run(FIT).error).str.contains(cause).all()


def test_a_column_named_0_is_a_feature(run):
    FRAME.set_axis(list("012"), axis=1).to_parquet("rows.parquet")
    assert eigenfold.fit("rows.parquet", n_components=2).feature_names == list("012")


def test_a_row_whose_first_cells_are_empty_is_not_taken_for_an_empty_row(run):
    wide = pd.DataFrame(reference.noise(30, 1100)).add_prefix("f")
    wide.iloc[7, :-1] = np.nan
    wide.to_csv("rows.csv", index=False)
    assert "row 7 holds NaN" in run(FIT).error


def test_skipping_an_unnamed_index_costs_no_feature(run):
    FRAME.to_csv("rows.csv")
    assert run(f"{FIT} --skip-columns column0").code == 0
    model = eigenfold.load("store")
    assert model.feature_names == list("xyz") and model.row_ids is None


def test_a_skipped_column_may_be_empty(run):
    FRAME.assign(batch=None).to_csv("rows.csv", index=False)
    assert run(f"{FIT} --skip-columns batch").code == 0
    assert eigenfold.load("store").feature_names == list("xyz")


def test_a_column_of_lists_is_not_dropped_because_its_first_is_missing(run):
    FRAME.assign(vector=[None, *FRAME.to_numpy()[1:]]).to_parquet("rows.parquet")
    assert "column 'vector' differ in length" in run("fit rows.parquet store").error


@pytest.mark.parametrize("name", ["new.csv", "new.npy"])
def test_rows_without_the_fits_other_columns_are_projected(run, fitted, name):
    FRAME.to_csv("new.csv", index=False)
    np.save("new.npy", FRAME)
    assert run(f"project store {name} out.npy").code == 0
    np.testing.assert_allclose(np.load("out.npy"), fitted.embedding, atol=1e-3)


def test_a_fault_in_a_table_like_the_fits_is_the_one_reported(run):
    table = FRAME.assign(code=[*map(str, range(299)), "none"])[["code", *"xyz"]]
    table.to_csv("rows.csv", index=False)
    assert run(f"{FIT} --skip-columns code").code == 0
    table.assign(y=[*FRAME["y"][1:], "oops"]).to_csv("new.csv", index=False)
    assert "column 'y'" in run("project store new.csv out.npy").error
