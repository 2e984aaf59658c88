"""Rayleigh-Ritz: the best eigenvectors within a span, from its two Gram matrices. All in float64."""

import numpy as np

_DEPENDENT = 1e-9  # directions this much shorter, squared, than the longest are rounding


def whitening(gram: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    """C with Cᵀ gram C = I, without the dependent directions.

    `sizes` are the squared lengths that rounding is relative to; by default, the vectors' own.
    """
    sizes = np.diag(gram) if sizes is None else sizes
    scale = np.divide(1, np.sqrt(np.abs(sizes)), out=np.zeros(len(gram)), where=sizes > 0)
    values, vectors = np.linalg.eigh(gram * scale * scale[:, None])
    is_kept = values > _DEPENDENT * max(values[-1], 1)
    return scale[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])


def ritz_pairs(
    stiffness: np.ndarray, gram: np.ndarray, most: int, trusted: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest `most` values and coefficients of stiffness c = θ gram c, fewer if the span is smaller.

    The first basis vector is the constant, of unit length. It stays the first result, exactly. Where a later
    vector all but repeats one of the first `trusted`, it is dropped and not averaged in: a difference too
    small to resolve can still hold more energy than the eigenvalue.
    """
    identity = np.eye(len(gram))
    basis = identity[:, :1]
    for part in (slice(1, trusted), slice(trusted, len(gram))):
        if part.start < part.stop:
            fresh = identity[:, part] - basis @ (basis.T @ gram[:, part])
            basis = np.hstack([basis, fresh @ whitening(fresh.T @ gram @ fresh, np.diag(gram)[part])])
    varying = basis[1:, 1:]  # the constant has no energy
    values, vectors = np.linalg.eigh(varying.T @ ((stiffness + stiffness.T)[1:, 1:] / 2) @ varying)
    return np.append(0, values[: most - 1]), np.hstack([basis[:, :1], basis[:, 1:] @ vectors[:, : most - 1]])
