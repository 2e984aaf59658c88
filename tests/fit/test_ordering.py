"""The order of regions, which decides how many edges leave a block."""

import numpy as np
import pytest

import reference
from eigenfold_workers.graph.ordering import bisection_order


def ordered(centres):
    order = bisection_order(centres.astype(np.float32), np.ones(len(centres), int))
    assert sorted(order) == list(range(len(centres)))
    return order


@pytest.mark.parametrize("seed", range(3))
def test_a_spiral_is_followed_from_end_to_end(seed):
    """A straight cut would cross each of its turns."""
    steps = np.random.default_rng(seed).permutation(200)
    angles = np.sqrt(steps + 20) * 2
    spiral = np.column_stack([angles * np.cos(angles), angles * np.sin(angles)])
    assert set(np.diff(steps[ordered(spiral)])) in ({1}, {-1})


def test_clusters_far_apart_stay_whole():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(4), [20, 30, 30, 40]))
    centres = reference.noise(120, 8) + 100 * np.eye(8)[labels]
    assert np.count_nonzero(np.diff(labels[ordered(centres)])) == 3


@pytest.mark.parametrize(
    "centres", [np.zeros((1, 2)), np.zeros((7, 2)), np.c_[[0, 0, 0, 1e-20, 1, 1e13]], np.eye(3)]
)
def test_equal_and_far_centres_are_ordered_too(centres):
    ordered(centres)
