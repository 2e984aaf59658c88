"""The best pipeline we could assemble from public libraries: pynndescent, scipy and pyamg."""

import math
import time
import warnings

import numpy as np
import zarr
from scipy import sparse
from scipy.sparse.linalg import eigsh, lobpcg

K, COMPONENTS = 15, 16


def kernel(indices: np.ndarray, distances: np.ndarray) -> sparse.csr_array:
    """The adaptive kernel at alpha 1, as the symmetric matrix W, in the distances' precision."""
    n, k = indices.shape
    scale = distances[:, math.ceil(k / 2) - 1]
    values = np.exp(-(distances**2) / (scale[:, None] * scale[indices]))
    one_way = sparse.csr_array(
        (values.ravel(), indices.ravel(), np.arange(0, n * k + 1, k, indices.dtype)), (n, n)
    )
    matrix = one_way.maximum(one_way.T) + sparse.eye_array(n, dtype=values.dtype)
    return scaled(matrix.tocsr(), 1 / matrix.sum(axis=1))


def scaled(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    values = matrix.data * np.repeat(factors, np.diff(matrix.indptr)) * factors[matrix.indices]
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def by_eigsh(weights: sparse.csr_array, count: int, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """1 - eigenvalue and the unit eigenvectors of D^-1/2 W D^-1/2, without the trivial one."""
    symmetric = scaled(weights, weights.sum(axis=1) ** -0.5)
    values, vectors = eigsh(symmetric, count + 1, which="LA", tol=tolerance, ncv=max(3 * count, 20), rng=0)
    return 1 - values[-2::-1].astype(float), vectors[:, -2::-1]


def by_lobpcg(weights: sparse.csr_array, count: int, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """The same, preconditioned by algebraic multigrid, with a few guard vectors."""
    import pyamg

    weights = weights.astype(float)
    roots = np.sqrt(weights.sum(axis=1))
    laplacian = sparse.csr_array(sparse.eye_array(len(roots)) - scaled(weights, 1 / roots))
    shifted = sparse.csr_array(laplacian + 1e-8 * sparse.eye_array(len(roots)))
    multigrid = pyamg.smoothed_aggregation_solver(
        shifted, B=roots[:, None], max_coarse=2000, coarse_solver="splu"
    )
    start = np.random.default_rng(0).normal(size=(len(roots), count + 4))
    with warnings.catch_warnings(action="ignore"):  # it stops at the count of iterations, on purpose
        values, vectors = lobpcg(
            laplacian,
            start,
            M=multigrid.aspreconditioner(),
            Y=roots[:, None],
            tol=1e-12,
            maxiter=iterations,
            largest=False,
        )
    return values[:count], vectors[:, :count]


def by_scanpy(source: str, rows: int | None = None) -> None:
    """Its own kernel and its own search, so only its time can be compared."""
    import scanpy

    data = scanpy.AnnData(zarr.open_array(source, mode="r")[:rows])
    scanpy.pp.neighbors(data, K + 1, use_rep="X")
    scanpy.tl.diffmap(data, COMPONENTS + 1)


def fit(source: str, output: str, solver: str, effort: float, rows: int | None = None) -> dict[str, float]:
    """From Zarr to Zarr: the graph, the embedding and the rows that projection would need."""
    from pynndescent import NNDescent
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    marks = [time.perf_counter()]
    data = zarr.open_array(source, mode="r")[:rows]
    indices, distances = (
        part[:, 1:] for part in NNDescent(data, n_neighbors=K + 1, random_state=0).neighbor_graph
    )
    marks.append(time.perf_counter())
    weights = kernel(indices, distances)
    order = reverse_cuthill_mckee(weights, symmetric_mode=True)  # near rows together, for the caches
    gaps, ordered = {"eigsh": by_eigsh, "lobpcg": by_lobpcg}[solver](
        weights[order][:, order], COMPONENTS, effort
    )
    vectors = np.empty(ordered.shape, np.float32)
    vectors[order] = ordered
    degrees = weights.sum(axis=1)
    embedding = vectors * np.sqrt(degrees.sum() / degrees)[:, None] * (1 - gaps).astype(np.float32)
    marks.append(time.perf_counter())
    group = zarr.create_group(output, overwrite=True)
    arrays = {"indices": indices, "distances": distances, "embedding": embedding, "rows": data, "gaps": gaps}
    for name, values in arrays.items():
        group.create_array(
            name, data=values, compressors=None, chunks=(min(20_000, len(values)), *values.shape[1:])
        )
    marks.append(time.perf_counter())
    return dict(zip(("graph", "solve", "write"), np.diff(marks), strict=True))
