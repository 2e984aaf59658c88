"""The values that landmarks carry, and the vectors of islands, which come from those."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.alignment import relative_error
from eigenfold_core.arrays import StoredArray
from eigenfold_core.kernels.beam import WEIGHT
from eigenfold_core.manifest import ArrayRecord, CodeRecord, NeighborRecord
from eigenfold_core.projectors import PROJECTOR, Projector, raw_projector
from eigenfold_core.projectors.search import LandmarkIndex
from eigenfold_core.settings import Metric
from eigenfold_workers.draft import Column, Draft
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.landmarks.choice import Chosen
from eigenfold_workers.solve.operator import strips

_CHECKED_ROWS = 1024
_CHECKED_OF_SUBSET = 16_384  # there, a few rows may hold most of the error


@dataclass(frozen=True)
class Valuation:
    nodes: Nodes  # all of the fit's
    chosen: Chosen
    draft: Draft
    record: NeighborRecord
    metric: Metric
    sampled: np.ndarray | int = 0  # nodes of each cell, after its landmarks, that the values were fitted to

    def place_islands(self, runner: Runner, vectors: Table, masses: Table, factors: np.ndarray) -> Table:
        """The vectors, where a node of no `mass` gets an average of the other landmarks times `factors`."""
        out = vectors.like("placed", durable=True)
        runner.map(self._place, self.groups(runner), vectors=vectors, masses=masses, factors=factors, out=out)
        return out

    def place_all(self, runner: Runner, out: Table) -> None:
        """Write the column `vectors` by projecting every node, once the values are in the draft."""
        runner.map(self._project_blocks, self.groups(runner), out=out)

    def write_values(self, runner: Runner, vectors: Table) -> None:
        """Each landmark's own."""
        if self.chosen.quotas is None:
            self.draft.copy(runner, PROJECTOR, whole=True, values=Column(vectors, "vectors"))
        else:
            self.draft.arrays[PROJECTOR + "values"] = runner.one(self._store_own_values, vectors)

    def store_values(self, values: np.ndarray) -> ArrayRecord:
        return StoredArray.write_whole(self.draft.location / (PROJECTOR + "values"), values)

    def projection_error(self, vectors: Table, factors: np.ndarray, are_unit: bool = False) -> float:
        """Relative RMS error of the first len(factors) coordinates, on rows that no value was fitted to."""
        starts, quotas = self.nodes.cells().starts, self.chosen.quotas
        ends = np.cumsum(np.diff(starts) - (0 if quotas is None else quotas + self.sampled))
        size = np.clip(ends[-1] // 64, 256, _CHECKED_ROWS if quotas is None else _CHECKED_OF_SUBSET)
        places = np.unique(np.linspace(0, ends[-1] - 1, size).astype(np.int64))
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

    def index(self) -> LandmarkIndex:
        return LandmarkIndex(self.record, self.draft.read(PROJECTOR), self.metric)

    def groups(self, runner: Runner) -> list[np.ndarray]:
        """The blocks, in as many groups as can each hold the model at once."""
        blocks = self.nodes.table.blocks
        return np.array_split(np.array(blocks), min(self.draft.most_held(runner), len(blocks)))

    def of_landmarks(self, table: Table, column: str) -> np.ndarray:
        return np.concatenate(
            [table.take(column, self.chosen.origins(b)) for b in self.chosen.nodes.table.blocks]
        )

    def _projector(self) -> Projector:
        return raw_projector(self.record, self.draft.read(PROJECTOR), self.metric)

    def _project_blocks(self, blocks: np.ndarray, out: Table) -> None:
        projector = self._projector()
        for block in blocks:
            rows = self.nodes.table.get(block, "rows")
            parts = [projector.extend(rows[strip])[0].astype(np.float32) for strip in strips(len(rows))]
            out.put(block, vectors=np.concatenate(parts))

    def _place(
        self, blocks: np.ndarray, vectors: Table, masses: Table, factors: np.ndarray, out: Table
    ) -> None:
        radii = np.array(self.draft.array(PROJECTOR + "radii"))
        radii[self.of_landmarks(masses, "mass") == 0, WEIGHT] = 0
        uncoded = self.record.model_copy(update={"codes": CodeRecord()})  # a search by codes heeds no weight
        index = LandmarkIndex(uncoded, self.draft.read(PROJECTOR) | {"radii": radii}, self.metric)
        values = self.of_landmarks(vectors, "vectors")
        for block in blocks:
            is_island, placed = (
                masses.get(block, "mass") == 0,
                np.array(vectors.get(block, "vectors")),
            )
            found = index.average(self.nodes.table.get(block, "rows")[is_island], values)
            placed[is_island] = found.values * factors
            out.put(block, vectors=placed)

    def _store_own_values(self, vectors: Table) -> ArrayRecord:
        return self.store_values(self.of_landmarks(vectors, "vectors"))
