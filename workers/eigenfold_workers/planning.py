"""What a fit will need, known before any work, so that one that cannot finish is refused at once."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from eigenfold_core.errors import ResourceError
from eigenfold_core.location import Folder, Location
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget, readable
from eigenfold_workers.execution.session import Session
from eigenfold_workers.inputs import Source
from eigenfold_workers.methods import METHODS


@dataclass(frozen=True)
class Plan:
    rows: int
    features: int
    landmarks: int | None
    tasks_at_once: int
    memory_bytes: int  # the budget: of this machine, or of each worker of a cluster
    least_memory_bytes: int
    scratch_bytes: int
    store_bytes: int
    seconds: float  # rough: it depends on the data's intrinsic dimension and on the machine


def make_plan(session: Session, source: Source, settings: ModelSettings) -> tuple[Plan, Budget]:
    method, shape = METHODS[settings.method], (source.n_rows, source.n_features)
    needs = method.needs(*shape, settings)

    def check(budget: Budget) -> None:
        source.check_budget(budget)
        method.landmarks(*shape, settings, budget)

    budget, least_memory = session.budget(needs.least_task, check=check)
    plan = Plan(
        *shape,
        landmarks=method.landmarks(*shape, settings, budget),
        tasks_at_once=budget.slots,
        memory_bytes=budget.memory,
        least_memory_bytes=least_memory,
        scratch_bytes=needs.scratch + source.staged_bytes(budget),
        store_bytes=needs.store,
        seconds=needs.core_seconds / budget.slots,
    )
    return plan, budget


def check_disks(plan: Plan, store: Location, scratch: Location) -> None:
    """What a killed fit left in scratch counts as free, since it is reused or deleted."""
    disks: dict[int, tuple[Folder, int]] = {}
    for location, size in ((store, plan.store_bytes), (scratch, plan.scratch_bytes)):
        if isinstance(location, Folder):
            size -= sum(location.sizes().values()) if location is scratch else 0
            folder, before = disks.get(device := _existing(location.path).stat().st_dev, (location, 0))
            disks[device] = folder, before + size
    for folder, size in disks.values():
        if size > (free := shutil.disk_usage(_existing(folder.path)).free):
            raise ResourceError(
                f"the fit needs {readable(size)} on the disk of {folder}, which has {readable(free)} free; "
                "free some space, or put scratch on another disk"
            )


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
