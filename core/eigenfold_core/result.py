"""What a projection returns, in process and over gRPC alike."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from eigenfold_core.errors import InputError


class RowStatus(IntEnum):
    """Why a row has no coordinates, if it has none."""

    OK = 0
    NOT_FINITE = 1  # it holds NaN or an infinity
    ZERO_VECTOR = 2  # it has no direction, which the cosine metric needs


@dataclass(frozen=True)
class Projection:
    """Coordinates of new rows. A row that is not `ok` has NaN for coordinates and novelty."""

    coordinates: np.ndarray  # (rows, n_components) float32
    novelty: np.ndarray  # (rows,) float32; about 1% of ordinary rows exceed 1
    status: np.ndarray  # (rows,) uint8, values of RowStatus
    version: str

    @property
    def is_novel(self) -> np.ndarray:
        return self.novelty > 1

    @property
    def ok(self) -> np.ndarray:
        return self.status == RowStatus.OK


def as_rows(points: ArrayLike) -> np.ndarray:
    """A two-dimensional numeric array from a matrix or from one point."""
    try:
        rows = np.asarray(points)
    except ValueError:
        raise InputError("the points have different lengths; pass rows of one width") from None
    if rows.dtype.kind not in "fiub":
        raise InputError(f"points of type {rows.dtype} cannot be projected; pass floats or integers")
    if rows.ndim not in (1, 2):
        raise InputError(f"points have shape {rows.shape}; pass one point or a (rows, features) matrix")
    return np.atleast_2d(rows)


def check_width(width: int, n_features: int) -> None:
    if width != n_features:
        raise InputError(
            f"points have {width} features but the model was fitted on {n_features}; "
            "pass the same columns as in the fit"
        )
