"""The one projection that Python, the command line and the server all call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from eigenfold_core.preparation import Preparation
from eigenfold_core.result import Projection, as_rows, check_width
from eigenfold_core.settings import Metric

_STEP_VALUES = 1 << 22  # input values handled at once, which bounds the temporaries


class Projector(ABC):
    """prepare -> raw coordinates -> affine map. It is immutable, so threads may share it.

    Every projector has the arrays `shift`, `scale`, `rotation` (raw x components) and `offset`.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], metric: Metric, version: str) -> None:
        self.arrays = arrays
        self.version = version
        self.prepare = Preparation.stored(arrays, metric)
        self.n_features = len(arrays["shift"])
        self.n_components = len(arrays["offset"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def project(self, points: ArrayLike) -> Projection:
        """Coordinates for a matrix of rows or one point. A row's answer does not depend on the others."""
        rows = as_rows(points)
        check_width(rows.shape[1], self.n_features)
        step = max(1, _STEP_VALUES // self.n_features)
        if len(rows) <= step:
            return Projection(*self._project(rows), self.version)
        steps = [self._project(rows[start : start + step]) for start in range(0, len(rows), step)]
        coordinates, novelty, status = map(np.concatenate, zip(*steps, strict=True))
        return Projection(coordinates, novelty, status, self.version)

    def warm(self) -> None:
        """Load the compiled code that float32 queries need, so that the first one is quick."""
        self.project(np.ones((2, self.n_features), np.float32))

    @abstractmethod
    def extend(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Raw coordinates (float64) and novelty (float32) of prepared rows."""

    def _project(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        prepared, status = self.prepare(rows)
        raw, novelty = self.extend(prepared)
        coordinates = (raw @ self.arrays["rotation"] + self.arrays["offset"]).astype(np.float32)
        if np.count_nonzero(status):
            coordinates[status != 0] = novelty[status != 0] = np.nan
        return coordinates, novelty, status
