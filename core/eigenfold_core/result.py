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


def as_dense(data: ArrayLike) -> np.ndarray:
    """np.asarray, but refusing what it would misread: it drops a mask, and wraps a sparse matrix."""
    if type(data) is np.ndarray:
        return data
    if hasattr(data, "tocsr"):
        raise InputError("the rows are a sparse matrix; pass dense rows, such as their principal components")
    if np.ma.is_masked(data):
        raise InputError("the rows have masked values; fill them or remove those rows")
    try:
        return np.asarray(data)
    except ValueError:
        raise InputError("the rows have different lengths; pass a (rows, features) matrix") from None


def as_rows(points: ArrayLike) -> np.ndarray:
    """A two-dimensional numeric array from a matrix or from one point."""
    rows = as_dense(points)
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
