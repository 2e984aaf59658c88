"""What a fit takes over from a stored version: the cells and neighbours of rows that are still there.

Rows are recognised by their hashes, so the input needs no row ids and may be in any order.
"""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.arrays import StoredArray
from eigenfold_core.grouping import nearest_centre, order_of
from eigenfold_core.kernels.lists import nodes_in
from eigenfold_core.location import Folder
from eigenfold_core.preparation import ARRAYS, Preparation
from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.store import Version
from eigenfold_workers.execution.mail import gather
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.known import KnownLists, todays_nodes

GRAPH = "graph/"  # the group within a version
_GUESSED_FROM = 12  # neighbours
_GUESSED_AT_ONCE = 16_384  # nodes


@dataclass(frozen=True)
class KnownRegions:
    """The stored cells of a run of regions."""

    region_starts: np.ndarray
    cell_starts: np.ndarray
    centres: np.ndarray
    hashes: np.ndarray  # of these regions' nodes only

    def match(
        self, region: int, hashes: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's previous node (-1 if it is new), and its cell if the stored cells still serve."""
        first, last = self.region_starts[region : region + 2]
        start, stop, offset = self.cell_starts[[first, last, self.region_starts[0]]]
        origin = np.full(len(hashes), -1)
        if start == stop:
            return origin, None
        stored = self.hashes[start - offset : stop - offset]
        order = order_of(stored)
        nearest = order[np.minimum(np.searchsorted(stored[order], hashes), len(order) - 1)]
        is_old = stored[nearest] == hashes
        origin[is_old] = start + nearest[is_old]
        if is_old.sum() < 0.5 * max(len(hashes), len(stored)):
            return origin, None
        labels = np.repeat(np.arange(last - first), np.diff(self.cell_starts[first : last + 1]))[nearest]
        labels[~is_old] = nearest_centre(rows[~is_old], self.centres[first:last])
        return origin, labels


@dataclass(frozen=True)
class PreviousGraph:
    version: Version

    def array(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self.version.array(GRAPH + name).read(start, stop)

    def preparation(self) -> Preparation:
        arrays = {
            name: self.version.array(PROJECTOR + name).read()
            for name in ARRAYS
            if PROJECTOR + name in self.version.manifest.arrays
        }
        return Preparation.stored(arrays, self.version.manifest.settings.metric)

    def vectors(self, runner: Runner, nodes: Table, lists: Table) -> Table:
        """The stored eigenvectors as the column `vectors`, and `guesses` for the `new` nodes."""
        report = self.version.manifest.report
        if report.landmarks == report.distinct_rows and isinstance(self.version.location, Folder):
            vectors = nodes.like("stored")
            runner.map(self._take_landmarks_values, nodes.blocks, nodes=nodes, out=vectors)
        else:
            vectors = self._gather_rows_vectors(runner, nodes)
        runner.map(_guess_new_nodes, nodes.blocks, nodes=nodes, lists=lists, vectors=vectors)
        # No server reads these, and the solver can do with their memory.
        for spent in (GRAPH, "eigenvectors", "embedding"):
            self.version.location.uncache(spent)
        return vectors

    def _take_landmarks_values(self, block: int, nodes: Table, out: Table) -> None:
        """They are in the nodes' order, so a block reads only its own part."""
        values, origin = self.version.array(PROJECTOR + "values"), nodes.get(block, "origin")
        out.put(block, vectors=values.read_chunk(0).take(origin, axis=0, mode="clip"))

    def _gather_rows_vectors(self, runner: Runner, nodes: Table) -> Table:
        stored = self.version.array("eigenvectors")
        starts = [*range(0, stored.record.shape[0], stored.record.chunk_rows), stored.record.shape[0]]
        by_row, wanted = runner.scratch.table("stored", starts), nodes.like("wanted")
        runner.map(_load_vectors, by_row.blocks, stored=stored, out=by_row)
        runner.map(self._want_rows, nodes.blocks, nodes=nodes, out=wanted)
        vectors = gather(runner, by_row, "vectors", wanted, "row")
        by_row.drop()
        wanted.drop()
        return vectors

    def _want_rows(self, block: int, nodes: Table, out: Table) -> None:
        origin = np.maximum(nodes.get(block, "origin"), 0)
        out.put(block, row=self.version.array(GRAPH + "first_row").take(origin))

    def regions(self, first: int, last: int) -> KnownRegions:
        region_starts, cell_starts = self.array("region_starts")[first : last + 1], self.array("starts")
        hashes = self.array("hashes", *cell_starts[region_starts[[0, -1]]])
        return KnownRegions(region_starts, cell_starts, self.array("centres"), hashes)

    def renumber(self, runner: Runner, nodes: Table, region_cuts: list[int]) -> Table:
        """Today's node for each previous one; NO_NODE where its row is gone."""
        starts = self.array("starts")[self.array("region_starts")[region_cuts]]
        return todays_nodes(runner, nodes, starts)

    def lists(self, renumbered: Table) -> KnownLists:
        stored = self.version.array(GRAPH + "lists")
        return KnownLists(stored, stored.record.shape[1], renumbered, least_left=0.75, through=3)


def _load_vectors(block: int, stored: StoredArray, out: Table) -> None:
    out.put(block, vectors=stored.read_chunk(block))


def _guess_new_nodes(block: int, nodes: Table, lists: Table, vectors: Table) -> None:
    """The mean of each one's old neighbours, or else 0."""
    new = np.flatnonzero(nodes.get(block, "origin") < 0)
    near = nodes_in(lists.get(block, "lists")[new, :_GUESSED_FROM])
    is_old = nodes.take("origin", near.ravel()).reshape(near.shape) >= 0
    sums = np.zeros((len(new), vectors.get(block, "vectors", 0, 0).shape[1]), np.float32)
    for some in np.array_split(np.arange(len(new)), 1 + len(new) // _GUESSED_AT_ONCE):
        values = vectors.take("vectors", near[some].ravel()).reshape(*near[some].shape, sums.shape[1])
        sums[some] = np.einsum("ijk,ij->ik", values, is_old[some])
    vectors.put(block, new=new, guesses=sums / np.maximum(is_old.sum(axis=1, keepdims=True), 1))
