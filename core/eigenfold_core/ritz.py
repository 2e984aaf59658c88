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


def ritz_pairs(stiffness: np.ndarray, gram: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest `most` values and coefficients of stiffness c = θ gram c, fewer if the span is smaller.

    The first basis vector is the constant, of unit length. It stays the first result, exactly.
    """
    means = gram[0, 1:]
    basis = whitening(gram[1:, 1:] - np.outer(means, means), np.diag(gram)[1:])
    values, vectors = np.linalg.eigh(basis.T @ ((stiffness + stiffness.T)[1:, 1:] / 2) @ basis)
    rest = basis @ vectors[:, : most - 1]
    coefficients = np.block([[np.ones((1, 1)), -means[None] @ rest], [np.zeros((len(rest), 1)), rest]])
    return np.concatenate([[0], values[: most - 1]]), coefficients
