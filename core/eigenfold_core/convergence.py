"""How far Ritz vectors are from eigenvectors, judged against the gaps and never absolutely.

With residual r, a Ritz value θ is too high by δ = rᵀ (A - θ)⁻¹ r, and its vector is off by about
sqrt(δ / gap). δ is at most |r|² / gap (Davis-Kahan). On thin manifolds that is far too large, as r
is rough: there δ is what the coarse level can still gain, times its stiffening, plus |r|² over its
resolution.
"""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.coarse import Projections

CLUSTER = 0.05  # vectors whose 1 - λ are within this share of each other may mix
_SMALLEST_VALUE = 1e-12
_ROUNDING = 1e-10  # of a Ritz value, relative to the block's largest
_UNKNOWN = 1e6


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
    above = max(corrected[min(len(values), len(corrected)) - 3], _SMALLEST_VALUE)  # the last are rough
    gaps = np.maximum(above - theta, CLUSTER * theta)
    squares = np.maximum(np.diag(ritz.squares)[wanted] - values[wanted] ** 2, 0)
    resolution = max(resolution, above)
    # The coarse level sees the nearest vector outside the block at `stiffening` times its value.
    understatement = np.maximum((stiffening * above - theta) / gaps, stiffening)
    gain = understatement * np.maximum(values[wanted] - corrected[wanted] - _ROUNDING * above, 0)
    rough = np.maximum(resolution - theta, gaps)
    excess = np.minimum(gain + squares / rough, squares / gaps)
    outside = np.sqrt(np.minimum(gain / gaps + squares / rough**2, squares / gaps**2))
    errors = outside + excess / (CLUSTER * theta)  # the last is mixing within the block
    return Estimate(np.sqrt(squares), errors, gaps, above, resolution)
