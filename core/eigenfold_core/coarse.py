"""The coarse problem Bᵀ M A B c = θ Bᵀ M B c, small enough to factorise on the driver.

A = I - P is self-adjoint under the stationary distribution M, and B interpolates from aggregates.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from eigenfold_core.ritz import ritz_pairs

_SHIFT = 1e-13  # the constant makes the stiffness singular
_DENSE_UP_TO = 6000
_FILLS_IN_FROM = 0.05  # the share of entries at which a matrix has dense factors
_MOST_OVERSTATED = 20  # times, the energy of a widespread vector
_LONGEST_STRETCH = 1.8  # at 2, an error that the coarse level holds exactly would never shrink


@dataclass(frozen=True)
class Projections:
    """What one pass measures of a block of vectors X, whose first column is the constant."""

    gram: np.ndarray  # Xᵀ M X
    stiffness: np.ndarray  # Xᵀ M A X
    squares: np.ndarray  # (A X)ᵀ M A X
    restricted: np.ndarray  # Bᵀ M X
    restricted_product: np.ndarray  # Bᵀ M A X

    def of(self, rotation: np.ndarray) -> "Projections":
        """The same for X @ rotation."""
        square = (rotation.T @ matrix @ rotation for matrix in (self.gram, self.stiffness, self.squares))
        return Projections(*square, self.restricted @ rotation, self.restricted_product @ rotation)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Correction:
    """Better vectors X @ rotation + B @ coefficients, and their Ritz values."""

    values: np.ndarray
    rotation: np.ndarray
    coefficients: np.ndarray

    def only(self, columns: np.ndarray | slice) -> "Correction":
        return Correction(self.values[columns], self.rotation[:, columns], self.coefficients[:, columns])

    def beside(self, other: "Correction") -> "Correction":
        return Correction(*map(np.hstack, zip(astuple(self), astuple(other), strict=True)))


class CoarseProblem:
    def __init__(
        self, stiffness: sparse.csr_array, mass: sparse.csr_array, n_rows: int, width: int, seed: int
    ) -> None:
        self.size = mass.shape[0]
        self._stiffness, self._mass, self._width = (stiffness + stiffness.T) / 2, mass, width
        self._solve = _factorise(self._stiffness + _SHIFT * (mass + sparse.diags_array(mass.diagonal())))
        if mass.nnz > 0.1 * self.size**2 or stiffness.nnz > 0.1 * self.size**2:
            self._stiffness, self._mass = self._stiffness.toarray(), mass.toarray()
        self._energies = stiffness.diagonal() / np.maximum(mass.diagonal(), 1e-300)
        # An aggregate that is a piece of its own has no energy, but within it even a chain has this much.
        least = min(10 * (self.size / n_rows) ** 2, 0.05)
        self.typical_energy = max(float(np.median(self._energies[mass.diagonal() > 0])), least)
        self._constant = mass @ np.ones(self.size)
        self._noise = np.random.default_rng(seed).normal(size=(self.size, width))
        self.start = self._lowest(np.ones(self.size))

    def start_beside_traps(self, n_traps: int) -> Correction | None:
        """The start, with room made for the widespread vectors that those on traps would crowd out.

        The coarse level holds a trap's vector almost exactly, but overstates a widespread one's energy.
        Only filtering shows what that is worth, and a vector outside the block is never filtered.
        """
        start, width = self.start, self._width
        on_traps = np.flatnonzero(self._mass.diagonal()[:n_traps] @ start.coefficients[:n_traps] ** 2 > 0.3)
        # Where the block reaches as high as a filter damps, the start's noise brings a missing vector out.
        if start.values[-1] >= self.typical_energy / 10 or len(on_traps) <= width // 8:
            return None
        is_ordinary = (np.arange(self.size) >= n_traps) & (self._energies > self.typical_energy / 8)
        if not is_ordinary.any():
            return None
        others = self._lowest(is_ordinary)
        may_be_lower = int(np.sum(others.values < _MOST_OVERSTATED * start.values[-1]))
        on_traps = on_traps[: width - max(may_be_lower, width // 4 + 1)]
        return others.only(slice(width - len(on_traps))).beside(start.only(on_traps))

    def start_around(self, restricted: np.ndarray) -> Correction:
        """The start, turned so that its last vectors are those that known ones do not stand for.

        `restricted` is Bᵀ M X of the known vectors, which will take the places after the constant.
        """
        turn = scipy.linalg.block_diag(1, np.linalg.svd(self.start.coefficients[:, 1:].T @ restricted)[0])
        return Correction(
            self.start.values @ turn**2, self.start.rotation @ turn, self.start.coefficients @ turn
        )

    def correct(self, ritz: Projections, values: np.ndarray) -> Correction:
        """Rayleigh-Ritz on Ritz vectors and those coarse directions that their residuals point to.

        The coarse eigenvectors join too, so a mode that the block has missed is taken in.
        """
        residuals = (ritz.restricted_product - ritz.restricted * values)[:, 1:]
        best = self._best_with(ritz, np.hstack([self._krylov(residuals, 2), self.start.coefficients[:, 1:]]))
        # The step is too short by the coarse level's stiffening, whose cause the filter will remove.
        stretch = min(self.stiffening(values), _LONGEST_STRETCH)
        known = ritz.restricted.T @ best.coefficients
        return Correction(best.values, best.rotation - (stretch - 1) * known, stretch * best.coefficients)

    def stiffening(self, values: np.ndarray) -> float:
        """How many times the coarse level overstates a smooth vector's energy, as interpolation is rough."""
        count = min(len(values), len(self.start.values))
        upper = slice(max(count // 3, 1), count)
        return float(np.max(self.start.values[upper] / np.maximum(values[upper], _SHIFT), initial=1))

    def resolution(self, ritz: Projections, values: np.ndarray) -> float:
        """An estimate of the lowest eigenvalue whose vector the coarse level cannot represent.

        It is the energy of a typical aggregate or, if lower, a Ritz vector's energy over the share
        of it that lies outside the coarse space.
        """
        targets, fitted = ritz.restricted[:, 1:], np.zeros_like(ritz.restricted[:, 1:])
        lumped = np.maximum(abs(self._mass) @ np.ones(self.size), 1e-300)[:, None]
        for _ in range(12):  # Jacobi steps towards the projection; stopping early errs on the safe side
            fitted += (targets - self._mass @ fitted) / lumped
        outside = 1 - np.einsum("ij,ij->j", fitted, 2 * targets - self._mass @ fitted)
        upper = slice(len(outside) // 2, None)
        return float(min(self.typical_energy, np.min(values[1:][upper] / np.maximum(outside[upper], 1e-12))))

    def _lowest(self, driven: np.ndarray) -> Correction:
        one, zero = np.ones((1, 1)), np.zeros((1, 1))
        constant = Projections(one, zero, zero, self._constant[:, None], np.zeros((self.size, 1)))
        return self._best_with(constant, self._krylov(self._mass @ self._noise, 5, driven[:, None]))

    def _krylov(self, sources: np.ndarray, depth: int, driven: np.ndarray | float = 1) -> np.ndarray:
        """A well-conditioned basis of inverse iterations from `sources`, without the constant.

        An aggregate that is not `driven` gets no source, so it only follows its neighbours.
        """
        if self.size <= depth * self._width:
            return np.eye(self.size)
        roots, blocks = np.sqrt(np.maximum(self._mass.diagonal(), 1e-30))[:, None], []
        basis = roots / np.linalg.norm(roots)
        for _ in range(depth):
            sources, even = driven * sources, driven * self._constant[:, None]
            block = roots * self._solve(sources - even * sources.sum(axis=0) / even.sum())
            for _ in range(2):  # QR, as pieces joined by weak links can dwarf all else by 1e10
                block = scipy.linalg.qr(
                    block - basis @ (basis.T @ block), mode="economic", check_finite=False
                )[0]
            basis = np.hstack([basis, block])
            blocks.append(block / roots)
            sources = self._mass @ blocks[-1]
        return np.hstack(blocks)

    def _best_with(self, known: Projections, directions: np.ndarray) -> Correction:
        def bordered(inner: np.ndarray, restricted: np.ndarray, coarse: np.ndarray) -> np.ndarray:
            border = directions.T @ restricted
            return np.block([[inner, border.T], [border, directions.T @ (coarse @ directions)]])

        values, coefficients = ritz_pairs(
            bordered(known.stiffness, known.restricted_product, self._stiffness),
            bordered(known.gram, known.restricted, self._mass),
            self._width,
            trusted=len(known.gram),
        )
        return Correction(
            values, coefficients[: len(known.gram)], directions @ coefficients[len(known.gram) :]
        )


def _factorise(matrix: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray]:
    # An aggregate that smoothing has emptied has no equation; it gets the trivial one.
    trivial, size = (matrix.diagonal() == 0).astype(float), len(matrix.diagonal())
    if size <= _DENSE_UP_TO and matrix.nnz > _FILLS_IN_FROM * size**2:
        dense = matrix.toarray().T  # it is symmetric, and this is LAPACK's order
        dense[np.diag_indices(size)] += trivial
        factors = scipy.linalg.lu_factor(dense, overwrite_a=True, check_finite=False)
        return partial(scipy.linalg.lu_solve, factors, check_finite=False)
    matrix, options = sparse.csc_array(matrix + sparse.diags_array(trivial)), {"SymmetricMode": True}
    return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve
