"""Setting up and taking down what a job runs on."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from eigenfold_core.location import Location
from eigenfold_core.settings import RunSettings
from eigenfold_workers.execution.budget import Budget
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

    def budget(self, least_task: int, shared: int = 0) -> Budget:
        """`shared` is what each process holds besides its tasks, in bytes."""
        if self._cluster:
            return self._cluster.budget(least_task, shared)
        return Budget.local(self._settings.memory, self._settings.workers, least_task, shared)

    def runner(
        self, budget: Budget, scratch: Location, output: Location, check_input: Callable[[], object]
    ) -> Runner:
        """Take the scratch location for this job alone, and start."""
        self.enter_context(scratch.held())
        if not self._cluster:
            return self.enter_context(closing(ThreadRunner(budget, Scratch(scratch, budget.kept_bytes))))
        from eigenfold_workers.execution.cluster import ClusterRunner

        self._cluster.check([scratch, output], check_input)
        return ClusterRunner(budget, Scratch(scratch), self._cluster)


def _has_active_client() -> bool:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_client().status == "running"
    return False
