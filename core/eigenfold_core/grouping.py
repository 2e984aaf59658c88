"""Sorting rows into groups: by label, by equal value, and by k-means."""

import numpy as np

from eigenfold_core.kernels import rows as kernels
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import EUCLIDEAN, exact_squares, visit_cells
from eigenfold_core.kernels.lists import empty_lists, nodes_in
from eigenfold_core.kernels.tiles import all_squares, workspace
from eigenfold_core.result import Matrix, is_sparse

_CACHED_CENTRES = 512


def starts_of(sizes: np.ndarray | list[int]) -> np.ndarray:
    """Where each of consecutive groups starts, and last where they end."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def group_by(labels: np.ndarray, n_labels: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable order by label, and where each label starts in it."""
    order, starts = np.empty(len(labels), np.int64), np.zeros(n_labels + 1, np.int64)
    kernels.group_order(read_only(np.ascontiguousarray(labels, np.int64)), starts, order)
    return order, starts


def order_of(values: np.ndarray) -> np.ndarray:
    """A stable order of integers from 0 up, several times as fast as NumPy's."""
    return kernels.radix_order(values.astype(np.uint64), int(values.max(initial=0)).bit_length())


def ranges_of(starts: np.ndarray | list[int], values: np.ndarray) -> np.ndarray:
    """Which of consecutive groups holds each value."""
    found = np.empty(values.shape, np.int64)
    kernels.find_ranges(
        np.array(starts, np.int64), read_only(values.astype(np.int64, copy=False).ravel()), found.reshape(-1)
    )
    return found


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One position for each distinct value, in rising order of value, and each value's rank among them."""
    order = order_of(values)
    ordered = values[order]
    is_new = np.ones(len(values), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.cumsum(is_new) - 1
    return order[is_new], ranks


def take_rows(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[:] = source[places], for C-contiguous arrays. Rows of whole cache lines are asked for ahead."""
    if source.ndim == 2 and source.size and source[0].nbytes % 64 == 0:
        kernels.copy_rows(read_only(source.view(np.float32)), places, out.view(np.float32))
    else:
        source.take(places, axis=0, out=out, mode="clip")  # "raise" would buffer


def hash_rows(rows: Matrix) -> np.ndarray:
    hashes = np.empty(rows.shape[0], np.uint64)
    if is_sparse(rows):
        indptr, columns, values = map(read_only, (rows.indptr, rows.indices, rows.data))
        kernels.hash_sparse_rows(indptr, columns, values, rows.shape[1], hashes)
    else:
        kernels.hash_rows(read_only(rows), hashes)
    return hashes


def scramble(values: np.ndarray, seed: int) -> np.ndarray:
    """Random 64-bit numbers that depend on each value and the seed alone."""
    bits = np.empty(len(values), np.uint64)
    kernels.scramble(read_only(values.astype(np.uint64, copy=False)), np.uint64(seed), bits)
    return bits


def squares_between(rows: np.ndarray, centres: np.ndarray, form: int = EUCLIDEAN) -> np.ndarray:
    """Squared distances; euclidean ones to within rounding of the centres' spread."""
    squares = np.empty((len(rows), len(centres)), np.float32)
    if form == EUCLIDEAN:
        work = workspace(min(len(centres), _CACHED_CENTRES), centres.shape[1], rounded=False)
        all_squares(read_only(rows), read_only(centres), work, squares)
    else:
        exact_squares(read_only(rows), read_only(centres), form, squares)
    return squares


def nearest_centre(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """By the neighbour search, with the centres as one cell."""
    count, lists = len(rows), empty_lists(len(rows), 1)
    queries = read_only(rows), np.full(count, -1), lists, np.arange(count), np.array([0, count])
    targets = read_only(centres), 0, lists[:0], np.array([0, len(centres)])
    visit_cells(*queries, *targets, EUCLIDEAN, workspace(len(centres), centres.shape[1], rounded=True))
    return nodes_in(lists)[:, 0].astype(np.int64)


def means_by_label(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the size of each label that occurs."""
    sizes = np.bincount(labels)
    sums = np.zeros((len(sizes), rows.shape[1]))
    kernels.add_by_label(read_only(rows), labels, sums)
    occurs = sizes > 0
    return (sums[occurs] / sizes[occurs, None]).astype(np.float32), sizes[occurs]


def k_means(shuffled: np.ndarray, count: int, rounds: int = 4) -> np.ndarray:
    """About `count` centres of rows that come in random order. None gets many times its share."""
    centres = shuffled[:count]
    for _ in range(rounds):
        labels = nearest_centre(shuffled, centres)
        centres, sizes = means_by_label(shuffled, labels)
    share = len(shuffled) / count
    parts = [centres[sizes <= 3 * share]]
    for label, size in zip(np.unique(labels)[sizes > 3 * share], sizes[sizes > 3 * share], strict=True):
        members = shuffled[labels == label]
        # Rows that differ by rounding alone cannot be split.
        parts.append(k_means(members, round(size / share), 2) if size < len(shuffled) else centres)
    return np.concatenate(parts)
