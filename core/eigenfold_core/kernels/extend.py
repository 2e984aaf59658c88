"""The Nyström extension of one row after another: search the landmarks, weigh them, average.

The search is a beam over the landmarks' own graph, started from the nearest cells. It cannot get
into a tight group with few edges to the rest, so where it ends far from any landmark, it takes a
second look at every row of the nearest cells.
"""

from typing import Any, NamedTuple

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.distances import EUCLIDEAN, square_between
from eigenfold_core.kernels.lists import EMPTY, key_of, node_of, square_of
from eigenfold_core.kernels.simd import prefetch

SCALE, INNER, OUTER, WEIGHT = range(4)  # columns of Landmarks.radii
SMALLEST_SCALE = 1e-15  # keeps the kernel finite where distinct rows are 0 apart in float32
_REGIONS_ENTERED, _CELLS_ENTERED, _CELLS_SCANNED = 3, 6, 2
_ONE_WAY = 1e-6
_HEAD = 128  # features asked for from all waiting rows at once; the rest are asked for one row ahead


class Landmarks(NamedTuple):
    rows: np.ndarray  # (landmarks, features) float32
    radii: np.ndarray  # (landmarks, 4) float32; a landmark of weight 0 is never chosen
    edge_starts: np.ndarray  # (landmarks + 1,) int64
    edges: np.ndarray  # uint32
    regions: np.ndarray  # (regions, features) float32
    region_starts: np.ndarray  # (regions + 1,) int64: each region's first cell
    centres: np.ndarray  # (cells, features) float32
    entry_starts: np.ndarray  # (cells + 1,) int64
    entries: np.ndarray  # uint32: the first landmark of each piece of each cell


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
    form: int,
    met: np.ndarray,
    start: int,
    stop: int,
    beam: np.ndarray,
) -> int:
    """Turn met[start:stop] from nodes into keys and offer them to the beam. Returns the best place taken."""
    rows, best = landmarks.rows, len(beam)
    for m in range(start, stop):
        prefetch(landmarks.radii, met[m], 0)
        for f in range(0, min(rows.shape[1], _HEAD), 16):
            prefetch(rows, met[m], f)
    for m in range(start, stop):
        node = node_of(met[m])
        for f in range(_HEAD, rows.shape[1] if m + 1 < stop else 0, 16):
            prefetch(rows, met[m + 1], f)
        met[m] = key_of(square_between(queries, i, rows, node, form), node)
        if met[m] < beam[-1] and landmarks.radii[node, WEIGHT] > 0:
            best = min(best, _insert(beam, len(beam), met[m]))
            prefetch(landmarks.edge_starts, node, 0)
    return best


@helper
def _offer_centres(
    queries: np.ndarray, i: int, centres: np.ndarray, start: int, stop: int, nearest: np.ndarray
) -> None:
    for centre in range(start, stop):
        key = key_of(square_between(queries, i, centres, centre, EUCLIDEAN), centre)
        if key < nearest[-1]:
            _insert(nearest, len(nearest), key)


@helper
def _find_cells(
    queries: np.ndarray, i: int, landmarks: Landmarks, regions: np.ndarray, cells: np.ndarray
) -> None:
    """Fill `cells` with the nearest cells of the nearest regions."""
    for place in range(len(regions)):
        regions[place] = EMPTY
    _offer_centres(queries, i, landmarks.regions, 0, len(landmarks.regions), regions)
    for key in regions:
        if key != EMPTY:
            first, last = landmarks.region_starts[node_of(key)], landmarks.region_starts[node_of(key) + 1]
            _offer_centres(queries, i, landmarks.centres, first, last, cells)


@helper
def _remoteness(beam: np.ndarray, radii: np.ndarray, k: int) -> float:
    """The distance to the nearest landmark over the mean scale of those around."""
    total, count = 0.0, 0
    while count <= k and beam[count] != EMPTY:
        total += radii[node_of(beam[count]), SCALE]
        count += 1
    return np.sqrt(square_of(beam[0])) * count / total if count else np.inf


@helper
def _fetch_edges(landmarks: Landmarks, keys: np.ndarray) -> None:
    """Start loading the edges that will probably be followed next."""
    for key in keys:
        if key != EMPTY:
            first = landmarks.edge_starts[node_of(key)]
            prefetch(landmarks.edges, first, 0)
            prefetch(landmarks.edges, first, 16)


