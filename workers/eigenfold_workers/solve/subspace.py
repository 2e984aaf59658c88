"""The block of vectors that a solver improves: measuring it, recombining it, and writing the result."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.coarse import Correction, Projections
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.product import add_noise
from eigenfold_core.kernels.prolongator import prolong, restrict
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.solve.aggregation import CoarseLevel
from eigenfold_workers.solve.operator import Operator, strips, weighted

# Times the root of the eigenvalue, so that no symmetry of the aggregates hides an eigenvector.
_START_NOISE = 0.1


@dataclass(frozen=True)
class Subspace:
    """Its vectors are the column `x` of a table, `width` wide, with the constant first."""

    operator: Operator
    coarse: CoarseLevel
    nodes: Table
    width: int
    dtype: type[np.floating]

    def start(self, runner: Runner, coarse: Correction, guess: Table | None = None) -> Table:
        """The coarse level's eigenvectors. Those of a previous version take the place of the first."""
        return self._combine(runner, None, coarse, _START_NOISE, salt=0, guess=guess)

    def restricted(self, runner: Runner, guess: Table) -> np.ndarray:
        """Bᵀ M X of a previous version's vectors."""
        parts = runner.map(self._restrict, self.nodes.blocks, guess=guess)
        total = np.zeros((self.coarse.size, parts[0][1].shape[1]))
        for touched, rows in parts:
            total[touched] += rows
        return total

    def corrected(self, runner: Runner, vectors: Table, correction: Correction, salt: int) -> Table:
        return self._combine(runner, vectors, correction, 0, salt)

    def rejoined(self, runner: Runner, vectors: Table, rotation: np.ndarray, others: Table) -> Table:
        """X @ rotation and then the `others`, which are dropped."""
        out = self.nodes.like("x")
        shared = {"vectors": vectors, "rotation": rotation.astype(self.dtype), "others": others}
        runner.map(self._rejoin, self.nodes.blocks, out=out, **shared)
        others.drop()
        return out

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
        out = self.nodes.like("vectors")
        runner.map(
            self._rotate,
            self.nodes.blocks,
            vectors=vectors,
            rotation=rotation * np.where(skews < 0, -1, 1),
            out=out,
        )
        return runner.made_durable(out, join="vectors")

    def _combine(
        self,
        runner: Runner,
        vectors: Table | None,
        correction: Correction,
        noise: float,
        salt: int,
        guess: Table | None = None,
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
            guess=guess,
            out=out,
        )
        small.drop()
        return out

    def _combine_block(
        self,
        block: int,
        vectors: Table | None,
        small: Table,
        sizes: np.ndarray,
        salt: int,
        guess: Table | None,
        out: Table,
    ) -> None:
        start, stop = self.nodes.span(block)
        x = out.scratch.buffer("x", (stop - start, self.width), np.dtype(self.dtype))
        if vectors is None:
            x[:] = small.get(0, "rotation")
        else:
            np.matmul(vectors.get(block, "x"), small.get(0, "rotation"), out=x)
        prolong(*self.coarse.read(block), small.get(0, "coefficients"), x)
        if sizes.any():
            add_noise(self.nodes.get(block, "hashes") + np.uint64(salt * self.width), sizes, x)
        if guess:
            known = guess.get(block, "vectors")
            first = x[:, 1 : 1 + known.shape[1]]
            first[:], first[guess.get(block, "new")] = known, guess.get(block, "guesses")
        x[self.operator.mass(block) == 0] = 0  # no filter shrinks an island, so each round would swell it
        self.operator.share(out, block, x=x)

    def _rejoin(self, block: int, vectors: Table, rotation: np.ndarray, others: Table, out: Table) -> None:
        old, count = vectors.get(block, "x"), rotation.shape[1]
        x = out.scratch.buffer("x", old.shape, rotation.dtype)
        np.matmul(old, rotation, out=x[:, :count])
        x[:, count:] = others.get(block, "x")
        self.operator.share(out, block, x=x)

    def _restrict(self, block: int, guess: Table) -> tuple[np.ndarray, np.ndarray]:
        x, (aggregates, weights) = guess.get(block, "vectors"), self.coarse.read(block)
        mass, restricted = read_only(self.operator.mass(block)), np.zeros((self.coarse.size, x.shape[1]))
        for strip in strips(len(x)):
            restrict(aggregates[strip], weights[strip], mass[strip], x[strip].astype(np.float64), restricted)
        touched = np.flatnonzero(restricted.any(axis=1))
        return touched, restricted[touched]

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
        out.put(block, vectors=(x @ rotation.astype(x.dtype)).astype(np.float32, copy=False))
