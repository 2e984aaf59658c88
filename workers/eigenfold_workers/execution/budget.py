"""How memory is divided: the interpreter, arrays kept between tasks, and the tasks that run at once."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

from eigenfold_core.errors import ResourceError

RESERVED_BYTES = 450_000_000  # a process with its libraries, numba's compiler and the driver's tables
_KEPT_SHARE = 0.3
_WORKER_SHARE = 0.8  # Dask pauses a worker above this share of its memory limit
_SMALLEST_TASK = 64_000_000
_STEP = 100_000_000  # figures are rounded up to this


class TooLittleMemoryError(ResourceError):
    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


@dataclass(frozen=True)
class Budget:
    slots: int  # tasks that run at once
    task_bytes: int  # the most that each may hold
    kept_bytes: int  # for arrays that stay in memory between tasks
    lone_task_bytes: int  # the most that a task may hold while no other runs in its process
    is_cluster: bool = False
    threads: int = 1  # the most tasks that one process would run at once, given the memory
    shared: int = 0  # what each process holds besides its tasks
    memory: int = 0  # what was divided: the local budget, or the limit of the smallest worker

    @classmethod
    def local(cls, memory: int, workers: int | None, least_task: int, shared: int = 0) -> "Budget":
        """Share `memory` among threads, using fewer of them if each would otherwise get too little."""
        least_task, threads = max(least_task, _SMALLEST_TASK), workers or CPU_COUNT
        usable = memory - RESERVED_BYTES - shared
        for_tasks = int(usable * (1 - _KEPT_SHARE))
        slots = max(1, min(threads, for_tasks // least_task))
        budget = cls(slots, for_tasks // slots, usable - for_tasks, for_tasks, False, threads, shared, memory)
        if for_tasks < least_task:
            raise budget.refusal("this job", least_task)
        return budget

    @classmethod
    def of_workers(cls, limits: list[int], threads: list[int], least_task: int, shared: int) -> "Budget":
        """What the poorest worker can give each of its threads."""
        least_task = max(least_task, _SMALLEST_TASK)
        usable = [int(limit * _WORKER_SHARE) - RESERVED_BYTES - shared for limit in limits]
        task_bytes = min(size // count for size, count in zip(usable, threads, strict=True))
        budget = cls(sum(threads), task_bytes, 0, min(usable), True, max(threads), shared, min(limits))
        if task_bytes < least_task:
            raise budget.refusal("this job", least_task * budget.threads)
        return budget

    @property
    def is_tight(self) -> bool:
        return self.task_bytes < 1_000_000_000

    def rows_within(self, row_bytes: float) -> int:
        """How many rows of this cost a task may hold."""
        return max(1, int(self.task_bytes / row_bytes))

    def refusal(self, what: str, at_once: int, remedy: str = "") -> TooLittleMemoryError:
        """The error for work whose tasks in one process must hold `at_once` bytes together."""
        at_once, fixed = max(at_once, _SMALLEST_TASK), RESERVED_BYTES + self.shared
        exact = (fixed + at_once) / _WORKER_SHARE if self.is_cluster else fixed + at_once / (1 - _KEPT_SHARE)
        needed = math.ceil((exact + 16) / _STEP) * _STEP
        how = " per worker; raise their --memory-limit" if self.is_cluster else "; raise --memory"
        return TooLittleMemoryError(
            f"{what} needs {readable(needed)} of memory{how}{f', or {remedy}' if remedy else ''}", needed
        )


def enough_memory(
    attempt: Callable[[int], object], memory: int = 0
) -> tuple[int, TooLittleMemoryError | None]:
    """The first figure from `memory` up that `attempt` accepts, and the refusal that led to it."""
    refusal = None
    while True:
        try:
            attempt(memory)
        except TooLittleMemoryError as error:
            if error.needed <= memory:
                raise
            memory, refusal = error.needed, error
        else:
            return memory, refusal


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
    """A size as `--memory` accepts it, rounded up."""
    unit, name = next((unit for unit in ((10**12, "TB"), (10**9, "GB")) if size >= unit[0]), (10**6, "MB"))
    return f"{math.ceil(10 * size / unit) / 10:g}{name}"
