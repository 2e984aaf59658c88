"""Neighbour lists: sorted rows of 64-bit keys, a squared float32 distance above a 32-bit node id.

Comparing keys compares distances and settles ties by id, so a list holds the same keys in whatever
order candidates were offered.
"""

import numpy as np

from eigenfold_core.kernels.compile import helper, kernel

NO_NODE = 0xFFFFFFFF
EMPTY = np.uint64(0x7F800000FFFFFFFF)  # no node, infinitely far


@helper
def key_of(square: np.float32, node: int) -> np.uint64:
    return (np.uint64(np.float32(square).view(np.uint32)) << np.uint64(32)) | np.uint64(node)


@helper
def node_of(key: np.uint64) -> int:
    return np.int64(key & np.uint64(NO_NODE))  # type: ignore[return-value]


@helper
def square_of(key: np.uint64) -> np.float32:
    return np.uint32(key >> np.uint64(32)).view(np.float32)


@helper
def insert(keys: np.ndarray, key: np.uint64) -> None:
    """Put `key` among sorted keys, and drop the last. Free of branches, which would be mispredicted."""
    # Signed, and with `max` outermost: AVX2 has no unsigned comparison, and its masked stores are slow.
    before = np.int64(0)
    for rank in range(len(keys)):
        here = np.int64(keys[rank])
        keys[rank] = max(before, min(np.int64(key), here))
        before = here


@helper
def offer(lists: np.ndarray, row: int, key: np.uint64) -> None:
    """Put `key` in its place if it beats the last one and its node is not there yet."""
    width = lists.shape[1]
    if key >= lists[row, width - 1]:
        return
    present = 0
    for rank in range(width):
        present += node_of(lists[row, rank]) == node_of(key)
    if not present:
        insert(lists[row], key)


@kernel
def merge(lists: np.ndarray, rows: np.ndarray, offers: np.ndarray) -> None:
    """Offer each key of offers[i] to lists[rows[i]]."""
    for i in range(len(rows)):
        for rank in range(offers.shape[1]):
            offer(lists, rows[i], offers[i, rank])


@kernel
def renumber(
    old: np.ndarray, origin: np.ndarray, first: int, today: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """out[i] = old[origin[i] - first], or empty if that is -1, with each node j as today[j - first].

    Returns the flat places of the nodes that `today` does not cover, which are left as they were.
    """
    width, count = old.shape[1], 0
    beyond = np.empty(out.size + 1, np.int64)
    for i in range(len(out)):
        for rank in range(width if origin[i] >= 0 else 0):
            key = old[origin[i] - first, rank]
            place = np.uint64(node_of(key) - first)
            is_here = place < np.uint64(len(today))
            node = today[place if is_here else np.uint64(0)]
            out[i, rank] = key_of(square_of(key), node) if is_here else key
            beyond[count] = i * width + rank
            count += not is_here
        for rank in range(0 if origin[i] >= 0 else width):
            out[i, rank] = EMPTY
    return beyond[:count]


@kernel
def close_gaps(lists: np.ndarray) -> None:
    """Sort lists that are nearly sorted, where a key of NO_NODE counts as empty."""
    for i in range(len(lists)):
        kept = 0
        for rank in range(lists.shape[1]):
            key, lists[i, rank], place = lists[i, rank], EMPTY, kept
            if node_of(key) != NO_NODE:
                while place and lists[i, place - 1] > key:
                    lists[i, place], place = lists[i, place - 1], place - 1
                lists[i, place], kept = key, kept + 1


def empty_lists(count: int, width: int) -> np.ndarray:
    return np.full((count, width), EMPTY)


def nodes_in(lists: np.ndarray) -> np.ndarray:
    """A view of the lists' node ids; NO_NODE where a place is empty."""
    return lists.view(np.uint32)[..., ::2]


def squares_in(lists: np.ndarray) -> np.ndarray:
    """A view of the lists' squared distances."""
    return lists.view(np.float32)[..., 1::2]


def lists_of(squares: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    lists = np.empty(nodes.shape, np.uint64)
    squares_in(lists)[:], nodes_in(lists)[:] = squares, nodes
    return lists