@helper
def _search(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    k: int,
    doubtful: float,
    form: int,
    cells: np.ndarray,
    marks: np.ndarray,
    met: np.ndarray,
    beam: np.ndarray,
) -> int:
    """Fill the beam with near landmarks, and `met` with all that were measured. Returns their number.

    The second half of `marks` says which landmarks' edges were followed.
    """
    entry_starts = landmarks.entry_starts
    count, done, followed = 0, 0, len(marks) // 2
    for look in range(2):
        for key in cells[:_CELLS_SCANNED] if look else cells:
            if key != EMPTY:
                first, last = entry_starts[node_of(key)], entry_starts[node_of(key) + 1]
                for e in range(first, last):
                    count = _enqueue(landmarks.entries[e], marks, met, count)
                end = (
                    np.int64(landmarks.entries[last])
                    if last < len(landmarks.entries)
                    else len(landmarks.rows)
                )
                for node in range(np.int64(landmarks.entries[first]), end if look else 0):
                    count = _enqueue(node, marks, met, count)
        place = 0
        while place < len(beam):
            place, done = (
                min(place, _measure(queries, i, landmarks, form, met, done, count, beam)),
                count,
            )
            if beam[place] == EMPTY:
                break
            node = node_of(beam[place])
            bit = np.uint64(1) << np.uint64(node & 63)
            if marks[followed + (node >> 6)] & bit:
                place += 1
            else:
                marks[followed + (node >> 6)] |= bit
                _fetch_edges(landmarks, beam[place : place + 4])
                for e in range(landmarks.edge_starts[node], landmarks.edge_starts[node + 1]):
                    count = _enqueue(landmarks.edges[e], marks, met, count)
        if beam[k] != EMPTY and _remoteness(beam, landmarks.radii, k) <= doubtful:
            break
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


@helper
def _exponent(key: np.uint64, scale: float, bandwidth: float, radii: np.ndarray) -> Any:
    return square_of(key) / (scale * (bandwidth or radii[node_of(key), SCALE]))


@kernel
def extend(
    queries: np.ndarray,
    left_out: np.ndarray,
    landmarks: Landmarks,
    values: np.ndarray,
    k: int,
    bandwidth: float,
    mutual: bool,
    width: int,
    doubtful: float,
    form: int,
    averages: np.ndarray,
    remoteness: np.ndarray,
    chosen: np.ndarray,
    shares: np.ndarray,
    lists: np.ndarray,
) -> None:
    """Weighted averages of `values`, and the distance to the landmarks over their local scale.

    `width` is the beam's, or 0 for an exact search. A remoteness above `doubtful` gets a second look.
    `left_out`, if not empty, names a landmark for each query to ignore.
    `chosen` and `shares`, if not empty, receive the landmarks and their weights, and `lists` the nearest.
    With `mutual`, an edge needs both ends' radii to reach; the rest count only where there is no such edge.
    """
    n, radii = len(landmarks.rows), landmarks.radii
    beam = np.empty(max(width, k + 3), np.uint64)
    marks = np.zeros(2 * (n // 64 + 1), np.uint64)
    met = np.empty(min(n, 4096 + 64 * width) + 1, np.uint64)
    regions, cells = np.empty(_REGIONS_ENTERED, np.uint64), np.full((len(queries), _CELLS_ENTERED), EMPTY)
    # Queries take their turns in cell order, so that each finds in the cache what the last one read.
    homes = np.zeros(len(queries), np.int64)
    for i in range(len(queries) if width else 0):
        _find_cells(queries, i, landmarks, regions, cells[i])
        homes[i] = node_of(cells[i, 0])
    for i in np.argsort(homes):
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
                _measure(queries, i, landmarks, form, met, 0, count, beam)
            else:
                if skipped >= 0:
                    marks[skipped >> 6] = np.uint64(1) << np.uint64(skipped & 63)
                count = _search(
                    queries,
                    i,
                    landmarks,
                    k,
                    doubtful,
                    form,
                    cells[i],
                    marks,
                    met[: 4097 + 64 * width],
                    beam,
                )
                marks[max(skipped, 0) >> 6] = 0
                if beam[k] != EMPTY:
                    break

        for rank in range(lists.shape[1]):
            lists[i, rank] = beam[rank]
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
                prefetch(values, node, 0)
                prefetch(values, node, values.shape[1] - 1)
                edges += 1
                if distance <= inner:
                    least = min(least, _exponent(met[m], scale, bandwidth, radii))
        total = 0.0
        for m in range(edges):
            node, distance = node_of(met[m]), _distance(met[m])
            ours = _fade(distance, inner, outer)
            theirs = _fade(distance, radii[node, INNER], radii[node, OUTER])
            fade = ours * _ONE_WAY + min(ours, theirs) if mutual else max(ours, theirs)
            exponent = _exponent(met[m], scale, bandwidth, radii)
            weight = fade * radii[node, WEIGHT] * np.exp(min(least - exponent, 50.0))
            total += weight
            for column in range(values.shape[1]):
                averages[i, column] += weight * values[node, column]
            if len(chosen) and m < chosen.shape[1]:
                chosen[i, m], shares[i, m] = node, weight
        for column in range(values.shape[1]):
            averages[i, column] /= total

        remoteness[i] = _remoteness(beam, radii, k)
