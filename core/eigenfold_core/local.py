"""Fits to one small neighbourhood after another. Patches are (rows, neighbours, features) in float64."""

from collections.abc import Iterator

import numpy as np

REGULARISATION = 1e-3  # of a local Gram matrix, relative to its trace, as in scikit-learn
_VALUES_AT_ONCE = 1 << 20
_MEDIAN_STEPS = 24


def batches(count: int, values_each: int) -> Iterator[slice]:
    """Runs of rows whose patches are small enough to hold together."""
    step = max(1, _VALUES_AT_ONCE // values_each)
    return (slice(start, start + step) for start in range(0, count, step))


def barycentric_weights(points: np.ndarray, others: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 and best rebuild each point from others[near] (Roweis and Saul, 2000)."""
    weights, k = np.empty(near.shape), near.shape[1]
    for some in batches(len(points), k * max(k, points.shape[1])):
        offsets = others[near[some]] - points[some, None].astype(np.float64)
        gram = offsets @ offsets.mT
        trace = np.trace(gram, axis1=1, axis2=2)
        gram += np.eye(k) * np.where(trace > 0, REGULARISATION * trace, 1)[:, None, None]
        weights[some] = np.linalg.solve(gram, np.ones((k, 1)))[..., 0]
    return weights / weights.sum(axis=1, keepdims=True)


def weighted_sums(weights: np.ndarray, values: np.ndarray, near: np.ndarray) -> np.ndarray:
    sums = np.empty((len(near), values.shape[1]))
    for some in batches(len(near), near.shape[1] * values.shape[1]):
        sums[some] = (weights[some, None] @ values[near[some]])[:, 0]
    return sums


def tangent_bases(rows: np.ndarray, near: np.ndarray, dimension: int) -> np.ndarray:
    """(rows, k, dimension): each patch's coordinates on its tangent plane, orthonormal and of mean zero."""
    k = near.shape[1]
    bases = np.empty((*near.shape, dimension))
    for some in batches(len(near), k * max(k, rows.shape[1])):
        patches = rows[near[some]].astype(np.float64)
        patches -= patches.mean(axis=1, keepdims=True)
        gram = patches @ patches.mT
        # Pushing the constant below zero keeps it out of a patch that is flatter than `dimension`.
        gram -= np.trace(gram, axis1=1, axis2=2)[:, None, None]
        bases[some] = np.linalg.eigh(gram)[1][..., -dimension:]
    return bases


def geometric_medians(patches: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The points of least weighted distance, by Weiszfeld's steps. Unlike a mean, one keeps to a cluster."""
    pull, smallest = weights, 1e-9 * np.ptp(patches, axis=1).max(axis=1, keepdims=True) + 1e-100
    for _ in range(_MEDIAN_STEPS):
        medians = (pull[:, None] @ patches)[:, 0] / pull.sum(axis=1, keepdims=True)
        pull = weights / np.maximum(np.linalg.norm(patches - medians[:, None], axis=2), smallest)
    return medians
