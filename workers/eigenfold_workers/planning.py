"""What a fit will need, known before any work, so that one that cannot finish is refused at once."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from eigenfold_core.errors import InputError, ResourceError
from eigenfold_core.location import Folder, Location
from eigenfold_core.settings import ModelSettings
from eigenfold_workers import principal
from eigenfold_workers.execution.budget import Budget, readable
from eigenfold_workers.execution.session import Session
from eigenfold_workers.inputs import Source
from eigenfold_workers.methods import method_for, pca
from eigenfold_workers.methods.base import Needs
from eigenfold_workers.preparing import prepared_width

_MOST_MADE_DENSE = 2_000_000_000  # bytes of a sparse input that a graph method may write out in full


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
    method, n_rows = method_for(settings), source.n_rows
    shape = n_rows, prepared_width(n_rows, source.n_features, settings)
    needs = method.needs(*shape, settings)
    if settings.pca:
        encoded = source.n_features * (2 if settings.metric == "periodic" else 1)
        held = principal.bytes_needed(encoded, settings.pca)
        seconds = principal.core_seconds(n_rows, encoded, settings.pca)
        needs += Needs(held, held // 5, 8 * encoded * settings.pca, seconds)
    elif source.is_sparse and method is not pca and (dense := 4 * math.prod(shape)) > _MOST_MADE_DENSE:
        raise InputError(
            f"these sparse rows would take {readable(dense)} made dense; reduce them with --pca 50"
        )

    def check(budget: Budget) -> None:
        source.check_budget(budget)
        method.landmarks(*shape, settings, budget)

    budget, least_memory = session.budget(needs.least_task, check=check)
    plan = Plan(
        n_rows,
        source.n_features,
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
