"""The search for the landmarks around one row: a beam over their own graph, started from the nearest cells.

A beam cannot get into a tight group with few edges to the rest, so where it ends far from any landmark,
it takes a second look at every row of the nearest cells. Reading wide rows is most of its time. So it finds
its way by codes of one byte a feature, where there are any, and measures exactly what it keeps.
"""

from typing import NamedTuple

import numpy as np

from eigenfold_core.kernels.compile import called_helper, helper
from eigenfold_core.kernels.distances import EUCLIDEAN, square_between
from eigenfold_core.kernels.lists import EMPTY, key_of, node_of, square_of
from eigenfold_core.kernels.simd import prefetch

SCALE, INNER, OUTER, WEIGHT = range(4)  # columns of Landmarks.radii
SMALLEST_SCALE = 1e-15  # keeps the kernel finite where distinct rows are 0 apart in float32
REGIONS_ENTERED, CELLS_ENTERED, _CELLS_SCANNED = 3, 6, 2
CODED_FROM = 64  # steps of the codes' grid; nearer landmarks are measured exactly at once
_HEAD = 1024  # bytes asked for from all waiting rows at once; the rest are asked for one row ahead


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
    codes: np.ndarray  # (landmarks, features) uint8, or no rows: a row is about grid[:-1] + grid[-1] * code
    grid: np.ndarray  # (features + 1,) float32


@helper
def distance_of(key: np.uint64) -> float:
    return np.sqrt(square_of(key))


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
def _fetch(rows: np.ndarray, node: int, start: int, stop: int) -> None:
    """Start loading the bytes `start` to `stop` of a row."""
    for f in range(start // rows.itemsize, min(rows.shape[1], stop // rows.itemsize), 64 // rows.itemsize):
        prefetch(rows, node, f)


@called_helper
def _measure(
    queries: np.ndarray,
    i: int,
    on_grid: np.ndarray,
    landmarks: Landmarks,
    form: int,
    met: np.ndarray,
    start: int,
    stop: int,
    beam: np.ndarray,
) -> int:
    """Turn met[start:stop] from nodes into keys and offer them to the beam. Returns the best place taken.

    `on_grid` is the query in the codes' units, or has no rows.
    """
    rows, codes, best = landmarks.rows, landmarks.codes, len(beam)
    for m in range(start, stop):
        prefetch(landmarks.radii, met[m], 0)
        if len(on_grid):
            _fetch(codes, met[m], 0, _HEAD)
        else:
            _fetch(rows, met[m], 0, _HEAD)
    for m in range(start, stop):
        node, coming, square = node_of(met[m]), node_of(met[min(m + 1, stop - 1)]), np.float32(0)
        if len(on_grid):
            _fetch(codes, coming, _HEAD, 4 * rows.shape[1])
            square = square_between(on_grid, 0, codes, node, EUCLIDEAN)
        else:
            _fetch(rows, coming, _HEAD, 4 * rows.shape[1])
        if square > CODED_FROM**2:
            square *= landmarks.grid[-1] * landmarks.grid[-1]
        else:
            square = square_between(queries, i, rows, node, form)
        met[m] = key_of(square, node)
        if met[m] < beam[-1] and landmarks.radii[node, WEIGHT] > 0:
            best = min(best, _insert(beam, len(beam), met[m]))
            prefetch(landmarks.edge_starts, node, 0)
    return best


@helper
def _clear(keys: np.ndarray) -> None:
    for place in range(len(keys)):
        keys[place] = EMPTY


@helper
def _keep_possible(landmarks: Landmarks, k: int, met: np.ndarray, count: int, beam: np.ndarray) -> int:
    """Leave in `met` the nodes that may be among the nearest or reach the query, though codes are rough."""
    # Five standard deviations of a coded distance, and the bias that it has at CODED_FROM.
    margin = landmarks.grid[-1] * (1.5 + landmarks.codes.shape[1] / (24 * CODED_FROM))
    nearest, kept = distance_of(beam[k + 2]) + margin, 0
    for m in range(count):
        node = node_of(met[m])
        if distance_of(met[m]) <= max(nearest, landmarks.radii[node, OUTER]) + margin:
            met[kept] = node
            kept += 1
    return kept


@helper
def _offer_centres(
    queries: np.ndarray, i: int, centres: np.ndarray, start: int, stop: int, nearest: np.ndarray
) -> None:
    for centre in range(start, stop):
        key = key_of(square_between(queries, i, centres, centre, EUCLIDEAN), centre)
        if key < nearest[-1]:
            _insert(nearest, len(nearest), key)


@helper
def find_cells(
    queries: np.ndarray, i: int, landmarks: Landmarks, regions: np.ndarray, cells: np.ndarray
) -> None:
    """Fill `cells` with the nearest cells of the nearest regions."""
    _clear(regions)
    _offer_centres(queries, i, landmarks.regions, 0, len(landmarks.regions), regions)
    for key in regions:
        if key != EMPTY:
            first, last = landmarks.region_starts[node_of(key)], landmarks.region_starts[node_of(key) + 1]
            _offer_centres(queries, i, landmarks.centres, first, last, cells)


@helper
def remoteness_of(beam: np.ndarray, radii: np.ndarray, k: int) -> float:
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
def search(
    queries: np.ndarray,
    i: int,
    on_grid: np.ndarray,
    landmarks: Landmarks,
    k: int,
    doubtful: float,
    form: int,
    cells: np.ndarray,
    marks: np.ndarray,
    met: np.ndarray,
    beam: np.ndarray,
) -> int:
    """Fill the beam with near landmarks, and `met` with those that may get a weight. Returns their number.

    The second half of `marks` says which landmarks' edges were followed. `on_grid` is a buffer.
    """
    entry_starts = landmarks.entry_starts
    count, done, followed = 0, 0, len(marks) // 2
    _clear(beam)
    for f in range(on_grid.size):
        on_grid[0, f] = (queries[i, f] - landmarks.grid[f]) / landmarks.grid[-1]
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
            if done < count:
                place = min(place, _measure(queries, i, on_grid, landmarks, form, met, done, count, beam))
                done = count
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
        if beam[k] != EMPTY and remoteness_of(beam, landmarks.radii, k) <= doubtful:
            break
    for m in range(count):
        marks[node_of(met[m]) >> 6] = marks[followed + (node_of(met[m]) >> 6)] = 0
    if len(on_grid):
        count = _keep_possible(landmarks, k, met, count, beam)
        _clear(beam)
        _measure(queries, i, on_grid[:0], landmarks, form, met, 0, count, beam)
    return count


@helper
def search_exactly(
    queries: np.ndarray,
    i: int,
    on_grid: np.ndarray,
    landmarks: Landmarks,
    skipped: int,
    form: int,
    met: np.ndarray,
    beam: np.ndarray,
) -> int:
    """The same by measuring every landmark but `skipped`."""
    count = 0
    for node in range(len(landmarks.rows)):
        met[count] = node
        count += node != skipped
    _clear(beam)
    _measure(queries, i, on_grid[:0], landmarks, form, met, 0, count, beam)
    return count
