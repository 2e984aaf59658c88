"""The search for the landmarks around a row, which every projector of a graph method starts with."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigenfold_core.kernels.beam import Landmarks
from eigenfold_core.kernels.codes import encode
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.extend import extend
from eigenfold_core.manifest import CodeRecord, NeighborRecord
from eigenfold_core.metrics import form_of
from eigenfold_core.settings import Metric

_NONE_LEFT_OUT, _NO_FACTORS = np.empty(0, np.int64), np.empty(0)
_NO_NODES, _NO_SHARES = np.empty((0, 0), np.int64), np.empty((0, 0), np.float64)
_NO_KEYS = np.empty((0, 0), np.uint64)
_NO_CODES: dict[str, np.ndarray] = {
    "coded_rows": np.empty((0, 0), np.uint8),
    "code_grid": np.empty((2, 0), np.float32),
    "code_sizes": np.empty((0, 2), np.float32),
}


class Averages(NamedTuple):
    values: np.ndarray  # (rows, columns) float64
    novelty: np.ndarray  # (rows,) float32
    chosen: np.ndarray  # (rows, recorded) landmarks, if asked for
    shares: np.ndarray  # their weights, not normalised; 0 where there is none
    exponents: np.ndarray  # each weight has the factor exp(-exponent)
    nearest: np.ndarray  # (rows, listed) neighbour lists, if asked for


class LandmarkIndex:
    """Finds and weighs the landmarks around a row, by the same edge rule as the fit."""

    def __init__(self, record: NeighborRecord, arrays: Mapping[str, np.ndarray], metric: Metric) -> None:
        # Codes stored without sizes are on another grid; the search does without them.
        codes = record.codes if "code_sizes" in arrays else CodeRecord()
        arrays = {**_NO_CODES, **arrays}
        arrays |= _coded_centres(arrays, codes.unit)
        self.landmarks = Landmarks(*(read_only(arrays[name]) for name in Landmarks._fields))
        coded = codes.unit, codes.margin, codes.coded_from
        search = record.beam, form_of(metric), record.doubtful
        weighing = record.novelty_threshold, record.n_neighbors, record.bandwidth, record.mutual
        self._rule: tuple[Any, ...] = *weighing, *search, *coded
        self._spare_marks: list[np.ndarray] = []  # clearing new ones would be a fifth of one row's search

    def average(
        self,
        prepared: np.ndarray,
        values: np.ndarray | None = None,
        left_out: np.ndarray = _NONE_LEFT_OUT,
        recorded: int = 0,
        listed: int = 0,
        factors: np.ndarray = _NO_FACTORS,
    ) -> Averages:
        """Average `values`, one row per landmark, around each prepared row. At most k + 3 can be `listed`."""
        values = np.empty((len(self.landmarks.rows), 0), np.float32) if values is None else values
        found = _unfilled(len(prepared), values.shape[1], recorded, listed)
        try:
            marks = self._spare_marks.pop()
        except IndexError:
            marks = self._new_marks()
        self._step(prepared, left_out, values, factors, marks, *found)()
        self._spare_marks.append(marks)
        return found

    def bound(
        self, prepared: np.ndarray, values: np.ndarray, factors: np.ndarray
    ) -> tuple[Callable[[], None], Averages]:
        """`average` as a step that may be repeated, and the arrays that it fills."""
        found = _unfilled(len(prepared), values.shape[1], 0, 0)
        return self._step(prepared, _NONE_LEFT_OUT, values, factors, self._new_marks(), *found), found

    def _step(
        self,
        rows: np.ndarray,
        left_out: np.ndarray,
        values: np.ndarray,
        factors: np.ndarray,
        *out: np.ndarray,
    ) -> Callable[[], None]:
        given: tuple[Any, ...] = read_only(rows), left_out, self.landmarks, read_only(values), factors
        return partial(extend, *given, *self._rule, *out)

    def _new_marks(self) -> np.ndarray:
        return np.zeros(len(self.landmarks.rows), np.uint8)


def _unfilled(count: int, columns: int, recorded: int, listed: int) -> Averages:
    return Averages(
        np.empty((count, columns)),
        np.empty(count, np.float32),
        np.zeros((count, recorded), np.int64) if recorded else _NO_NODES,
        np.zeros((count, recorded)) if recorded else _NO_SHARES,
        np.zeros((count, recorded)) if recorded else _NO_SHARES,
        np.empty((count, listed), np.uint64) if listed else _NO_KEYS,
    )


def _coded_centres(arrays: Mapping[str, np.ndarray], unit: float) -> dict[str, np.ndarray]:
    count = len(arrays["regions"]) + len(arrays["centres"]) if unit else 0
    codes, sizes = (
        np.zeros((count, arrays["coded_rows"].shape[1]), np.uint8),
        np.zeros((count, 2), np.float32),
    )
    if unit:
        centres = np.vstack([arrays["regions"], arrays["centres"]])
        encode(read_only(centres), read_only(arrays["code_grid"]), unit, codes, sizes)
    return {"coded_centres": codes, "centre_sizes": sizes}
