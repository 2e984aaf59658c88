"""The Nyström extension of one row after another: search the landmarks, weigh them, average.

The search is a beam over the landmarks' own graph, started from the cells of the nearest regions.
"""

from typing import NamedTuple

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.distances import square_between
from eigenfold_core.kernels.lists import EMPTY, key_of, node_of, square_of
from eigenfold_core.kernels.simd import prefetch

SCALE, INNER, OUTER, WEIGHT = range(4)  # columns of Landmarks.radii
SMALLEST_SCALE = 1e-15  # keeps the kernel finite where distinct rows are 0 apart in float32
_REGIONS_ENTERED = 3


class Landmarks(NamedTuple):
    rows: np.ndarray  # (landmarks, features) float32
    radii: np.ndarray  # (landmarks, 4) float32; a landmark of weight 0 is never chosen
    edge_starts: np.ndarray  # (landmarks + 1,) int64
    edges: np.ndarray  # uint32
    regions: np.ndarray  # (regions, features) float32
    entry_starts: np.ndarray  # (regions + 1,) int64
    entries: np.ndarray  # uint32: one landmark for each piece of each cell


@helper
def _insert(beam: np.ndarray, size: int, key: np.uint64) -> int:
    """Put `key` among the first `size` sorted keys, dropping the last. Returns its place."""
    place = size - 1
    while place > 0 and beam[place - 1] > key:
        beam[place] = beam[place - 1]
        place -= 1
    beam[place] = key
    return place


@helper
def _enqueue(node: int, marks: np.ndarray, met: np.ndarray, count: int) -> int:
    """Append a landmark to `met` unless it is there. The last place of `met` is spare."""
    bit = np.uint64(1) << np.uint64(node & 63)
    new = ((marks[node >> 6] & bit) == 0) & (count < len(met) - 1)
    marks[node >> 6] |= bit * np.uint64(new)
    met[count] = node
    return count + new


@helper
def _measure(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    manhattan: bool,
    met: np.ndarray,
    start: int,
    stop: int,
    beam: np.ndarray,
) -> int:
    """Turn met[start:stop] from nodes into keys and offer them to the beam. Returns the best place taken."""
    rows, best = landmarks.rows, len(beam)
    for m in range(start, stop):
        prefetch(landmarks.radii, met[m], 0)
        for f in range(0, min(rows.shape[1], 128), 16):
            prefetch(rows, met[m], f)
    for m in range(start, stop):
        node = node_of(met[m])
        met[m] = key_of(square_between(queries, i, rows, node, manhattan), node)
        if met[m] < beam[-1] and landmarks.radii[node, WEIGHT] > 0:
            best = min(best, _insert(beam, len(beam), met[m]))
    return best


@helper
def _search(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    manhattan: bool,
    regions: np.ndarray,
    marks: np.ndarray,
    met: np.ndarray,
    beam: np.ndarray,
) -> int:
    """Fill the beam with near landmarks, and `met` with all that were measured. Returns their number.

    The second half of `marks` says which landmarks' edges were followed.
    """
    for r in range(len(regions)):
        regions[r] = EMPTY
    for region in range(len(landmarks.regions)):
        key = key_of(square_between(queries, i, landmarks.regions, region, False), region)
        if key < regions[-1]:
            _insert(regions, len(regions), key)
    count, done, place, followed = 0, 0, 0, len(marks) // 2
    for key in regions:
        for e in range(landmarks.entry_starts[node_of(key)], landmarks.entry_starts[node_of(key) + 1]):
            count = _enqueue(landmarks.entries[e], marks, met, count)
    while place < len(beam):
        place, done = min(place, _measure(queries, i, landmarks, manhattan, met, done, count, beam)), count
        if beam[place] == EMPTY:
            break
        node = node_of(beam[place])
        bit = np.uint64(1) << np.uint64(node & 63)
        if not marks[followed + (node >> 6)] & bit:
            marks[followed + (node >> 6)] |= bit
            for e in range(landmarks.edge_starts[node], landmarks.edge_starts[node + 1]):
                count = _enqueue(landmarks.edges[e], marks, met, count)
        else:
            place += 1
    for m in range(count):
        marks[node_of(met[m]) >> 6] = marks[followed + (node_of(met[m]) >> 6)] = 0
    return count


