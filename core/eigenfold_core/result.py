"""What a projection returns, in process and over gRPC alike."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError

Matrix = Any  # rows as a NumPy array, or as a scipy CSR array without repeated entries


class RowStatus(IntEnum):
    """Why a row has no coordinates, if it has none."""

    OK = 0
    NOT_FINITE = 1  # it holds NaN or an infinity
    ZERO_VECTOR = 2  # it has no direction, which cosine, correlation and jaccard need


@dataclass(frozen=True)
class Projection:
    """Coordinates of new rows. A row that is not `ok` has NaN for coordinates and novelty."""

    coordinates: np.ndarray  # (rows, n_components) float32
    novelty: np.ndarray  # (rows,) float32; about 1% of ordinary rows exceed 1
    status: np.ndarray  # (rows,) uint8, values of RowStatus
    version: str
    clusters: np.ndarray | None = None  # (rows,) int32, -1 where not ok, if the model has clusters
    coverage: float = 1.0  # the share of the fit's named features that the rows had

    @property
    def is_novel(self) -> np.ndarray:
        return self.novelty > 1

    @property
    def ok(self) -> np.ndarray:
        return self.status == RowStatus.OK


def joined(parts: list[Projection]) -> Projection:
    """Consecutive answers of one version, as one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    coordinates, novelty, status = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("coordinates", "novelty", "status")
    )
    labels = [part.clusters for part in parts if part.clusters is not None]
    clusters = np.concatenate(labels) if labels else None
    return Projection(coordinates, novelty, status, first.version, clusters, first.coverage)


def is_sparse(data: Any) -> bool:
    return type(data) is not np.ndarray and hasattr(data, "tocsr")


def dense(rows: Matrix) -> np.ndarray:
    return rows.toarray() if is_sparse(rows) else rows


def as_matrix(data: Any) -> Matrix:
    """np.asarray, but for what it would misread: it drops a mask, and wraps a sparse matrix."""
    if type(data) is np.ndarray:
        return data
    if is_sparse(data):
        from scipy import sparse

        rows = sparse.csr_array(data.reshape(1, -1) if data.ndim == 1 else data)
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return rows
    if np.ma.is_masked(data):
        raise InputError("the rows have masked values; fill them or remove those rows")
    try:
        return np.asarray(data)
    except ValueError:
        raise InputError("the rows have different lengths; pass a (rows, features) matrix") from None


def as_rows(points: Any) -> Matrix:
    """A numeric matrix from one point, or from an array with a point along its first axis."""
    rows = as_matrix(points)
    if rows.dtype.kind not in "fiub":
        raise InputError(f"points of type {rows.dtype} cannot be projected; pass floats or integers")
    if rows.ndim == 0:
        raise InputError("a single number is not a point; pass one point or a (rows, features) matrix")
    if rows.ndim == 2:
        return rows
    return rows[None] if rows.ndim == 1 else rows.reshape(len(rows), math.prod(rows.shape[1:]))


def named_rows(points: Any) -> tuple[Matrix, list[str] | None]:
    """The rows, and their features' names if they come as AnnData or a pandas DataFrame or Series."""
    if type(points) is np.ndarray:
        return as_rows(points), None
    if hasattr(points, "var_names"):
        return as_rows(points.X[:]), [str(name) for name in points.var_names]
    if hasattr(points, "to_frame") and hasattr(points, "iloc"):
        points = points.to_frame().T.infer_objects()
    if hasattr(points, "select_dtypes"):
        numbers = points.select_dtypes(["number", "bool"], exclude="timedelta")
        is_plain = len(set(numbers.dtypes)) == 1 and isinstance(numbers.dtypes.iloc[0], np.dtype)
        values = numbers.to_numpy() if is_plain else numbers.to_numpy(float, na_value=np.nan)
        is_named = all(isinstance(name, str) for name in numbers.columns)
        return as_rows(values), list(numbers.columns) if is_named else None
    return as_rows(points), None


def check_width(width: int, n_features: int) -> None:
    if width != n_features:
        raise InputError(
            f"points have {width} features but the model was fitted on {n_features}; "
            "pass the same columns as in the fit"
        )
