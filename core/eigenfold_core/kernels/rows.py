"""Row by row work on raw input: preparing, hashing and grouping."""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel
from eigenfold_core.kernels.simd import load, prefetch, store
from eigenfold_core.result import RowStatus

# Far beyond any fitted row, and small enough that squared distances stay finite in float32.
FARTHEST = 1e14
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_DIGIT_BITS = 11
_NOT_FINITE, _ZERO_VECTOR = int(RowStatus.NOT_FINITE), int(RowStatus.ZERO_VECTOR)


@kernel
def prepare(
    rows: np.ndarray, unit_length: bool, shift: np.ndarray, scale: float, out: np.ndarray, status: np.ndarray
) -> None:
    """out = (row, or its direction) - shift, times scale, in float32. A bad row becomes zeros."""
    width = rows.shape[1]
    for i in range(len(rows)):
        bad = 0
        for f in range(width):
            bad += not abs(rows[i, f]) < np.inf
        status[i] = _NOT_FINITE if bad else 0
        largest = length = 1.0
        if unit_length and not bad:
            largest = 0.0
            for f in range(width):
                largest = max(largest, abs(np.float64(rows[i, f])))
            squares = 0.0
            for f in range(width):
                squares += (rows[i, f] / largest) ** 2
            length = np.sqrt(squares)  # over the largest value, as the whole could overflow
            if largest == 0:
                status[i] = _ZERO_VECTOR
        if status[i]:
            for f in range(width):
                out[i, f] = 0
        elif unit_length:
            for f in range(width):
                out[i, f] = _clipped((rows[i, f] / largest / length - shift[f]) * scale)
        else:
            for f in range(width):
                out[i, f] = _clipped((rows[i, f] - shift[f]) * scale)


@kernel
def align(
    raw: np.ndarray, rotation: np.ndarray, offset: np.ndarray, status: np.ndarray, out: np.ndarray
) -> int:
    """out = raw @ rotation + offset, or NaN for a row with a status. Returns the number of those."""
    total, bad = np.empty((1, len(offset))), 0
    for i in range(len(raw)):
        for column in range(len(offset)):
            total[0, column] = offset[column]
        for j in range(len(rotation)):
            add_scaled(total, 0, raw[i, j], rotation, j)
        for column in range(len(offset)):
            out[i, column] = np.nan if status[i] else total[0, column]
        bad += status[i] != 0
    return bad


@helper
def _clipped(value: float) -> np.float32:
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bits.
    return np.float32(min(max(value, -FARTHEST), FARTHEST)) + np.float32(0)


@helper
def mix(bits: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: every input bit reaches every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _term(value: float, feature: int) -> np.uint64:
    return mix(np.float64(value).view(np.uint64) + np.uint64(feature + 1) * _GOLDEN)


@kernel
def hash_rows(rows: np.ndarray, out: np.ndarray) -> None:
    """A 64-bit hash of each row's values, whatever type holds them."""
    for i in range(len(rows)):
        total = np.uint64(0)
        for f in range(rows.shape[1]):
            total += _term(rows[i, f], f)
        out[i] = mix(total)


@kernel
def hash_sparse_rows(
    indptr: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int, out: np.ndarray
) -> None:
    """What `hash_rows` gives for the same rows made dense."""
    of_zeros = np.uint64(0)
    for f in range(width):
        of_zeros += _term(0.0, f)
    for i in range(len(out)):
        total = of_zeros
        for e in range(indptr[i], indptr[i + 1]):
            total += _term(values[e], columns[e]) - _term(0.0, columns[e])
        out[i] = mix(total)


@kernel
def scramble(values: np.ndarray, salt: np.uint64, out: np.ndarray) -> None:
    """Random bits that depend on each uint64 value and the salt alone, however the work is split."""
    for i in range(len(values)):
        out[i] = mix(values[i] + mix(salt + _GOLDEN))


@kernel
def group_order(labels: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """A stable counting sort. `starts` comes in as zeros, one longer than the number of labels."""
    for label in labels:
        starts[label + 1] += 1
    for label in range(1, len(starts)):
        starts[label] += starts[label - 1]
    for i in range(len(labels)):
        order[starts[labels[i]]] = i
        starts[labels[i]] += 1
    for label in range(len(starts) - 1, 0, -1):
        starts[label] = starts[label - 1]
    starts[0] = 0


@kernel
def radix_order(keys: np.ndarray, bits: int) -> np.ndarray:
    """A stable order of uint64 keys below 2^bits. `keys` is used up."""
    passes = -(-bits // _DIGIT_BITS)
    step = -(-bits // max(passes, 1))
    mask, starts = np.uint64((1 << step) - 1), np.empty(1 << step, np.uint64)
    order, moved_order, moved_keys = np.arange(len(keys)), np.empty(len(keys), np.int64), np.empty_like(keys)
    for turn in range(passes):
        shift, total = np.uint64(turn * step), np.uint64(0)
        starts[:] = 0
        for key in keys:
            starts[key >> shift & mask] += np.uint64(1)
        for digit in range(len(starts)):
            starts[digit], total = total, total + starts[digit]
        for i in range(len(keys)):
            place = starts[keys[i] >> shift & mask]
            starts[keys[i] >> shift & mask] = place + np.uint64(1)
            moved_keys[place], moved_order[place] = keys[i], order[i]
        keys, moved_keys, order, moved_order = moved_keys, keys, moved_order, order
    return order


@kernel
def find_ranges(starts: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """For each value from 0 up to starts[-1], the last of the sorted `starts` that does not exceed it."""
    shift, guesses, found = 0, np.empty(1 << _DIGIT_BITS, np.int64), 0
    while starts[-1] >> shift >= len(guesses):
        shift += 1
    for place in range(len(guesses)):
        while found + 1 < len(starts) and starts[found + 1] <= place << shift:
            found += 1
        guesses[place] = found
    for i in range(len(values)):
        guess = guesses[min(values[i] >> shift, len(guesses) - 1)]
        found = max(found, guess) if i and values[i] >= values[i - 1] else guess
        while found + 1 < len(starts) and starts[found + 1] <= values[i]:
            found += 1
        out[i] = found


@kernel
def copy_rows(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[:] = source[places], for rows of a multiple of 16 float32."""
    ahead = 1 + 1024 // source.shape[1]
    for i in range(len(places)):
        for f in range(0, source.shape[1], 16):
            prefetch(source, places[min(i + ahead, len(places) - 1)], f)
            store(out, i, f, load(source, places[i], f, 16))


@helper
def add_scaled(target: np.ndarray, row: int, factor: float, source: np.ndarray, i: int) -> None:
    """target[row] += factor source[i]. Unsigned indices let it be vectorised."""
    for column in range(source.shape[1]):
        target[np.uint64(row), column] += factor * source[np.uint64(i), column]


@kernel
def add_by_label(rows: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(rows)):
        add_scaled(sums, labels[i], 1, rows, i)
