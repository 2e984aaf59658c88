"""Independent answers: exact neighbours by NumPy, and a tight float64 solve by scipy."""

import numpy as np
import xxhash
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh, splu

from benchmarks import peer
from benchmarks.inputs import DATA

_TRUE_VECTORS = 22


def exact_neighbors(queries: np.ndarray, data: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k nearest after the first, which is the row itself. `data` may be a Zarr array."""
    import faiss

    heap = faiss.ResultHeap(len(queries), k + 9)
    for start in range(0, data.shape[0], 250_000):
        squares, found = faiss.knn(np.float32(queries), np.float32(data[start : start + 250_000]), k + 9)
        heap.add_result(squares, found + start)
    heap.finalize()
    # The product's rounding can misorder close neighbours, so they are measured again.
    wanted, places = np.unique(heap.I, return_inverse=True)
    rows = data[wanted]
    distances = np.array(
        [
            np.linalg.norm(rows[near] - np.float64(query), axis=1)
            for query, near in zip(queries, places, strict=True)
        ]
    )
    order = np.argsort(distances, axis=1)[:, 1 : k + 1]
    return np.take_along_axis(heap.I, order, 1), np.take_along_axis(distances, order, 1)


def _sample(count: int) -> np.ndarray:
    """2,000 rows that no contender chose."""
    return np.sort(np.random.default_rng(1234).choice(count, 2000, replace=False))


def recall_of(data: np.ndarray, indices: np.ndarray) -> float:
    """Of neighbours whose distances are on another scale."""
    sample, distances = _sample(len(data)), np.empty(indices.shape)
    distances[sample] = np.linalg.norm(data[indices[sample]] - np.float64(data[sample, None]), axis=2)
    return recall(data, distances)


def recall(data: np.ndarray, distances: np.ndarray) -> float:
    sample = _sample(data.shape[0])
    true = exact_neighbors(data[sample], data, distances.shape[1])[1]
    return float(np.mean(np.asarray(distances[sample]) <= true[:, -1:] * (1 + 1e-5)))


def true_eigenpairs(
    indices: np.ndarray, distances: np.ndarray, is_thin: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """1 - eigenvalue, the symmetric form's vectors and the roots of the degrees. They are kept on disk."""
    path = DATA / f"true-{xxhash.xxh3_64_hexdigest(np.ascontiguousarray(indices, np.int64))}.npz"
    if not path.exists():
        weights = peer.kernel(indices.astype(np.int32), distances.astype(float))
        roots = np.sqrt(weights.sum(axis=1))
        order = sparse.csgraph.reverse_cuthill_mckee(weights, symmetric_mode=True)
        weights = weights[order][:, order]
        gaps, vectors = _by_shift_invert(weights) if is_thin else peer.by_eigsh(weights, _TRUE_VECTORS, 1e-7)
        np.savez(path, gaps=gaps, vectors=vectors[np.argsort(order)], roots=roots)
    with np.load(path) as stored:
        return stored["gaps"], stored["vectors"], stored["roots"]


def _by_shift_invert(weights: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    shift, identity = 1e-6, sparse.eye_array(weights.shape[0])
    laplacian = sparse.csc_array((1 + shift) * identity - peer.scaled(weights, weights.sum(axis=1) ** -0.5))
    factors = splu(laplacian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    values, vectors = eigsh(
        LinearOperator(weights.shape, factors.solve, dtype=float), _TRUE_VECTORS + 1, tol=1e-8, rng=0
    )
    return 1 / values[-2::-1] - shift, vectors[:, -2::-1]


def errors(
    gaps: np.ndarray, embedding: np.ndarray, true: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> tuple[float, float]:
    """The worst relative error of a 1 - eigenvalue, and the worst distance of a column from the span
    of the true vectors whose 1 - eigenvalue is within 5% of its own."""
    true_gaps, vectors, roots = true
    columns = embedding * roots[:, None]
    overlaps = (vectors.T @ columns / np.linalg.norm(columns, axis=0)) ** 2
    is_near = np.abs(true_gaps[:, None] / true_gaps[: len(gaps)] - 1) <= 0.05
    outside = np.sqrt(np.maximum(1 - (overlaps * is_near).sum(axis=0), 0))
    return float(np.abs(gaps / true_gaps[: len(gaps)] - 1).max()), float(outside.max())
