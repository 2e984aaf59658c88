"""The two ways to find neighbours inside a block and the guests that overlap it."""

import threading
import warnings
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import EUCLIDEAN, HAMMING, JACCARD, MANHATTAN, improve_with_pairs
from eigenfold_core.kernels.lists import EMPTY, empty_lists, merge, nodes_in
from eigenfold_workers.graph.compare import Rows, compare, compare_with_all


class Builder(Protocol):
    """Probes are (row, cell) pairs, with the block's cells counted from 0."""

    def search_at_home(self, residents: Rows, probes: np.ndarray, cell_starts: np.ndarray) -> None:
        """Follow the probes that residents send to cells of their own block."""

    def search_with_guests(
        self, residents: Rows, guests: Rows, probes: np.ndarray, cell_starts: np.ndarray
    ) -> None:
        """Improve both parties' lists. It is called at least once, if need be with no guests."""


@dataclass(frozen=True)
class CellsBuilder:
    """Compares each row with every row of the cells that it probes."""

    form: int

    def search_at_home(self, residents: Rows, probes: np.ndarray, cell_starts: np.ndarray) -> None:
        compare(residents, probes, residents, cell_starts, self.form)

    def search_with_guests(
        self, residents: Rows, guests: Rows, probes: np.ndarray, cell_starts: np.ndarray
    ) -> None:
        compare(guests, probes, residents, cell_starts, self.form)


_METRICS = {EUCLIDEAN: "euclidean", MANHATTAN: "manhattan", HAMMING: "hamming", JACCARD: "jaccard"}
_ONE_AT_A_TIME = threading.Lock()  # pynndescent brings its own threads, which two callers may not share


@dataclass(frozen=True)
class DescentBuilder:
    """Runs pynndescent on the residents and their guests together."""

    form: int
    breadth: float  # of its lists, relative to ours
    threads: int
    seed: int

    def search_at_home(self, residents: Rows, probes: np.ndarray, cell_starts: np.ndarray) -> None:
        """The residents meet when the guests have come."""

    def search_with_guests(
        self, residents: Rows, guests: Rows, probes: np.ndarray, cell_starts: np.ndarray
    ) -> None:
        rows, nodes = (
            np.vstack([residents.values, guests.values]),
            np.concatenate([residents.nodes, guests.nodes]),
        )
        places = np.arange(len(rows))
        found = Rows(rows, places, empty_lists(len(rows), residents.lists.shape[1]))
        width = int(self.breadth * found.lists.shape[1]) + 1
        if len(rows) <= 4 * width:
            compare_with_all(found, found, np.array([0, len(rows)]), self.form)
        else:
            pairs = np.column_stack([places.repeat(width), self._descend(rows, width).ravel()]).astype(
                np.uint32
            )
            pairs = pairs[(pairs[:, 1] < len(rows)) & (pairs[:, 0] != pairs[:, 1])]  # no gaps, no self
            improve_with_pairs(read_only(rows), found.lists, pairs, read_only(rows), 0, self.form)
        filled = found.lists != EMPTY
        nodes_in(found.lists)[filled] = nodes[nodes_in(found.lists)[filled]]
        merge(residents.lists, places[: len(residents)], read_only(found.lists[: len(residents)]))
        merge(guests.lists, places[: len(guests)], read_only(found.lists[len(residents) :]))

    def _descend(self, rows: np.ndarray, width: int) -> np.ndarray:
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            import numba
            from pynndescent import NNDescent  # compiles on import

            warnings.filterwarnings("ignore", "Failed to correctly find")  # recall is measured
            index = NNDescent(
                rows,
                metric=_METRICS[self.form],
                n_neighbors=width,
                random_state=self.seed,
                n_jobs=min(self.threads, numba.config.NUMBA_NUM_THREADS),
            )
            return index.neighbor_graph[0]
