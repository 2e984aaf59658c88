"""The coarse problem and Rayleigh-Ritz, on matrices whose answers are known."""

import numpy as np
import pytest
from scipy import sparse

from eigenfold_core.coarse import CoarseProblem
from eigenfold_core.kernels.prolongator import smooth
from eigenfold_core.ritz import ritz_pairs

RING = 400


def ring_with_traps(n_traps, flow=1e-8):
    """Light traps that hang on a ring, by links so weak that their eigenvalues are the lowest."""
    ring = n_traps + np.arange(RING)
    ends = np.r_[:n_traps, ring], np.r_[ring[: 5 * n_traps : 5], np.roll(ring, 1)]
    flows = np.r_[flow * np.arange(1, n_traps + 1), np.full(RING, 0.25)] / RING
    links = sparse.csr_array((flows, ends), (n_traps + RING,) * 2)
    stiffness = sparse.csr_array(sparse.csgraph.laplacian(links + links.T))
    masses = np.r_[np.full(n_traps, 0.01), np.ones(RING)]
    return CoarseProblem(stiffness, sparse.diags_array(masses / masses.sum(), format="csr"), 10**6, 16, 0)


def test_traps_that_fill_the_block_do_not_hide_the_widespread_vectors():
    coarse = ring_with_traps(40)
    lowest_of_ring = 0.5 * (1 - np.cos(2 * np.pi / RING))
    assert coarse.start.values[-1] < lowest_of_ring
    np.testing.assert_allclose(coarse.start_beside_traps(40).values[1:3], lowest_of_ring, rtol=0.05)


def test_the_deepest_traps_take_the_places_that_no_widespread_vector_could_claim():
    coarse = ring_with_traps(40, flow=1e-11)
    values = coarse.start_beside_traps(40).values
    ring = 0.5 * (1 - np.cos(2 * np.pi / RING * np.array([1, 1, 2, 2])))
    np.testing.assert_allclose(values[1:5], ring, rtol=0.05)
    np.testing.assert_allclose(values[5:], 1e-11 / 0.01 * np.arange(1, 12), rtol=0.05)


def test_a_few_traps_need_no_other_start():
    assert ring_with_traps(2).start_beside_traps(2) is None


def test_traps_alone_need_no_other_start():
    assert ring_with_traps(40).start_beside_traps(40 + RING) is None


def test_a_near_copy_does_not_spoil_a_trusted_ritz_vector():
    """They differ by too little to tell apart, in a direction with far more energy than the vector."""
    basis = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 1e-5]])
    stiffness, gram = basis.T @ np.diag([0, 1e-10, 1]) @ basis, basis.T @ basis
    assert ritz_pairs(stiffness, gram, 2, trusted=2)[0][1] == pytest.approx(1e-10, rel=1e-6, abs=0)
    assert ritz_pairs(stiffness, gram, 2)[0][1] > 1.2e-10


def test_rows_without_an_aggregate_join_a_trap_only_as_far_as_their_edges_lead_there():
    """A chain: a tail, the trap, then over a weak edge two more rows without one, and an aggregate."""
    edges = sparse.diags_array([0.2, 0.01, 1, 1], offsets=1, shape=(5, 5))
    edges = edges + edges.T
    steps = sparse.csr_array(edges / (1 + edges.sum(axis=1))[:, None])
    csr = steps.indptr.astype(np.int64), steps.indices.astype(np.uint32), steps.data.astype(np.float32)
    aggregates, weights = np.uint32([[0], [0], [0], [0], [1]]), np.float32([[0], [1], [0], [0], [1]])
    for _ in range(2):
        smoothed = np.zeros((5, 2), np.uint32), np.zeros((5, 2), np.float32)
        smooth(*csr, aggregates, weights, 0.9, 1, np.zeros(2), np.empty(3, np.uint32), *smoothed)
        aggregates, weights = smoothed
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_allclose((weights * (aggregates == 0)).sum(axis=1), [1, 1, 0, 0, 0], atol=0.02)
