"""What a method is given, and what it returns."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from eigenfold_core.manifest import ProjectorRecord
from eigenfold_core.settings import ModelSettings
from eigenfold_core.store import Version
from eigenfold_workers.draft import Draft
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Scan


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


class Fitted(BaseModel):
    """A method's result. Its projector's arrays are in the draft, all but the affine map."""

    vectors: Table  # vectors: (rows, raw) in input order
    factors: list[float]  # raw coordinates are the vectors times these
    eigenvalues: list[float]
    projector: ProjectorRecord
    report: dict[str, Any]  # fields of Report
