"""The report, as a browser shows it."""

import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import eigenfold
import reference

HOSTILE = "<script>document.title='ran'</script> $x_$"


@pytest.fixture
def page(run):
    rows, truth = reference.roll_with_truth(1500)
    frame = pd.DataFrame(rows, columns=list("xyz")).assign(side=np.where(truth[:, 0] < 55, HOSTILE, "_外"))
    frame[30:].to_parquet("<b>.parquet")
    assert run("fit <b>.parquet store --components 6").code == 0
    frame.to_parquet("<b>.parquet")
    assert run("refit store").code == 0
    assert run("report store page.html --color side --json").json["verdict"]["level"] == "good"
    return Path("page.html").absolute()


def test_the_page_stands_alone_and_users_text_stays_text(page):
    text = page.read_text(encoding="utf-8")
    assert (
        "<script" not in text and "&lt;b&gt;.parquet" in text and "http" not in text.replace("http-equiv", "")
    )
    charts = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r'base64,([^"]+)"', text)]
    assert len(charts) == 4
    assert {HOSTILE[:40], "_外", "side"} <= set(charts[0].itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_shows_the_verdict_first_and_the_embedding_below(page, tmp_path):
    quiet = ["no-first-run", "disable-background-networking", "disable-component-update", "disable-sync"]
    flags = ["headless", "disable-gpu", "disable-quic", *quiet, f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0) + [
        "window-size=1000,1000",
        "screenshot=shot.png",
        "dump-dom",
    ]
    command = ["chromium", *(f"--{flag}" for flag in flags), page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert re.search(r"<body>\s*<header[^>]*>\s*<h1>This embedding is faithful", shown)
    assert "<title>eigenfold: diffusion of 1,500 rows</title>" in shown
    red, _, blue = imread("shot.png")[350:, :, :3].transpose(2, 0, 1)
    assert min(np.sum(red > blue + 0.5), np.sum(blue > red + 0.3)) > 2000  # the two sides' colours


def test_many_rows_are_shaded_by_density():
    rows = reference.noise(100_000, 2) * [2, 1]
    axes = eigenfold.fit(rows, method="pca", n_components=2).plot(rows[:, 0], ax=Figure().subplots())
    image = axes.images[0].get_array()
    left, middle, right = (image[145:170, at : at + 25] for at in (95, 145, 195))
    assert middle[..., 3].mean() > 0.8 > 0.1 > image[:60, :60, 3].mean()
    assert right[..., 1].mean() > left[..., 1].mean() + 0.2


def test_a_wrong_colour_or_name_is_one_line(run, page):
    assert "such as x, y, z, side" in run("report store --color nothing").error
    assert "should end in .html" in run("report store <b>.parquet").error
    assert "from 1 to 6" in run("report store --components 1 7").error


def test_diagnose_prints_its_verdict_and_flags(run, rows):
    lines = run("diagnose rows.zarr").out.splitlines()
    assert lines[0].startswith("The rows lie near a manifold of about ")
    assert "Suggested: --neighbors 15 --components 4" in lines
    assert run("diagnose rows.zarr --json").json["dimension"] == pytest.approx(2, rel=0.15)
