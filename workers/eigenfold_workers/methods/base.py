"""What a method is given, and what it returns."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import sparse

from eigenfold_core.errors import InputError
from eigenfold_core.manifest import ProjectorRecord
from eigenfold_core.settings import ModelSettings
from eigenfold_core.store import Version
from eigenfold_workers.draft import Draft
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Scan
from eigenfold_workers.solve.rounds import SPARE

__all__ = [
    "ALL_IDENTICAL",
    "SPARE",
    "Fitted",
    "Job",
    "Needs",
    "check_spread",
    "skewed_positive",
    "sparse_rows",
]

ALL_IDENTICAL = "all rows are identical, so there is nothing to embed; check the input"
_WIDEST = 1e32  # leaves coordinates a factor of a million to either end of float32's range


@dataclass(frozen=True)
class Job:
    runner: Runner
    journal: Journal
    scan: Scan
    settings: ModelSettings
    draft: Draft
    previous: Version | None  # a whole version fitted on much the same rows, which may seed stages


@dataclass(frozen=True)
class Needs:
    """What a method expects to use, from the input's shape alone."""

    least_task: int  # bytes
    scratch: int
    store: int
    core_seconds: float

    def __add__(self, other: "Needs") -> "Needs":
        """Of two steps, one after the other."""
        _, *totals = (ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True))
        return Needs(max(self.least_task, other.least_task), *totals)


class Fitted(BaseModel):
    """A method's result. Its projector's arrays are in the draft, all but the affine map."""

    vectors: Table  # vectors: (rows, raw) in input order
    factors: list[float]  # raw coordinates are the vectors times these
    eigenvalues: list[float]
    projector: ProjectorRecord
    report: dict[str, Any]  # fields of Report


def check_spread(deviation: float) -> None:
    """Of the widest coordinate."""
    if deviation <= 0:
        raise InputError(ALL_IDENTICAL)
    if not 1 / _WIDEST < deviation < _WIDEST:
        raise InputError(
            f"the rows' spread of {deviation:.0e} does not suit float32 coordinates; rescale them"
        )


def skewed_positive(vectors: np.ndarray) -> np.ndarray:
    """Each column with the sign that makes its third moment positive. A solver's own signs are arbitrary."""
    return vectors * np.where((vectors**3).sum(axis=0) < 0, -1, 1)


def sparse_rows(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """The matrix whose row i has values[i] in columns[i]. It may share their memory."""
    indptr = np.arange(0, columns.size + 1, columns.shape[1])
    return sparse.csr_array((values.ravel(), columns.ravel(), indptr), (len(columns), width))
