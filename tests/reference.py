"""Seeded manifolds, and answers for them that share no code with the product."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.linalg
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, eigsh, splu
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors


def slow_except(cases, *quick):
    """Parameters for a test, of which only the `quick` ones run by default."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def turned(points, features):
    """The same distances in more dimensions, as float32. The rotation depends on the widths alone."""
    frame = np.linalg.qr(np.random.default_rng(1).normal(size=(features, points.shape[1])))[0]
    return (points @ frame.T).astype(np.float32)


def noise(n, features=20, seed=0):
    return np.random.default_rng(seed).normal(size=(n, features)).astype(np.float32)


def clusters(n, features=24, count=8, seed=0):
    """Gaussian clusters that touch, of eight intrinsic dimensions. Every seed has the same centres."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(2).normal(size=(count, 8))
    return turned(1.8 * centres[rng.integers(count, size=n)] + rng.normal(size=(n, 8)), features)


def blobs(sizes, features=5, apart=100, seed=0):
    """Unit Gaussians along a line, one after the other."""
    rows = noise(sum(sizes), features, seed)
    rows[:, 0] += apart * np.repeat(np.arange(len(sizes)), sizes)
    return rows


def roll(n, features=3, seed=0):
    rng = np.random.default_rng(seed)
    turn, height = np.pi * np.sqrt(rng.uniform(1.5**2, 4.5**2, n)), rng.uniform(0, 21, n)
    return turned(np.column_stack([turn * np.cos(turn), height, turn * np.sin(turn)]), features)


def s_curve(n, seed=0):
    rng = np.random.default_rng(seed)
    along = 3 * np.pi * rng.uniform(-0.5, 0.5, n)
    points = [np.sin(along), rng.uniform(0, 2, n), np.sign(along) * (np.cos(along) - 1)]
    return np.column_stack(points).astype(np.float32)


def rectangle(n, sides=(1.6, 1), seed=0):
    return (np.random.default_rng(seed).uniform(size=(n, len(sides))) * sides).astype(np.float32)


def curve(n, seed=0):
    """Two turns of a helix, with a point somewhere in each of n equal steps."""
    along = 4 * np.pi * (np.arange(n) + np.random.default_rng(seed).uniform(0.1, 0.9, n)) / n
    return np.column_stack([np.cos(along), np.sin(along), along / 6]).astype(np.float32)


def on_circles(*angles):
    """A circle for one array of angles, a flat torus for two."""
    return np.column_stack([f(angle) for angle in angles for f in (np.cos, np.sin)]).astype(np.float32)


def circle(n):
    """Evenly spaced, so every eigenvalue comes twice. An even k keeps ties away from the k-th distance."""
    return on_circles(2 * np.pi * np.arange(n) / n)


def torus(side):
    """A square grid, so eigenvalues come four or eight times. k = 12 or 20 ends on a whole shell."""
    return on_circles(*(2 * np.pi * np.indices((side, side)).reshape(2, -1) / side))


def lattice(*sides):
    return np.indices(sides).reshape(len(sides), -1).T.astype(np.int32)


def relative_rms(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def comparable(rows, metric):
    """float64 rows and the metric between them. The cosine distance is that between unit vectors."""
    rows = np.asarray(rows, float)
    if metric == "cosine":
        return rows / np.linalg.norm(rows, axis=1, keepdims=True), "euclidean"
    return rows, {"manhattan": "cityblock"}.get(metric, metric)


def exact_neighbors(rows, k, metric="euclidean"):
    """Indices and distances for rows without copies, self excluded."""
    rows, metric = comparable(rows, metric)
    distances, indices = NearestNeighbors(n_neighbors=k, metric=metric).fit(rows).kneighbors()
    return indices, distances


def recall(rows, indices, metric="euclidean", sample=1000):
    """The share of listed neighbours that are no farther than the true k-th, for rows without copies."""
    (rows, metric), indices, hits = comparable(rows, metric), np.asarray(indices), []
    asked, k = np.random.default_rng(3).permutation(len(rows))[:sample], indices.shape[1]
    for some in np.array_split(asked, math.ceil(len(asked) / 100)):
        distances = cdist(rows[some], rows, metric)
        distances[np.arange(len(some)), some] = np.inf
        reach = np.partition(distances, k - 1, axis=1)[:, k - 1 : k] * (1 + 1e-6)
        listed = np.sort(indices[some], axis=1)
        is_new = np.diff(listed, axis=1, prepend=-1) > 0
        hits.append(is_new & (np.take_along_axis(distances, listed, axis=1) <= reach))
    return np.concatenate(hits).mean()


def kernel_from(indices, distances, bandwidth=None):
    """exp(-d² / (s_i s_j)) on the union of both directions' edges, with 1 on the diagonal."""
    (n, k), distances = indices.shape, np.asarray(distances, float)
    scale = distances[:, math.ceil(k / 2) - 1] if bandwidth is None else np.full(n, bandwidth)
    values = np.exp(-(distances**2) / (scale[:, None] * scale[indices]))
    directed = sparse.csr_array((values.ravel(), (np.arange(n).repeat(k), indices.ravel())), (n, n))
    return directed.maximum(directed.T) + sparse.eye_array(n)


def kernel_of(model, neighbors=None):
    """The kernel on a model's own neighbours, or on the given ones, with the links that it reports."""
    indices, distances = neighbors or map(np.asarray, model.neighbors())
    kernel = kernel_from(indices, distances, model.report.bandwidth)
    for link in model.report.links:
        kernel = kernel + sparse.csr_array(([link.weight] * 2, (link.rows, link.rows[::-1])), kernel.shape)
    return kernel


