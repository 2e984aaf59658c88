"""Where to look for a row's neighbours: in which cells, and among which neighbours' neighbours."""

import numpy as np

from eigenfold_core.kernels import tiles
from eigenfold_core.kernels.compile import kernel
from eigenfold_core.kernels.lists import NO_NODE, node_of
from eigenfold_core.kernels.simd import PANEL, at_most, load, lowest_bit
from eigenfold_core.kernels.tiles import LIMIT, TILE, Work


@kernel
def list_shortlists(squares: np.ndarray, first: int, shortlists: np.ndarray) -> None:
    """For row g of the squares, none negative: cell first + g, then the nearest others, in no order."""
    bits, others = squares.view(np.int32), shortlists.shape[1] - 1  # such floats sort as their bits do
    for g in range(len(bits)):
        bits[g, first + g], limit = 0x7FFFFFFF, np.int32(0)
        for bit in range(30, -1, -1):  # the highest limit that no more than the wanted are below
            trial, below = np.int32(limit | 1 << bit), np.int32(0)
            for c in range(bits.shape[1]):
                below = np.int32(below + (bits[g, c] < trial))
            limit = trial if below <= others else limit
            if below == others:
                break
        shortlists[g, 0], count = first + g, 0
        for is_tied in range(2):
            for c in range(bits.shape[1] if count < others else 0):
                if (bits[g, c] == limit if is_tied else bits[g, c] < limit) and count < others:
                    count += 1
                    shortlists[g, count] = c
        bits[g, first + g] = 0


@kernel
def list_probes(
    rows: np.ndarray,
    askers: np.ndarray,
    asker_starts: np.ndarray,
    reach: np.ndarray,
    centres: np.ndarray,
    shortlists: np.ndarray,
    gaps: np.ndarray,
    work: Work,
    done: int,
    out: np.ndarray,
) -> tuple[int, int]:
    """Write a (row, cell) pair for each cell whose bisecting plane is within the row's reach.

    The askers of group g consider the cells shortlists[g], of which the first is their own; gaps[g] is
    twice its distance from each. It starts after `done` askers and stops when `out` is nearly full.
    Returns the numbers of askers done and of pairs.
    """
    squares, limits = work.squares, work.targets
    count, length = 0, shortlists.shape[1]
    for group in range(len(shortlists)):
        stop = asker_starts[group + 1]
        if stop <= done:
            continue
        # From its own cell's centre, rounding moves a plane by a tiny share of the row's distance.
        tiles.centre_on_mean(centres, shortlists[group, 0], 1, work)
        for c in range(length):
            tiles.pack_target(centres, shortlists[group, c], c, work, np.float32(1))
            limits[LIMIT, c] = gaps[group, c] if c else np.nan  # no comparison with NaN holds
        tiles.close_targets(length, work)
        while done < stop:
            if count + TILE * length > len(out):
                return done, count
            for r in range(TILE):
                tiles.pack_query(rows, askers[min(done + r, stop - 1)], r, work, np.float32(1))
            tiles.multiply_tile(work, length)
            for r in range(min(TILE, stop - done)):
                row = askers[done + r]
                for c in range(0, length, PANEL):
                    hits = at_most(
                        load(squares, r, c, PANEL) - squares[r, 0],
                        load(limits, LIMIT, c, PANEL) * reach[row],
                    )
                    while hits:
                        out[count, 0], out[count, 1] = row, shortlists[group, c + lowest_bit(hits)]
                        hits &= hits - 1
                        count += 1
            done = min(done + TILE, stop)
    return done, count


@kernel
def list_second_neighbors(
    lists: np.ndarray,
    own: np.ndarray,
    slots: np.ndarray,
    their_lists: np.ndarray,
    seen: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write a (row, node) pair for each neighbour's neighbour that is new to the row.

    Row i is node own[i], and the lists it follows are their_lists[slots[i]]. `seen` is a direct-mapped
    table of a power-of-two size; a collision only costs a repeated pair.
    """
    count, mask = np.uint64(0), np.uint64(len(seen) - 1)
    for i in range(len(lists)):
        stamp, itself = (i + 1) << 32, own[i]
        for key in lists[i]:
            seen[key & mask] = stamp | node_of(key)
        for slot in slots[i]:
            for rank in range(their_lists.shape[1]):
                key = their_lists[slot, rank]
                node, last = node_of(key), seen[key & mask]
                seen[key & mask], out[count, 0], out[count, 1] = stamp | node, i, node
                count += np.uint64((last != stamp | node) & (node != NO_NODE) & (node != itself))
    return int(count)
