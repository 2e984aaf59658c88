"""The search for the landmarks around one row: a beam over their own graph, started from the nearest cells.

A beam cannot get into a tight group with few edges to the rest, so where it ends far from any landmark,
it takes a second look at every row of the nearest cells. Reading rows is most of its time. So it finds its
way by their codes, where there are any, and measures exactly what it keeps. A CPU drops requests for
memory once about twenty are open, so the search asks for a little at a time, and works meanwhile.
"""

from typing import Any, NamedTuple

import numpy as np

from eigenfold_core.kernels.codes import LINE, REACH, measure_codes, weigh
from eigenfold_core.kernels.compile import called_helper, helper
from eigenfold_core.kernels.distances import EUCLIDEAN, square_between
from eigenfold_core.kernels.lists import EMPTY, insert, key_of, node_of, square_of
from eigenfold_core.kernels.simd import prefetch

SCALE, INNER, OUTER, WEIGHT = range(4)  # columns of Landmarks.radii
SMALLEST_SCALE = 1e-15  # keeps the kernel finite where distinct rows are 0 apart in float32
REGIONS_ENTERED, CELLS_ENTERED, _CELLS_SCANNED = 3, 6, 2
_TOP: Any = np.int64(-1)  # the region of the regions; a literal would compile its callee again
_AHEAD = 2048  # bytes of rows that are on their way from memory while one is measured
_LISTS_AHEAD = 3  # the same for lists of edges
_MET, _FOLLOWED = 1, 2  # bits of a mark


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
    coded_rows: np.ndarray  # (landmarks, bytes) uint8
    code_grid: np.ndarray  # (2, one or two features a byte) float32
    code_sizes: np.ndarray  # (landmarks, 2) float32
    coded_centres: np.ndarray  # the same for the regions, and then for the cells
    centre_sizes: np.ndarray


class Search(NamedTuple):
    """The settings of a search, and its buffers."""

    k: int
    width: int  # of the beam
    form: int
    doubtful: float
    unit: float  # of the codes' grid; 0 where there are no codes
    margin: float  # the most that a code adds to a distance
    coded_from: float  # among landmarks nearer than this, codes are too rough
    beam: np.ndarray  # the nearest keys, sorted; it may be longer than `width`
    waiting: np.ndarray  # as long as `beam`: its nodes that are yet to be followed
    met: np.ndarray  # the landmarks met: first as nodes, then as keys
    picked: np.ndarray  # as long as `met`
    marks: np.ndarray  # (landmarks,) uint8
    weights: np.ndarray  # the query's, on the codes' levels


@helper
def distance_of(key: np.uint64) -> float:
    return np.sqrt(square_of(key))


@helper
def _mark(marks: np.ndarray, node: np.uint64) -> int:
    """Mark a landmark as met, and return 1 if it was not."""
    mark = marks[node]
    marks[node] = mark | _MET
    return np.int64(~mark & _MET)  # type: ignore[return-value]


@helper
def _meet(nodes: np.ndarray, landmarks: Landmarks, search: Search, count: int) -> int:
    """Append the new ones among `nodes` to `met`, as far as there is room. Free of branches."""
    for e in range(min(len(nodes), len(search.met) - count)):
        search.met[np.uint64(count)] = node = np.uint64(nodes[e])
        if search.unit:
            prefetch(landmarks.coded_rows, node, 0)
            prefetch(landmarks.code_sizes, node, 0)
        else:
            prefetch(landmarks.rows, node, 0)
        count += _mark(search.marks, node)
    return count


