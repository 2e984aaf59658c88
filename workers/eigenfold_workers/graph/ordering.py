"""Orders of centres in which any run is a compact set, so that few edges leave a block."""

import numpy as np
import scipy.linalg

from eigenfold_core.grouping import squares_between

_SHARPNESS = 6
_BACKGROUND = 1e-4  # of the mean affinity; it joins sets that lie far apart
_LEAST_PART = 0.15  # of a set's size


def bisection_order(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Cut the centres in two where they are least alike, again and again, as in spectral clustering."""
    if len(centres) <= 2:
        return np.arange(len(centres))
    affinities = _affinities(centres)
    sides = np.ones(len(centres), np.float32)  # -1 before the set that is being cut, and 1 after it
    order, waiting = [], [np.arange(len(centres))]
    while waiting:
        members = waiting.pop()
        if len(members) == 1:
            order.append(members[0])
            sides[members] = -1
            continue
        sides[members] = 0
        halves = (members[half] for half in _halves(affinities[np.ix_(members, members)], sizes[members]))
        waiting += sorted(halves, key=lambda half: -(affinities[half] @ sides).sum())
        sides[members] = 1
    return np.array(order)


def chain_order(centres: np.ndarray) -> np.ndarray:
    """An order that steps from each centre to the nearest one not yet visited."""
    squares = squares_between(centres, centres)
    order = [int(squares.sum(axis=1).argmax())]
    for _ in range(len(centres) - 1):
        squares[:, order[-1]] = np.inf
        order.append(int(squares[order[-1]].argmin()))
    return np.array(order)


def _affinities(centres: np.ndarray) -> np.ndarray:
    """A Gaussian kernel, scaled by each centre's distance to its second nearest."""
    squares = np.maximum(squares_between(centres, centres), 0)
    scales = np.maximum(np.sqrt(np.partition(squares, 2, axis=1)[:, 2]), 1e-15)
    with np.errstate(over="ignore"):
        affinities = np.exp(-np.minimum(_SHARPNESS * squares / scales / scales[:, None], 40))
    np.fill_diagonal(affinities, 0)
    return affinities


def _halves(affinities: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """The cut along the Fiedler vector with the least affinity across it, for the sizes of its parts."""
    if len(sizes) == 2:
        return [np.array([0]), np.array([1])]
    affinities = affinities / affinities.mean() + _BACKGROUND
    roots = np.sqrt(affinities.sum(axis=1))
    fiedler = scipy.linalg.eigh(-affinities / roots / roots[:, None], subset_by_index=(1, 1))[1][:, 0] / roots
    order = np.argsort(fiedler * np.sign(fiedler[np.abs(fiedler).argmax()]), kind="stable")
    later = np.triu(affinities[np.ix_(order, order)], 1)
    across, before = np.cumsum(later.sum(axis=1) - later.sum(axis=0))[:-1], np.cumsum(sizes[order])[:-1]
    smaller = np.minimum(before, sizes.sum() - before) / sizes.sum()
    ratios = np.where(smaller >= min(_LEAST_PART, smaller.max()), across / (smaller * (1 - smaller)), np.inf)
    return np.split(order, [1 + int(ratios.argmin())])
