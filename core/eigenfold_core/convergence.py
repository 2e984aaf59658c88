"""How far Ritz vectors are from eigenvectors, judged against the gaps and never absolutely.

With residual r, a Ritz value θ is too high by δ = rᵀ (A - θ)⁻¹ r, and its vector is off by about
sqrt(δ / gap). δ is at most |r|² / gap (Davis-Kahan). On thin manifolds that is far too large, as r
is rough: there δ is what the coarse level can still gain, times its stiffening, plus |r|² over its
resolution.
"""

import math
from dataclasses import dataclass

import numpy as np

from eigenfold_core.coarse import Projections

CLUSTER = 0.05  # vectors whose 1 - λ are within this share of each other may mix
_SMALLEST_VALUE = 1e-12
_ROUNDING = 1e-10  # of a Ritz value, relative to the block's largest
_ROUGH = 4  # the last values of a block, which lie too high to show where the rest begins
_UNKNOWN = 1e6
_FINISHED = 0.7  # of a vector's tolerance
_UNCHANGED = 0.05  # the share of a corrected vector that is new


@dataclass(frozen=True)
class Estimate:
    residuals: np.ndarray
    errors: np.ndarray  # each vector's distance from the span of its cluster
    gaps: np.ndarray  # from each value to those outside the block
    above: float  # where the spectrum outside the block begins
    resolution: float


def estimate(
    ritz: Projections,
    values: np.ndarray,
    corrected: np.ndarray,
    resolution: float,
    stiffening: float,
    count: int,
) -> Estimate:
    """For the first `count` non-trivial vectors. `corrected` are the values after a coarse correction."""
    if min(len(values), len(corrected)) < count + 4:  # the block has collapsed, and must be refilled
        unknown = np.full(count, _UNKNOWN)
        return Estimate(unknown, unknown, np.ones(count), 1, 1)
    wanted = slice(1, count + 1)
    theta = np.maximum(values[wanted], _SMALLEST_VALUE)
    above = max(corrected[min(len(values), len(corrected)) - _ROUGH - 1], _SMALLEST_VALUE)
    gaps = np.maximum(above - theta, CLUSTER * theta)
    squares = np.maximum(np.diag(ritz.squares)[wanted] - values[wanted] ** 2, 0)
    resolution = max(resolution, above)
    # The coarse level sees the nearest vector outside the block at `stiffening` times its value.
    understatement = np.maximum((stiffening * above - theta) / gaps, stiffening)
    gain = understatement * np.maximum(values[wanted] - corrected[wanted] - _ROUNDING * above, 0)
    # A coarse level that resolves little more than the block may miss the vectors just outside it.
    rough = np.maximum(resolution - theta, gaps) if resolution > 2 * above else gaps
    excess = np.minimum(gain + squares / rough, squares / gaps)
    outside = np.sqrt(np.minimum(gain / gaps + squares / rough**2, squares / gaps**2))
    errors = outside + excess / (CLUSTER * theta)  # the last is mixing within the block
    return Estimate(np.sqrt(squares), errors, gaps, above, resolution)


def unfinished(overlaps: np.ndarray, excesses: np.ndarray, step: int) -> np.ndarray:
    """Which corrected vectors to go on with: all that need it, and others to make a multiple of `step`.

    overlaps[i, j] is the inner product of Ritz vector i with corrected vector j. `excesses` are the errors of
    the first non-trivial Ritz vectors over their tolerances.
    """
    inherited = np.sqrt(excesses**2 @ overlaps[1 : len(excesses) + 1] ** 2)
    changes = np.abs(1 - np.square(overlaps).sum(axis=0))
    # Guards never sit out: the estimate trusts them to show where the rest of the spectrum begins.
    is_needed = (inherited > _FINISHED) | (changes > _UNCHANGED) | (np.arange(len(changes)) > len(excesses))
    return np.sort(np.lexsort((inherited, is_needed))[-step * math.ceil(is_needed.sum() / step) :])
