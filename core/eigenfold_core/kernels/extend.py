"""The Nyström extension of one row after another: search the landmarks, weigh them, average."""

from typing import Any

import numpy as np

from eigenfold_core.kernels.beam import (
    CELLS_ENTERED,
    INNER,
    OUTER,
    REGIONS_ENTERED,
    SCALE,
    SMALLEST_SCALE,
    WEIGHT,
    Landmarks,
    Search,
    ask_for_row,
    distance_of,
    find_cells,
    remoteness_of,
    search_all,
    search_graph,
    weigh_query,
)
from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.lists import EMPTY, node_of, square_of
from eigenfold_core.kernels.simd import prefetch

_ONE_WAY = 1e-6
_BEAM_STEP = 32  # keys that `insert` moves at once with the widest registers


@helper
def _fade(distance: float, inner: float, outer: float) -> float:
    """1 up to the inner radius, 0 from the outer one, linear between."""
    if distance <= inner:
        return 1.0
    return (outer - distance) / (outer - inner) if distance < outer else 0.0


@helper
def _exponent(key: np.uint64, scale: float, bandwidth: float, radii: np.ndarray) -> Any:
    return square_of(key) / (scale * (bandwidth or radii[node_of(key), SCALE]))


@kernel
def extend(
    queries: np.ndarray,
    left_out: np.ndarray,
    landmarks: Landmarks,
    values: np.ndarray,
    factors: np.ndarray,
    threshold: float,
    k: int,
    bandwidth: float,
    mutual: bool,
    width: int,
    form: int,
    doubtful: float,
    unit: float,
    margin: float,
    coded_from: float,
    marks: np.ndarray,
    averages: np.ndarray,
    novelty: np.ndarray,
    chosen: np.ndarray,
    shares: np.ndarray,
    exponents: np.ndarray,
    nearest_keys: np.ndarray,
) -> None:
    """Weighted averages of `values` times any `factors`, and each query's remoteness over the `threshold`.

    `width` is the beam's, or 0 for an exact search. The next six are as in `Search`; `marks` come in
    as zeros, and are left so.
    `left_out`, if not empty, names a landmark for each query to ignore.
    The last four arrays, if not empty, receive the fields of `Averages` that are optional.
    With `mutual`, an edge needs both ends' radii to reach; the rest count only where there is no such edge.
    """
    n, radii = len(landmarks.rows), landmarks.radii
    rule = k, max(width, k + 3), form, doubtful, unit, margin, coded_from
    beam = np.empty(-(-max(width, k + 3) // _BEAM_STEP) * _BEAM_STEP, np.uint64)
    waiting, weights = np.empty_like(beam), np.zeros((2, landmarks.code_grid.shape[1]), np.int16)
    room = np.empty((2, max(min(n, 4096 + 64 * width), width) + 1), np.uint64)
    search = of_all = Search(*rule, beam, waiting, room[0], room[1], marks, weights)
    regions, cells = np.empty(REGIONS_ENTERED, np.uint64), np.empty((len(queries), CELLS_ENTERED), np.uint64)
    # Queries take their turns in cell order, so that each finds in the cache what the last one read.
    homes, own = np.zeros(len(queries), np.int64), np.nan
    for i in range(len(queries) if width else 0):
        own = weigh_query(queries, i, landmarks, search)
        find_cells(queries, i, landmarks, search, own, regions, cells[i])
        homes[i] = node_of(cells[i, 0])
    order = np.argsort(homes)
    for turn, i in enumerate(order):
        coming = order[min(turn + 1, len(order) - 1)]
        ask_for_row(queries, coming)
        prefetch(cells, coming, 0)
        skipped = left_out[i] if len(left_out) else -1
        if width:
            own = weigh_query(queries, i, landmarks, search) if len(queries) > 1 else own
            met, count = search.met, search_graph(queries, i, landmarks, search, own, cells[i], skipped)
        if width == 0 or beam[k] == EMPTY:
            if len(of_all.met) <= n:
                room = np.empty((2, n + 1), np.uint64)
                of_all = Search(*rule, beam, waiting, room[0], room[1], marks, weights)
            met, count = of_all.met, search_all(queries, i, landmarks, of_all, skipped)

        for rank in range(nearest_keys.shape[1]):
            nearest_keys[i, rank] = beam[rank]
        last = k + 2
        while beam[last] == EMPTY:
            last -= 1
        nearest, inner = distance_of(beam[0]), distance_of(beam[min(k, last)])
        outer = min(inner + nearest, distance_of(beam[last]))
        scale = bandwidth if bandwidth else max(distance_of(beam[min((k + 1) // 2, last)]), SMALLEST_SCALE)

        # Weights are taken relative to the largest, so they cannot all underflow.
        edges, least = 0, np.inf
        for m in range(count):
            node, distance = node_of(met[m]), distance_of(met[m])
            if (distance <= max(outer, radii[node, OUTER])) & (radii[node, WEIGHT] > 0):
                met[edges] = met[m]
                prefetch(values, node, 0)
                prefetch(values, node, values.shape[1] - 1)
                edges += 1
                if distance <= inner:
                    least = min(least, _exponent(met[m], scale, bandwidth, radii))
        total = 0.0
        for column in range(values.shape[1]):
            averages[i, column] = 0
        for m in range(edges):
            node, distance = node_of(met[m]), distance_of(met[m])
            ours = _fade(distance, inner, outer)
            theirs = _fade(distance, radii[node, INNER], radii[node, OUTER])
            fade = ours * _ONE_WAY + min(ours, theirs) if mutual else max(ours, theirs)
            exponent = _exponent(met[m], scale, bandwidth, radii)
            weight = fade * radii[node, WEIGHT] * np.exp(min(least - exponent, 50.0))
            total += weight
            for column in range(values.shape[1]):
                averages[i, column] += weight * values[node, column]
            if len(chosen) and m < chosen.shape[1]:
                chosen[i, m], shares[i, m], exponents[i, m] = node, weight, exponent
        for column in range(values.shape[1]):
            averages[i, column] *= (factors[column] if len(factors) else 1) / total

        novelty[i] = np.float32(remoteness_of(beam, radii, k)) / np.float32(threshold)
