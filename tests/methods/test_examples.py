"""The scripts in examples/ reach their reference scores."""

import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def scores(monkeypatch, capsys, tmp_path):
    def run(script, *data):
        monkeypatch.setattr(sys, "argv", [script, *map(str, data), str(tmp_path / "picture.png")])
        runpy.run_path(Path(__file__).parents[2] / "examples" / script)
        assert (tmp_path / "picture.png").stat().st_size > 10_000
        return [float(number) for number in re.findall(r": (\d+\.\d+)", capsys.readouterr().out)]

    return run


def test_two_coordinates_give_the_angle_of_a_molecule(scores, real_data):
    assert scores("molecule.py", real_data("ala2.npz"))[0] >= 0.97


def test_pseudotime_orders_both_lineages(scores, real_data):
    first, second = scores("cells.py", real_data("paul15.npz"))
    assert min(first, second) >= 0.87


def test_one_coordinate_follows_a_pulse_that_no_linear_mode_can(scores):
    isomap, pca = scores("reduced_order.py")
    assert isomap < 2 * 0.35 and pca > 90