@helper
def _fade(distance: float, inner: float, outer: float) -> float:
    """1 up to the inner radius, 0 from the outer one, linear between."""
    if distance <= inner:
        return 1.0
    return (outer - distance) / (outer - inner) if distance < outer else 0.0


@helper
def _distance(key: np.uint64) -> float:
    return np.sqrt(square_of(key))


@kernel
def extend(
    queries: np.ndarray,
    left_out: np.ndarray,
    landmarks: Landmarks,
    values: np.ndarray,
    k: int,
    bandwidth: float,
    width: int,
    manhattan: bool,
    averages: np.ndarray,
    remoteness: np.ndarray,
    chosen: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Weighted averages of `values`, and the distance to the landmarks over their local scale.

    `width` is the beam's, or 0 for an exact search. `left_out`, if not empty, names a landmark for each
    query to ignore. `chosen` and `shares`, if not empty, receive the landmarks and their weights.
    """
    n, radii = len(landmarks.rows), landmarks.radii
    beam = np.empty(max(width, k + 3), np.uint64)
    regions = np.empty(min(_REGIONS_ENTERED, len(landmarks.regions)), np.uint64)
    marks = np.zeros(2 * (n // 64 + 1), np.uint64)
    met = np.empty(min(n, 4096 + 64 * width) + 1, np.uint64)
    for i in range(len(queries)):
        skipped = left_out[i] if len(left_out) else -1
        count = 0
        for exact in range(width == 0, 2):
            for place in range(len(beam)):
                beam[place] = EMPTY
            if exact:
                if len(met) <= n:
                    met = np.empty(n + 1, np.uint64)
                count = 0
                for node in range(n):
                    met[count] = node
                    count += node != skipped
                _measure(queries, i, landmarks, manhattan, met, 0, count, beam)
            else:
                if skipped >= 0:
                    marks[skipped >> 6] = np.uint64(1) << np.uint64(skipped & 63)
                count = _search(
                    queries, i, landmarks, manhattan, regions, marks, met[: 4097 + 64 * width], beam
                )
                marks[max(skipped, 0) >> 6] = 0
                if beam[k] != EMPTY:
                    break

        last = k + 2
        while beam[last] == EMPTY:
            last -= 1
        nearest, inner = _distance(beam[0]), _distance(beam[min(k, last)])
        outer = min(inner + nearest, _distance(beam[last]))
        scale = bandwidth if bandwidth else max(_distance(beam[min((k + 1) // 2, last)]), SMALLEST_SCALE)

        # Weights are taken relative to the largest, so they cannot all underflow.
        edges, least = 0, np.inf
        for m in range(count):
            node, distance = node_of(met[m]), _distance(met[m])
            if (distance <= max(outer, radii[node, OUTER])) & (radii[node, WEIGHT] > 0):
                met[edges] = met[m]
                edges += 1
                if distance <= inner:
                    least = min(least, square_of(met[m]) / (scale * (bandwidth or radii[node, SCALE])))
        total = 0.0
        for m in range(edges):
            node, distance = node_of(met[m]), _distance(met[m])
            fade = max(_fade(distance, inner, outer), _fade(distance, radii[node, INNER], radii[node, OUTER]))
            exponent = square_of(met[m]) / (scale * (bandwidth or radii[node, SCALE]))
            weight = fade * radii[node, WEIGHT] * np.exp(min(least - exponent, 50.0))
            total += weight
            for column in range(values.shape[1]):
                averages[i, column] += weight * values[node, column]
            if len(chosen) and m < chosen.shape[1]:
                chosen[i, m], shares[i, m] = node, weight
        for column in range(values.shape[1]):
            averages[i, column] /= total

        local = 0.0
        for place in range(min(k, last) + 1):
            local += radii[node_of(beam[place]), SCALE]
        remoteness[i] = nearest * (min(k, last) + 1) / local
