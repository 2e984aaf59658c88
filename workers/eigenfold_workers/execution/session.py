"""Setting up and taking down what a job runs on."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from eigenfold_core.errors import ResourceError
from eigenfold_core.location import Folder, Location
from eigenfold_core.settings import RunSettings
from eigenfold_workers.execution.budget import Budget, enough_memory, machine_memory, readable
from eigenfold_workers.execution.runner import Runner, ThreadRunner
from eigenfold_workers.execution.scratch import Scratch

if TYPE_CHECKING:
    from eigenfold_workers.execution.cluster import Cluster


class Session(ExitStack):
    """A budget first, so that a job can be planned or refused before anything is written."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__()
        self._settings = settings
        self._cluster: Cluster | None = None
        if settings.scheduler or _has_active_client():
            from eigenfold_workers.execution import cluster  # importing distributed is slow

            self._cluster = self.enter_context(closing(cluster.Cluster(settings.scheduler)))

    def budget(
        self, least_task: int, shared: int = 0, check: Callable[[Budget], object] = bool
    ) -> tuple[Budget, int]:
        """The budget, and the least memory that would do.

        `shared` is what each process holds besides its tasks, in bytes. `check` raises a budget's
        refusal where that is too small; the figure that comes out of here satisfies all of them.
        """
        limits, threads = self._cluster.capacity() if self._cluster else ([], [])

        def divide(memory: int) -> Budget:
            if self._cluster:
                raised = [max(limit, memory) if memory >= min(limits) else memory for limit in limits]
                budget = Budget.of_workers(raised, threads, least_task, shared)
            else:
                budget = Budget.local(memory, self._settings.workers, least_task, shared)
            check(budget)
            return budget

        if self._cluster:
            given = most = min(limits)
        else:
            most = min(self._settings.memory or machine_memory(), machine_memory())
            given = most if self._settings.memory else most // 2
        memory, refusal = enough_memory(divide, given)
        if refusal and memory > most:
            if not self._cluster and memory > machine_memory():
                raise ResourceError(f"this machine has {readable(machine_memory())}, and {refusal}")
            raise refusal
        return divide(memory), min(enough_memory(divide)[0], memory)

    def runner(
        self, budget: Budget, scratch: Location, output: Location, check_input: Callable[[], object]
    ) -> Runner:
        """Take the scratch location for this job alone, and start."""
        if self._cluster:
            self._cluster.check_code_and_input(check_input)
        self.enter_context(scratch.held())
        if not self._cluster:
            kept = Scratch(scratch, budget.kept_bytes, _is_within(scratch, output))
            return self.enter_context(closing(ThreadRunner(budget, kept)))
        from eigenfold_workers.execution.cluster import ClusterRunner

        self._cluster.check_sharing([scratch, output])
        return self.enter_context(closing(ClusterRunner(budget, Scratch(scratch), self._cluster)))


def _is_within(inner: Location, outer: Location) -> bool:
    if isinstance(inner, Folder) and isinstance(outer, Folder):
        return inner.path.resolve().is_relative_to(outer.path.resolve())
    return False


def _has_active_client() -> bool:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_client().status == "running"
    return False
