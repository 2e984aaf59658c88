"""Spectral clustering (Shi and Malik, 2000): k-means on the leading eigenvectors, as linear discriminants."""

import warnings

import numpy as np
from scipy.optimize import linear_sum_assignment

from eigenfold_core.projectors.base import clusters_of
from eigenfold_workers.execution.scratch import Table

_SAMPLE = 50_000


def find_discriminants(vectors: Table, factors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """An affine map of the raw coordinates, whose largest output names the cluster. The biggest is 0."""
    from sklearn.cluster import KMeans

    if count == 1:
        return np.zeros((len(factors) + 1, 1))
    rows = np.random.default_rng(seed).choice(vectors.size, min(_SAMPLE, vectors.size), replace=False)
    sample = vectors.take("vectors", np.sort(rows))[:, : count - 1].astype(np.float64)
    # It warns of fewer distinct rows than clusters, which the report's sizes show.
    with warnings.catch_warnings(action="ignore"):
        means = KMeans(count, n_init=10, random_state=seed).fit(sample)
    centres = means.cluster_centers_[np.argsort(-np.bincount(means.labels_, minlength=count), kind="stable")]
    discriminants = np.zeros((len(factors) + 1, count))
    discriminants[: count - 1] = centres.T / np.where(factors == 0, np.inf, factors)[: count - 1, None]
    discriminants[-1] = -0.5 * (centres**2).sum(axis=1)
    return discriminants


def relabelled(discriminants: np.ndarray, raw: np.ndarray, served: np.ndarray) -> np.ndarray:
    """The clusters in the order that best keeps the labels which the anchors are `served` today."""
    count = discriminants.shape[1]
    agreement = np.zeros((max(count, served.max() + 1), count))
    np.add.at(agreement, (served, clusters_of(raw, discriminants)), 1)
    return discriminants[:, linear_sum_assignment(agreement[:count], maximize=True)[1]]
