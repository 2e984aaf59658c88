"""Measures of whether an embedding can be trusted. Each works on a sample that is small enough to hold."""

import numpy as np
from scipy.spatial import KDTree

from eigenfold_core.grouping import squares_between
from eigenfold_core.manifest import Quality

SAMPLE = 1024
HIGH_DIMENSION = 10  # above this, estimates run low and a few coordinates cannot hold the data
_JUDGED = 256  # rows of the sample whose neighbourhoods are ranked
_RANKED = 10
_HARMONIC_FROM = 0.9  # share of a coordinate's variance that earlier ones explain
_MOST_PREDICTORS = 8
_NOISE_FROM = 0.85  # of the dimension of the shuffled features
_FEW_ROWS, _FEW_SHARE = 32, 0.001


def likelihood_dimension(distances: np.ndarray) -> float:
    """Levina and Bickel's maximum likelihood, pooled over rows, from sorted distances to k neighbours."""
    distances = distances[distances[:, 0] > 0].astype(np.float64)
    logs = np.log(distances[:, -1:] / distances[:, :-1])
    return float(logs.size / logs.sum()) if logs.sum() > 0 else 0.0


def ratio_dimension(near: np.ndarray, far: np.ndarray) -> float:
    """From the median ratio of the distances to the k-th and the 2 k-th neighbour; robust to outliers."""
    growth = np.median(np.log(far[near > 0] / near[near > 0])) if np.any(near > 0) else 0
    return float(np.log(2) / growth) if growth > 0 else 0.0


def shuffled(rows: np.ndarray) -> np.ndarray:
    """Each feature in an order of its own: the same spreads, and no structure."""
    return np.random.default_rng(0).permuted(rows, axis=0)


def is_noise(dimension: float, shuffled_dimension: float) -> bool:
    """Up to three independent features are a line, a sheet or a box, which is structure enough."""
    return dimension > max(_NOISE_FROM * shuffled_dimension, 3.5)


def neighborhood_score(judge: np.ndarray, judged: np.ndarray, k: int) -> float:
    """1, less a penalty for each of the k nearest in `judged` by its rank in `judge` (Venna and Kaski, 2001).

    Both hold squared distances from some rows to all n, infinite from a row to itself.
    """
    n, near = judge.shape[1], np.argpartition(judged, k - 1, axis=1)[:, :k]
    pairs = zip(np.sort(judge, axis=1), np.take_along_axis(judge, near, axis=1), strict=True)
    ranks = 1 + np.array([np.searchsorted(*pair) for pair in pairs])
    return float(1 - np.maximum(ranks - k, 0).mean() * 2 / max(2 * n - 3 * k - 1, 1))


def harmonics(coordinates: np.ndarray) -> list[int]:
    """The components, from 1, that neighbours in the earlier, independent ones predict."""
    spreads = coordinates.std(axis=0)
    unit = (coordinates - coordinates.mean(axis=0)) / np.where(spreads > 0, spreads, 1)
    independent, found, near = [0], [], None
    for column in range(1, unit.shape[1]):
        if len(independent) > _MOST_PREDICTORS:
            break
        if near is None:
            near = KDTree(unit[:, independent]).query(unit[:_JUDGED, independent], 5)[1]
        others = near != np.arange(len(near))[:, None]
        predicted = (unit[near, column] * others).sum(axis=1) / others.sum(axis=1)
        own = unit[: len(near), column]
        if np.mean((own - predicted) ** 2) < (1 - _HARMONIC_FROM) * own.var():
            found.append(column + 1)
        else:
            independent, near = [*independent, column], None
    return found


def localised(squares: np.ndarray, fourths: np.ndarray, n_rows: int) -> list[int]:
    """The components, from 1, whose sums of powers show that they sit on a few rows."""
    carriers = np.divide(squares**2, fourths, out=np.full(len(squares), np.inf), where=fourths > 0)
    few = min(max(_FEW_ROWS, _FEW_SHARE * n_rows), 0.05 * n_rows)
    return (1 + np.flatnonzero(carriers < few)).tolist()


def judge(rows: np.ndarray, coordinates: np.ndarray, form: int, on_few_rows: list[int]) -> Quality | None:
    """`rows` are prepared, distinct and in random order. None where they are too few to judge."""
    if len(rows) < 4 * _RANKED:
        return None

    def squares(points: np.ndarray, form: int = 0) -> np.ndarray:
        points = np.ascontiguousarray(points / (1 if form else np.abs(points).max() or 1), np.float32)
        found = np.maximum(squares_between(points[:_JUDGED], points, form), 0)
        np.fill_diagonal(found, np.inf)
        return found

    def dimension(squares: np.ndarray) -> float:
        return likelihood_dimension(np.sqrt(np.sort(np.partition(squares, _RANKED)[:, :_RANKED])))

    given, embedded, linear = (
        squares(rows, form),
        squares(coordinates),
        squares(_scores(rows, coordinates.shape[1])),
    )
    return Quality(
        sample=len(rows),
        trustworthiness=neighborhood_score(given, embedded, _RANKED),
        continuity=neighborhood_score(embedded, given, _RANKED),
        pca_trustworthiness=neighborhood_score(given, linear, _RANKED),
        pca_continuity=neighborhood_score(linear, given, _RANKED),
        dimension=dimension(given),
        shuffled_dimension=dimension(squares(shuffled(rows), form)),
        harmonics=harmonics(coordinates.astype(np.float64)),
        localised=on_few_rows,
    )


def _scores(rows: np.ndarray, count: int) -> np.ndarray:
    """The leading principal components, by a few steps of subspace iteration."""
    centred = rows - rows.mean(axis=0)
    centred /= np.abs(centred).max() or 1
    axes = centred[: count + 10].T
    for _ in range(4):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    along = centred @ axes
    return along @ np.linalg.eigh(along.T @ along)[1][:, -count:]