@helper
def _measure_rows(queries: np.ndarray, i: int, landmarks: Landmarks, form: int, met: np.ndarray) -> None:
    rows = landmarks.rows
    ahead = min(1 + _AHEAD // (4 * rows.shape[1]), len(met))
    for m in range(-ahead, len(met)):
        if m + ahead < len(met):
            for f in range(0, rows.shape[1], LINE // 4):
                prefetch(rows, met[m + ahead], f)
            prefetch(landmarks.radii, met[m + ahead], 0)
        if m >= 0:
            met[m] = key_of(square_between(queries, i, rows, node_of(met[m]), form), met[m])


@helper
def _measure(
    queries: np.ndarray, i: int, landmarks: Landmarks, search: Search, own: float, met: np.ndarray, many: int
) -> None:
    """Turn the first `many` of `met` from nodes into keys, and offer them to the beam.

    `own` is the query's part in a coded square, or NaN to measure exactly.
    """
    is_coded, beam, picked, count = not np.isnan(own), search.beam, search.picked, np.uint64(0)
    if is_coded:
        measure_codes(search.weights, own, search.unit, landmarks.coded_rows, landmarks.code_sizes, met, many)
    else:
        _measure_rows(queries, i, landmarks, search.form, met[:many])
    last = beam[search.width - 1]
    for key in met[:many]:
        picked[count] = key
        count += np.uint64(key < last)
    for key in picked[:count]:
        if key < beam[search.width - 1] and (is_coded or landmarks.radii[node_of(key), WEIGHT] > 0):
            prefetch(landmarks.edge_starts, node_of(key), 0)
            insert(beam, key)


@helper
def _clear(keys: np.ndarray) -> None:
    for place in range(len(keys)):
        keys[place] = EMPTY


@helper
def _keep_possible(landmarks: Landmarks, search: Search, count: int) -> int:
    """Leave in `met` the nodes that may be among the nearest or reach the query, though codes are rough."""
    nearest, kept = np.float32(distance_of(search.beam[search.k + 2]) + search.margin), 0
    for key in search.met[:count]:
        search.met[kept] = node_of(key)
        kept += int(square_of(key) <= max(nearest * nearest, landmarks.code_sizes[node_of(key), REACH]))
    return kept


@called_helper
def weigh_query(queries: np.ndarray, i: int, landmarks: Landmarks, search: Search) -> float:
    """Fill the search's weights, and return `own` as `_measure` takes it."""
    codes, grid = landmarks.coded_rows, landmarks.code_grid
    return weigh(queries[i], codes, grid, search.unit, search.weights) if search.unit else np.nan


@called_helper
def _offer_centres(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    search: Search,
    own: float,
    region: int,
    nearest: np.ndarray,
) -> None:
    """Offer the cells of a region or, for `_TOP`, the regions."""
    centres, first, start, stop = landmarks.regions, 0, 0, len(landmarks.regions)
    if region >= 0:
        centres, first = landmarks.centres, stop
        start, stop = landmarks.region_starts[region], landmarks.region_starts[region + 1]
    codes, sizes, before = landmarks.coded_centres, landmarks.centre_sizes, np.uint64(first)
    for at in range(start, stop, len(search.met)):
        keys = search.met[: stop - at]
        for m in range(len(keys)):
            keys[m] = first + at + m
        if np.isnan(own):
            for m in range(len(keys)):
                keys[m] = key_of(square_between(queries, i, centres, at + m, EUCLIDEAN), keys[m])
        else:
            measure_codes(search.weights, own, search.unit, codes, sizes, keys, len(keys))
        for key in keys:
            if key - before < nearest[-1]:
                insert(nearest, key - before)


@helper
def find_cells(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    search: Search,
    own: float,
    regions: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Fill `cells` with the nearest cells of the nearest regions."""
    while True:
        _clear(regions)
        _clear(cells)
        _offer_centres(queries, i, landmarks, search, own, _TOP, regions)
        for key in regions:
            if key != EMPTY:
                _offer_centres(queries, i, landmarks, search, own, node_of(key), cells)
        if np.isnan(own) or distance_of(cells[1]) >= search.coded_from:
            return
        own = np.nan


@helper
def remoteness_of(beam: np.ndarray, radii: np.ndarray, k: int) -> float:
    """The distance to the nearest landmark over the mean scale of those around."""
    total, count = 0.0, 0
    while count <= k and beam[count] != EMPTY:
        total += radii[node_of(beam[count]), SCALE]
        count += 1
    return np.sqrt(square_of(beam[0])) * count / total if count else np.inf


@helper
def _enter(landmarks: Landmarks, search: Search, cell: int, is_whole: bool, count: int) -> int:
    """Meet the entries of a cell, or all of its landmarks."""
    entries, met, marks = landmarks.entries, search.met, search.marks
    first, last = landmarks.entry_starts[cell], landmarks.entry_starts[cell + 1]
    if not is_whole:
        return _meet(entries[first:last], landmarks, search, count)
    end = np.int64(entries[last]) if last < len(entries) else len(landmarks.rows)
    for node in range(np.int64(entries[first]), min(end, entries[first] + len(met) - count)):
        met[count] = node
        count += _mark(marks, np.uint64(node))
    return count


@helper
def _list_waiting(search: Search) -> int:
    count = 0
    for key in search.beam[: search.width]:
        if key != EMPTY:
            search.waiting[count] = node = node_of(key)
            count += search.marks[node] < _FOLLOWED
    return count


@helper
def ask_for_row(rows: np.ndarray, i: int) -> None:
    """Its first four lines; the CPU goes on from there by itself."""
    for f in range(0, min(rows.shape[1], LINE), LINE // 4):
        prefetch(rows, i, f)


@helper
def _ask_for_edges(landmarks: Landmarks, node: int) -> None:
    start, stop = landmarks.edge_starts[node], landmarks.edge_starts[node + 1]
    prefetch(landmarks.edges, start, 0)
    prefetch(landmarks.edges, (start + stop) >> 1, 0)
    prefetch(landmarks.edges, stop, -1)


@helper
def _follow(landmarks: Landmarks, search: Search, waiting: np.ndarray, turn: int, count: int) -> int:
    """Meet the neighbours of waiting[turn]. Its own row is likely to be measured in the end."""
    for coming in waiting[turn + _LISTS_AHEAD if turn else 0 : turn + _LISTS_AHEAD + 1]:
        _ask_for_edges(landmarks, node_of(coming))
    node, starts = node_of(waiting[turn]), landmarks.edge_starts
    search.marks[node] |= _FOLLOWED
    count = _meet(landmarks.edges[starts[node] : starts[node + 1]], landmarks, search, count)
    ask_for_row(landmarks.rows, node)
    prefetch(landmarks.radii, node, 0)
    return count


@helper
def _spread(
    queries: np.ndarray, i: int, landmarks: Landmarks, search: Search, own: float, done: int, count: int
) -> int:
    """Follow the beam until none of it is left, twice as many in each step. Returns the number met.

    Of `count` met so far, `done` are measured. While the neighbours of one landmark come from memory,
    those of the one before are measured, in whole fours.
    """
    waiting, most = search.waiting[:0], 1
    while True:
        for turn in range(len(waiting) + 1):
            ready = count
            if turn < len(waiting):
                ready -= (ready - done) & 3
                count = _follow(landmarks, search, waiting, turn, count)
            _measure(queries, i, landmarks, search, own, search.met[done:count], ready - done)
            done = ready
        waiting, most = search.waiting[: min(_list_waiting(search), most)], min(2 * most, search.width)
        if len(waiting) == 0:
            return count


@helper
def _walk(
    queries: np.ndarray, i: int, landmarks: Landmarks, search: Search, cells: np.ndarray, own: float
) -> int:
    """Fill the beam, and return the number met."""
    beam, count = search.beam, 0
    _clear(beam)
    for look in range(2):
        done = count
        for key in cells[:_CELLS_SCANNED] if look else cells:
            if key != EMPTY:
                count = _enter(landmarks, search, node_of(key), look > 0, count)
        count = _spread(queries, i, landmarks, search, own, done, count)
        if beam[search.k] != EMPTY and remoteness_of(beam, landmarks.radii, search.k) <= search.doubtful:
            break
    for key in search.met[:count]:
        search.marks[node_of(key)] = 0
    return count


@helper
def search_graph(
    queries: np.ndarray,
    i: int,
    landmarks: Landmarks,
    search: Search,
    own: float,
    cells: np.ndarray,
    skipped: int,
) -> int:
    """Fill the beam with near landmarks, and `met` with those that may get a weight. Returns their number."""
    while True:
        if skipped >= 0:
            search.marks[skipped] = _MET
        count = _walk(queries, i, landmarks, search, cells, own)
        search.marks[max(skipped, 0)] = 0
        if np.isnan(own):
            return count
        if distance_of(search.beam[search.k]) >= search.coded_from:
            break
        own = np.nan
    count = _keep_possible(landmarks, search, count)
    _clear(search.beam)
    _measure(queries, i, landmarks, search, np.nan, search.met, count)
    return count


@helper
def search_all(queries: np.ndarray, i: int, landmarks: Landmarks, search: Search, skipped: int) -> int:
    """The same by measuring every landmark."""
    beam, radii, count = search.beam, landmarks.radii, 0
    _clear(beam)
    for node in range(len(landmarks.rows)):
        key = key_of(square_between(queries, i, landmarks.rows, node, search.form), node)
        is_near = square_of(key) <= square_of(beam[search.k + 2])  # ties count
        if (
            (is_near or distance_of(key) <= radii[node, OUTER])
            and radii[node, WEIGHT] > 0
            and node != skipped
        ):
            search.met[count] = key
            count += 1
            insert(beam, key)
    return count
