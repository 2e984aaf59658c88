"""The values that landmarks carry, and the vectors of islands, which come from those."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from eigenfold_core.alignment import relative_error
from eigenfold_core.arrays import StoredArray
from eigenfold_core.kernels.extend import WEIGHT
from eigenfold_core.manifest import ArrayRecord, NeighborRecord
from eigenfold_core.projectors import PROJECTOR, Projector, raw_projector
from eigenfold_core.projectors.search import LandmarkIndex
from eigenfold_core.settings import Metric
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.landmarks.choice import Chosen, ranks_in_cells, spread_over
from eigenfold_workers.landmarks.index import readers
from eigenfold_workers.solve.operator import strips

_RIDGE = 0.05  # the pull of a landmark's own value, in rows
_FIT_STEPS = 8
_STRIP = 1 << 19  # weights listed at once
_CHECKED_ROWS = 1024


@dataclass(frozen=True)
class Valuation:
    nodes: Nodes  # all of the fit's
    chosen: Chosen
    draft: Draft
    record: NeighborRecord
    metric: Metric

    def place_islands(self, runner: Runner, vectors: Table, masses: Table, factors: np.ndarray) -> Table:
        """The vectors, where a node of no `mass` gets an average of the other landmarks times `factors`."""
        out = vectors.like("placed", durable=True)
        runner.map(
            self._place, self._groups(runner), vectors=vectors, masses=masses, factors=factors, out=out
        )
        return out

    def place_all(self, runner: Runner, out: Table) -> None:
        """Write the column `vectors` by projecting every node, once the values are in the draft."""
        runner.map(self._project_blocks, self._groups(runner), out=out)

    def write_values(self, runner: Runner, vectors: Table, eigenvalues: np.ndarray | None = None) -> None:
        """With `eigenvalues`, a subset's values are fitted to the other rows' Nyström averages."""
        if self.chosen.quotas is None:
            self.draft.copy(runner, PROJECTOR, whole=True, values=Column(vectors, "vectors"))
            return
        equations = None
        if eigenvalues is not None:
            equations = vectors.like("equations")
            shared = {"vectors": vectors, "eigenvalues": eigenvalues, "out": equations}
            runner.map(self._list_equations, self._groups(runner), **shared)
        self.draft.arrays[PROJECTOR + "values"] = runner.one(self._store_values, equations, vectors=vectors)
        if equations:
            equations.drop()

    def projection_error(self, vectors: Table, factors: np.ndarray, are_unit: bool = False) -> float:
        """Relative RMS error of the first len(factors) coordinates, on rows that no value was fitted to."""
        starts = self.nodes.cells().starts
        used = 0 if self.chosen.quotas is None else self.chosen.quotas + self._equation_quotas()
        ends = np.cumsum(np.diff(starts) - used)
        places = np.unique(
            np.linspace(0, ends[-1] - 1, np.clip(ends[-1] // 8, 256, _CHECKED_ROWS)).astype(np.int64)
        )
        cells = np.searchsorted(ends, places, side="right")
        sample, shown = starts[cells + 1] - (ends[cells] - places), slice(len(factors))
        projected = self._projector().extend(self.nodes.table.take("rows", sample))[0]
        fitted = vectors.take("vectors", sample)[:, shown] * factors
        # A sample can miss the few rows that a vector sits on, so a known spread is not taken from it.
        if are_unit and (spread := np.linalg.norm(factors) * np.sqrt(len(sample))):
            return float(np.linalg.norm(projected[:, shown] - fitted) / spread)
        return relative_error(projected[:, shown], fitted)

    def landmarks_error(self, count: int) -> float:
        """The same on the landmarks, for a method whose other rows have only their projections."""
        projector = self._projector()
        rows, values = (
            projector.arrays[name][:: 1 + len(self.chosen.nodes) // _CHECKED_ROWS]
            for name in ("rows", "values")
        )
        return relative_error(projector.extend(np.ascontiguousarray(rows))[0][:, :count], values[:, :count])

    def _projector(self) -> Projector:
        return raw_projector(self.record, self.draft.read(PROJECTOR), self.metric)

    def _project_blocks(self, blocks: np.ndarray, out: Table) -> None:
        projector = self._projector()
        for block in blocks:
            rows = self.nodes.table.get(block, "rows")
            parts = [projector.extend(rows[strip])[0].astype(np.float32) for strip in strips(len(rows))]
            out.put(block, vectors=np.concatenate(parts))

    def _index(self, arrays: dict[str, np.ndarray]) -> LandmarkIndex:
        return LandmarkIndex(self.record, arrays, self.metric)

    def _groups(self, runner: Runner) -> list[np.ndarray]:
        """The blocks, in as many groups as can each hold the model at once."""
        blocks = self.nodes.table.blocks
        return np.array_split(np.array(blocks), min(readers(runner, self.draft), len(blocks)))

    def _of_landmarks(self, table: Table, column: str) -> np.ndarray:
        return np.concatenate(
            [table.take(column, self.chosen.origins(b)) for b in self.chosen.nodes.table.blocks]
        )

    def _place(
        self, blocks: np.ndarray, vectors: Table, masses: Table, factors: np.ndarray, out: Table
    ) -> None:
        arrays, values = self.draft.read(PROJECTOR), self._of_landmarks(vectors, "vectors")
        arrays["radii"] = np.array(arrays["radii"])
        arrays["radii"][self._of_landmarks(masses, "mass") == 0, WEIGHT] = 0
        index = self._index(arrays)
        for block in blocks:
            is_island, placed = (
                masses.get(block, "mass") == 0,
                np.array(vectors.get(block, "vectors")),
            )
            found = index.average(self.nodes.table.get(block, "rows")[is_island], values)
            placed[is_island] = found.values * factors
            out.put(block, vectors=placed)

    def _equation_quotas(self) -> np.ndarray:
        """How many nodes of each cell, after its landmarks, give an equation. Some are always left over."""
        rest, count = np.diff(self.nodes.cells().starts) - self.chosen.quotas, len(self.chosen.nodes)
        return spread_over(rest, min(max(int(1.5 * count), min(20 * count, 200_000)), int(0.8 * rest.sum())))

    def _list_equations(
        self, blocks: np.ndarray, vectors: Table, eigenvalues: np.ndarray, out: Table
    ) -> None:
        """For each sampled node, its weights on the landmarks and the average that it should get."""
        assert self.chosen.quotas is not None
        index, quotas, count = (
            self._index(self.draft.read(PROJECTOR)),
            self._equation_quotas(),
            len(self.chosen.nodes),
        )
        width = 4 * self.record.n_neighbors + 16
        for block in blocks:
            ranks = (
                ranks_in_cells(self.nodes, block, q)
                for q in (self.chosen.quotas, self.chosen.quotas + quotas)
            )
            sample = np.flatnonzero((next(ranks) >= 0) & (next(ranks) < 0))
            rows, bands = self.nodes.table.get(block, "rows"), []
            for some in np.array_split(sample, 1 + len(sample) * width // _STRIP):
                found = index.average(rows[some], recorded=width)
                shares = (found.shares / found.shares.sum(axis=1, keepdims=True)).astype(np.float32)
                is_used = shares > 1e-4
                indptr = np.concatenate([[0], np.cumsum(is_used.sum(axis=1))]).astype(np.int32)
                bands.append(
                    sparse.csr_array(
                        (shares[is_used], found.chosen[is_used].astype(np.int32), indptr), (len(some), count)
                    )
                )
            weights = sparse.vstack(bands, format="csr")
            targets = vectors.get(block, "vectors")[sample] * eigenvalues.astype(np.float32)
            out.put(
                block, shares=weights.data, chosen=weights.indices, indptr=weights.indptr, targets=targets
            )

    def _store_values(self, equations: Table | None, vectors: Table) -> ArrayRecord:
        values = self._of_landmarks(vectors, "vectors")
        if equations:
            self._fit_values(equations, values)
        return StoredArray.write_whole(self.draft.location / (PROJECTOR + "values"), values)

    def _fit_values(self, equations: Table, values: np.ndarray) -> None:
        """Conjugate gradients on |W v - targets|² + ridge |v - own values|², with W read in parts."""

        def normal(x: np.ndarray, less_targets: bool) -> np.ndarray:
            total = np.zeros_like(x)
            # Each product makes an array as long as the landmarks, so small blocks are joined first.
            for blocks in np.array_split(np.array(equations.blocks), min(len(equations.blocks), 6)):
                parts = [tuple(equations.get(b, c) for c in ("shares", "chosen", "indptr")) for b in blocks]
                weights = sparse.vstack(
                    [sparse.csr_array(p, (len(p[2]) - 1, len(x))) for p in parts], format="csr"
                )
                averages = weights @ x
                if less_targets:
                    averages -= np.concatenate([equations.get(b, "targets") for b in blocks])
                total += weights.T @ averages
            return total

        def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.maximum(np.einsum("ij,ij->j", left, right, dtype=np.float64), 1e-300)

        residual = -normal(values, less_targets=True)
        direction, size = residual.copy(), dots(residual, residual)
        for _ in range(_FIT_STEPS):
            product = normal(direction, less_targets=False) + _RIDGE * direction
            length = (size / dots(direction, product)).astype(np.float32)
            values += length * direction
            residual -= length * product
            size, before = dots(residual, residual), size
            direction = residual + (size / before).astype(np.float32) * direction
