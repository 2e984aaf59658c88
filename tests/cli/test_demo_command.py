"""`eigenfold demo`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import eigenfold

SVG = "{http://www.w3.org/2000/svg}"


def test_the_demo_fits_serves_and_draws_new_points_among_their_like(run):
    ran = run("demo --rows 5000")
    assert ran.code == 0, ran.err
    assert re.search(r"Served it on 127\.0\.0\.1:\d+", ran.out)
    assert int(re.search(r"(\d+) of them were flagged", ran.out)[1]) < 10
    (folder,) = Path("eigenfold-demo").iterdir()
    assert eigenfold.load(folder / "store").report.rows == 5000

    def marks(group):
        """x, y and hue."""
        circles = group.findall(f"{SVG}circle")
        return np.array(
            [[c.get("cx"), c.get("cy"), re.search(r"\d+", c.get("fill"))[0]] for c in circles], float
        )

    panel = ElementTree.parse(folder / "embedding.svg").findall(f"{SVG}g")[-1]
    dots, rings = marks(panel), marks(panel.find(f"{SVG}g"))
    nearest = np.linalg.norm(rings[:, None, :2] - dots[:, :2], axis=2).argmin(axis=1)
    assert len(rings) == 200
    assert np.abs(rings[:, 2] - dots[nearest, 2]).mean() < 0.02 * np.ptp(dots[:, 2])


def test_a_folder_that_cannot_be_made_gets_one_line(run):
    Path("taken").write_text("mine")
    assert "taken" in run("demo taken --rows 2000").error
    assert Path("taken").read_text() == "mine"
