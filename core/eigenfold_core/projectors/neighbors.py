"""Projectors that place a row from its k nearest landmarks alone."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from eigenfold_core import local
from eigenfold_core.kernels.lists import nodes_in, squares_in
from eigenfold_core.manifest import NeighborRecord
from eigenfold_core.projectors.base import Projector
from eigenfold_core.projectors.search import LandmarkIndex


class NeighborProjector(Projector[NeighborRecord]):
    @cached_property
    def index(self) -> LandmarkIndex:
        return LandmarkIndex(self.record, self.arrays, self.prepare.metric)


class _FromNearest(NeighborProjector):
    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self.index.average(prepared, listed=self.record.n_neighbors)
        distances = np.sqrt(squares_in(found.nearest), dtype=np.float64)
        raw = self._place(prepared, nodes_in(found.nearest), distances)
        return raw, found.novelty

    @abstractmethod
    def _place(self, prepared: np.ndarray, near: np.ndarray, distances: np.ndarray) -> np.ndarray: ...


class BarycentricProjector(_FromNearest):
    """The weights that rebuild the row from its neighbours also give its coordinates from theirs."""

    def _place(self, prepared: np.ndarray, near: np.ndarray, distances: np.ndarray) -> np.ndarray:
        weights = local.barycentric_weights(prepared, self.arrays["rows"], near)
        return local.weighted_sums(weights, self.arrays["values"], near)


class GeodesicProjector(_FromNearest):
    """Isomap's own rule: the shortest way to each landmark through a neighbour, then triangulation."""

    def _place(self, prepared: np.ndarray, near: np.ndarray, distances: np.ndarray) -> np.ndarray:
        geodesics, coefficients = self.arrays["geodesics"], self.arrays["coefficients"]
        raw = np.empty((len(near), coefficients.shape[1]))
        for some in local.batches(len(near), near.shape[1] * len(geodesics)):
            ways = (geodesics[near[some]] + distances[some, :, None]).min(axis=1)
            raw[some] = ways**2 @ coefficients[:-1] + coefficients[-1]
        return raw


class MedianProjector(_FromNearest):
    """For pictures: the neighbours' median, weighted by 1 / d², so that no row lands between clusters."""

    def _place(self, prepared: np.ndarray, near: np.ndarray, distances: np.ndarray) -> np.ndarray:
        floored = np.maximum(distances, 1e-6 * distances[:, -1:] + 1e-30)
        patches = self.arrays["values"][near].astype(np.float64)
        return local.geometric_medians(patches, (floored[:, :1] / floored) ** 2)