def normalised(kernel, alpha):
    """W = Q^-α K Q^-α"""
    weights = sparse.diags_array(kernel.sum(axis=1) ** -float(alpha))
    return sparse.csr_array(weights @ kernel @ weights)


@dataclass(frozen=True)
class Spectrum:
    """The lowest non-trivial eigenpairs of I - D⁻¹ W, in float64."""

    gaps: np.ndarray  # 1 - eigenvalue
    vectors: np.ndarray  # of unit norm under `mass`
    mass: np.ndarray  # the stationary distribution
    rows: np.ndarray  # those that take part: all but the islands

    def value_errors(self, eigenvalues):
        return np.abs((1 - eigenvalues) / self.gaps[: len(eigenvalues)] - 1)

    def vector_errors(self, columns):
        """Each column's relative distance from the span of the vectors with 1 - λ within 5% of its own."""
        errors = []
        for gap, column in zip(self.gaps, np.asarray(columns, float)[self.rows].T, strict=False):
            span = self.vectors[:, np.abs(self.gaps - gap) <= 0.05 * gap]
            rest = column - span @ (span.T @ (self.mass * column))
            errors.append(np.sqrt(self.mass @ rest**2 / (self.mass @ column**2)))
        return np.array(errors)


def spectrum(weights, count, rows=None, thin=False):
    """A dense solve where that is quick. `thin` graphs are factorised, as plain Lanczos would take hours."""
    rows = np.arange(weights.shape[0]) if rows is None else rows
    weights = weights[rows][:, rows]
    degrees, n, count = weights.sum(axis=1), len(rows), min(count, len(rows) - 1)
    away, inverse_roots = weights - sparse.diags_array(weights.diagonal()), sparse.diags_array(degrees**-0.5)
    laplacian = inverse_roots @ (sparse.diags_array(away.sum(axis=1)) - away) @ inverse_roots
    options = {"k": count + 1, "v0": np.random.default_rng(4).normal(size=n)}
    if n <= 1200:
        gaps, vectors = scipy.linalg.eigh(laplacian.toarray(), subset_by_index=(0, count))
    elif thin:
        shifted = sparse.csc_array(laplacian + 1e-9 * sparse.eye_array(n))
        factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        inverse = LinearOperator((n, n), factors.solve, dtype=float)
        gaps, vectors = eigsh(laplacian, sigma=-1e-9, OPinv=inverse, **options)
    else:
        values, vectors = eigsh(sparse.eye_array(n) - laplacian, which="LA", tol=1e-9, **options)
        gaps = 1 - values
    order, mass = np.argsort(gaps)[1:], degrees / degrees.sum()
    return Spectrum(gaps[order], vectors[:, order] / np.sqrt(mass)[:, None], mass, rows)


def spectrum_of(model, neighbors=None, thin=False, extra=12):
    """The true spectrum for a model of rows without copies. Too few `extra` vectors only add to errors."""
    kernel = kernel_of(model, neighbors)
    labels = connected_components(kernel >= 1e-3)[1]
    is_island = np.isin(labels, [labels[island.first_row] for island in model.report.islands])
    weights = normalised(kernel, 0 if model.settings.method == "laplacian" else model.settings.alpha)
    return spectrum(weights, model.settings.n_components + extra, np.flatnonzero(~is_island), thin)


def assert_solved(model, truth=None, within=0.01):
    """Each 1 - λ and each column is right, and the columns are orthonormal, so none repeats another."""
    truth, vectors = truth or spectrum_of(model), np.asarray(model.eigenvectors, float)
    values, columns = truth.value_errors(model.eigenvalues), truth.vector_errors(model.embedding)
    assert values.max() < within, f"1 - eigenvalue is off by {values}"
    assert columns.max() < within, f"columns are off by {columns}"
    gram = vectors[truth.rows].T @ (truth.mass[:, None] * vectors[truth.rows])
    np.testing.assert_allclose(gram, np.eye(len(gram)), atol=1e-3)


def procrustes_error(found, expected, then=None):
    """Relative RMS error after the best rigid motion, or that of the pair `then` under the same one."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    ours, theirs = found.mean(axis=0), expected.mean(axis=0)
    rotation = scipy.linalg.orthogonal_procrustes(found - ours, expected - theirs)[0]
    found, expected = then or (found, expected)
    return relative_rms((found - ours) @ rotation, expected - theirs)


def roll_with_truth(n, seed=0, noise=0.0, hole=False):
    """A swiss roll in three dimensions, and each row's arc length and height."""
    rng = np.random.default_rng(seed)
    turn, height = np.pi * np.sqrt(rng.uniform(1.5**2, 4.5**2, n)), rng.uniform(0, 21, n)
    arc = (turn * np.sqrt(1 + turn**2) + np.arcsinh(turn)) / 2
    kept = ~(hole & (np.abs(arc - 55) < 15) & (np.abs(height - 10.5) < 7))
    rows = (
        np.column_stack([turn * np.cos(turn), height, turn * np.sin(turn)]) + rng.normal(size=(n, 3)) * noise
    )
    return rows[kept].astype(np.float32), np.column_stack([arc, height])[kept]


def sphere(n, dimension=2, seed=0):
    rows = noise(n, dimension + 1, seed)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def affine_r2(coordinates, truth):
    """The share of each column of `truth` that an affine map of the coordinates explains."""
    basis = np.column_stack([np.asarray(coordinates, float), np.ones(len(truth))])
    return 1 - (truth - basis @ np.linalg.lstsq(basis, truth)[0]).var(axis=0) / truth.var(axis=0)
