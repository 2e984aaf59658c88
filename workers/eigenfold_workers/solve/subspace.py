"""The block of vectors that a solver improves: measuring it, recombining it, and writing the result."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.coarse import Correction, Projections
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.product import add_noise
from eigenfold_core.kernels.prolongator import prolong, restrict
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.aggregation import CoarseLevel
from eigenfold_workers.solve.operator import Operator, strips, weighted

_START_NOISE = (
    0.1  # times the root of the eigenvalue, so that no symmetry of the aggregates hides an eigenvector
)


@dataclass(frozen=True)
class Subspace:
    """Its vectors are the column `x` of a table, `width` wide, with the constant first."""

    operator: Operator
    coarse: CoarseLevel
    nodes: Table
    width: int
    dtype: type[np.floating]

    def start(self, runner: Runner, coarse: Correction) -> Table:
        return self._combine(runner, None, coarse, _START_NOISE, salt=0)

    def start_from(self, runner: Runner, guess: Table, coarse: Correction) -> Table:
        """Start from known vectors, which are NaN on new rows, and fill the block from the coarse level."""
        padded, filled, rough = (
            self.nodes.like("x"),
            self.nodes.like("x", durable=True),
            self.start(runner, coarse),
        )
        runner.map(self._pad, self.nodes.blocks, guess=guess, out=padded)
        runner.map(self._fill, self.nodes.blocks, guess=guess, padded=padded, rough=rough, out=filled)
        padded.drop()
        rough.drop()
        return filled

    def corrected(self, runner: Runner, vectors: Table, correction: Correction, salt: int) -> Table:
        return self._combine(runner, vectors, correction, 0, salt)

    def measure(self, runner: Runner, vectors: Table) -> Projections:
        """One pass over the graph."""
        width = self.width
        gram, restricted = np.zeros((2 * width, 2 * width)), np.zeros((self.coarse.size, 2 * width))
        for part, touched, rows in runner.map(self._measure, self.nodes.blocks, vectors=vectors):
            gram += part
            restricted[touched] += rows
        squares = gram[:width, :width], gram[:width, width:], gram[width:, width:]
        return Projections(*squares, restricted[:, :width], restricted[:, width:])

    def result(self, runner: Runner, vectors: Table, rotation: np.ndarray) -> Table:
        """X @ rotation as the column `vectors`, each with the sign that skews it to the positive side."""
        skews = sum(runner.map(self._skews, self.nodes.blocks, vectors=vectors, rotation=rotation))
        out = self.nodes.like("vectors", durable=True)
        runner.map(
            self._rotate,
            self.nodes.blocks,
            vectors=vectors,
            rotation=rotation * np.where(skews < 0, -1, 1),
            out=out,
        )
        return out

    def _combine(
        self, runner: Runner, vectors: Table | None, correction: Correction, noise: float, salt: int
    ) -> Table:
        """Where the correction has too few vectors to fill the block, the rest are random."""
        found = len(correction.values)
        sizes = np.append(noise * np.sqrt(np.abs(correction.values)), np.ones(self.width - found)).astype(
            np.float32
        )
        padding = ((0, 0), (0, self.width - found))
        small, out = self.nodes.like("correction"), self.nodes.like("x")
        small.put(0, rotation=np.pad(correction.rotation, padding).astype(self.dtype))
        small.put(0, coefficients=np.pad(correction.coefficients, padding).astype(self.dtype))
        runner.map(
            self._combine_block,
            self.nodes.blocks,
            vectors=vectors,
            small=small,
            sizes=sizes,
            salt=salt,
            out=out,
        )
        small.drop()
        return out

    def _combine_block(
        self, block: int, vectors: Table | None, small: Table, sizes: np.ndarray, salt: int, out: Table
    ) -> None:
        start, stop = self.nodes.span(block)
        x = aligned_empty((stop - start, self.width), self.dtype)
        if vectors is None:
            x[:] = small.get(0, "rotation")
        else:
            np.matmul(vectors.get(block, "x"), small.get(0, "rotation"), out=x)
        prolong(*self.coarse.read(block), small.get(0, "coefficients"), x)
        if sizes.any():
            add_noise(self.nodes.get(block, "hashes") + np.uint64(salt * self.width), sizes, x)
        self.operator.share(out, block, x=x)

    def _pad(self, block: int, guess: Table, out: Table) -> None:
        known = guess.get(block, "vectors")
        x = aligned_empty((len(known), self.width), self.dtype)
        x[:, 0], x[:, 1 : 1 + known.shape[1]], x[:, 1 + known.shape[1] :] = 1, known, 0
        x[np.isnan(known[:, 0])] = 0
        self.operator.share(out, block, x=x)

    def _fill(self, block: int, guess: Table, padded: Table, rough: Table, out: Table) -> None:
        """A new row takes the mean of its old neighbours; the first column sums their weights."""
        known, product = self.operator.apply(block, padded)
        is_new, count = known[:, 0] == 0, 1 + guess.get(block, "vectors", 0, 0).shape[1]
        means = product[is_new, :count] / np.minimum(product[is_new, :1], -1e-20)
        x = product
        x[:, :count], x[:, count:] = known[:, :count], rough.get(block, "x")[:, count:]
        x[is_new, :count] = means
        x[:, 0] = 1
        self.operator.share(out, block, x=x)

    def _measure(self, block: int, vectors: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, product = self.operator.apply(block, vectors)
        roots, (aggregates, weights) = np.sqrt(self.operator.mass(block)), self.coarse.read(block)
        gram, restricted = np.zeros((2 * self.width,) * 2), np.zeros((self.coarse.size, 2 * self.width))
        for strip in strips(len(x)):
            both = weighted(roots, strip, x, product)
            gram += both.T @ both
            restrict(aggregates[strip], weights[strip], read_only(roots[strip]), both, restricted)
        touched = np.flatnonzero(restricted[:, 0])
        return gram, touched, restricted[touched]

    def _skews(self, block: int, vectors: Table, rotation: np.ndarray) -> np.ndarray:
        x, mass = vectors.get(block, "x"), self.operator.mass(block).astype(self.dtype)
        total, rotation = np.zeros(rotation.shape[1]), rotation.astype(self.dtype)
        for strip in strips(len(x)):
            rotated = x[strip] @ rotation
            total += mass[strip] @ (rotated * rotated * rotated)
        return total

    def _rotate(self, block: int, vectors: Table, rotation: np.ndarray, out: Table) -> None:
        x = vectors.get(block, "x")
        rotated = np.empty((len(x), rotation.shape[1]), np.float32)
        for strip in strips(len(x)):
            rotated[strip] = x[strip] @ rotation
        out.put(block, vectors=rotated)
