"""A projection's three kernels, bound to arrays for one point.

Between two calls a server's caches go cold, and making those arrays would take a fifth of its own time.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.rows import align
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors.base import Placed
from eigenfold_core.projectors.search import LandmarkIndex


class BoundPoint:
    """For one thread at a time."""

    def __init__(
        self,
        prepare: Preparation,
        index: LandmarkIndex,
        arrays: Mapping[str, np.ndarray],
        factors: np.ndarray,
    ) -> None:
        self._point, prepared = (np.empty((1, prepare.width), np.float32) for _ in range(2))
        self._status, self._coordinates = (
            np.empty(1, np.uint8),
            np.empty((1, len(arrays["offset"])), np.float32),
        )
        self._prepare = prepare.bound(read_only(self._point), prepared, self._status)
        self._extend, self._found = index.bound(prepared, arrays["values"], factors=factors)
        affine = arrays["rotation"], arrays["offset"]
        self._align = partial(align, self._found.values, *affine, self._status, self._coordinates)

    def project(self, point: np.ndarray) -> Placed:
        self._point[0] = point
        self._prepare()
        self._extend()
        if self._align():
            return self._coordinates.tolist()[0], math.nan, self._status.item(), None
        return self._coordinates.tolist()[0], self._found.novelty.item(), 0, None
