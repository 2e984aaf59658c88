"""Short circuits: edges between rows that are near in space but far apart along the data.

The backbone is the edges that both ends count among their few nearest, except those of rows that are
far sparser than their neighbours, joined up by the shortest of the rest.
 An edge is suspect where the way between its ends over the backbone is many times its length.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra, minimum_spanning_tree

_MOST_DIMENSIONS = 5  # above this, the bottleneck between two basins looks like a short circuit
_SOURCES = 48
_DETOUR = 7  # times the edge's length, or the reach of the backbone at its ends
_STRAY = 1.7  # a row's reach over the median of its neighbours'
_FAR = 0.15  # of the backbone's diameter: a shorter detour is only a hole in the sample


def mutual_ranks(near: np.ndarray, distances: np.ndarray, k: int) -> np.ndarray:
    """Which of each row's first k edges its neighbour has among its own first k."""
    return distances[:, :k] <= distances[near[:, :k], k - 1]


def detours(near: np.ndarray, distances: np.ndarray, dimension: float) -> np.ndarray:
    """For each suspect edge a lower bound on its detour, and 0 for the others."""
    if dimension > _MOST_DIMENSIONS:
        return np.zeros(near.shape, np.float32)
    # Chance leaves gaps along a curve, and hubs leave holes in many dimensions, that few neighbours miss.
    k = min(30 if dimension < 1.5 else max(10, round(4 * dimension)), near.shape[1])
    # A thinner backbone has more holes, but is less often short-circuited itself.
    return np.maximum(
        _detours(near, distances, k, _DETOUR), _detours(near, distances, round(0.75 * k), 2 * _DETOUR)
    )


def _detours(near: np.ndarray, distances: np.ndarray, k: int, ratio: float) -> np.ndarray:
    size, reach = len(near), distances[:, k - 1]
    is_usual = reach <= _STRAY * np.median(reach[near[:, :k]], axis=1)
    backbone = mutual_ranks(near, distances, k) & is_usual[:, None] & is_usual[near[:, :k]]

    def graph(is_edge: np.ndarray) -> sparse.csr_array:
        rows, ranks = np.nonzero(is_edge)
        lengths = distances[rows, ranks].astype(np.float64) + 1e-30
        return sparse.csr_array(
            (lengths, (rows.astype(np.int32), near[rows, ranks].astype(np.int32))), (size, size)
        )

    ways = graph(backbone).maximum(minimum_spanning_tree(graph(near >= 0)))
    sources = np.random.default_rng(0).permutation(size)[:_SOURCES]
    paths = dijkstra(ways, directed=False, indices=sources).astype(np.float32)
    paths[np.isinf(paths)] = 0  # no edge leaves a component
    piece = connected_components(ways, directed=False)[1]
    diameters, detour = np.zeros(piece.max() + 1), np.zeros(near.shape, np.float32)
    np.maximum.at(diameters, piece, paths.max(axis=0))
    for path in paths:
        np.maximum(detour, np.abs(path[near] - path[:, None]), out=detour)
    usual = np.maximum(distances, np.maximum(reach[:, None], reach[near]))
    return detour * ((detour > ratio * usual) & (detour > _FAR * diameters[piece, None]))
