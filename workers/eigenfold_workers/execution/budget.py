"""How memory is divided: the interpreter, arrays kept between tasks, and the tasks that run at once."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

from eigenfold_core.errors import ResourceError

RESERVED_BYTES = 450_000_000  # a process with its libraries, numba's compiler and the driver's tables
_KEPT_SHARE = 0.3
_SMALLEST_TASK = 64_000_000


@dataclass(frozen=True)
class Budget:
    slots: int  # tasks that run at once
    task_bytes: int  # the most that each may hold
    kept_bytes: int  # for arrays that stay in memory between tasks
    lone_task_bytes: int  # the most that a task may hold while no other runs
    is_cluster: bool = False

    @classmethod
    def local(cls, memory: int | None, workers: int | None, least_task: int, shared: int = 0) -> "Budget":
        """Share `memory` among threads, using fewer of them if each would otherwise get too little."""
        least_task = max(least_task, _SMALLEST_TASK)
        needed = needed_memory(least_task, shared)
        available = machine_memory()
        total = memory or min(max(available // 2, needed), available)
        if total < needed:
            raise ResourceError(
                f"{readable(total)} of memory is too little for this job; it needs {readable(needed)} or more"
            )
        usable = min(total, available) - RESERVED_BYTES - shared
        for_tasks = int(usable * (1 - _KEPT_SHARE))
        slots = max(1, min(workers or CPU_COUNT, for_tasks // least_task))
        return cls(slots, for_tasks // slots, usable - for_tasks, for_tasks)

    @property
    def is_tight(self) -> bool:
        return self.task_bytes < 1_000_000_000

    def rows_within(self, row_bytes: float) -> int:
        """How many rows of this cost a task may hold."""
        return max(1, int(self.task_bytes / row_bytes))

    def refusal(self, what: str, lone_task_bytes: int, remedy: str) -> ResourceError:
        where = "of memory per worker" if self.is_cluster else "of memory"
        return ResourceError(
            f"{what} needs {readable(needed_memory(lone_task_bytes))} {where}; give it that, or {remedy}"
        )


def needed_memory(task_bytes: int, shared: int = 0) -> int:
    """The smallest budget in which one task may hold `task_bytes`, rounded up to 100 MB."""
    return (
        math.ceil((RESERVED_BYTES + shared + max(task_bytes, _SMALLEST_TASK) / (1 - _KEPT_SHARE) + 1) / 1e8)
        * 10**8
    )


def machine_memory(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or less where this process's cgroup or one above it has a limit."""
    limits = [psutil.virtual_memory().total]
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int((root / controllers / folder / name).read_text()))
    return min(limits)


def readable(size: float) -> str:
    """A size as `--memory` accepts it."""
    unit, name = next((unit for unit in ((1e12, "TB"), (1e9, "GB")) if size >= unit[0]), (1e6, "MB"))
    return f"{round(size / unit, 1):g}{name}"
