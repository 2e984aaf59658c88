"""Running one task per block on Dask: in this process's threads, or on a cluster."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import call
from typing import Any, TypeVar

import dask.threaded

from eigenfold_core.native import blas, release_free_memory
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.scratch import Scratch, Table

Result = TypeVar("Result")
log = logging.getLogger("eigenfold")


class Runner(ABC):
    """Tasks are idempotent functions that read and write tables and return something small."""

    def __init__(self, budget: Budget, scratch: Scratch) -> None:
        self.budget = budget
        self.scratch = scratch
        self.n_tasks = 0
        self._behind = ThreadPoolExecutor(1)
        self._unfinished: list[Future[None]] = []
        self._limits = blas().limit(limits=1)  # the tasks are the parallelism

    def map(self, task: Callable[..., Result], *each: Iterable[Any], **shared: Any) -> list[Result]:
        """task(*one of each, **shared) for all of them, in order, once all have finished."""
        calls = [partial(task, *arguments, **shared) for arguments in zip(*each, strict=True)]
        self.n_tasks += len(calls)
        return self._run(task.__name__.strip("_"), calls)

    def one(self, task: Callable[..., Result], *arguments: Any, **shared: Any) -> Result:
        return self.map(task, *([argument] for argument in arguments), **shared)[0]

    def made_durable(self, table: Table, join: str = "") -> Table:
        """The table, once it would outlive the process. A version may share the column `join` with it."""
        return self.scratch.write_out(table, join, lambda steps: steps and self.map(call, steps))

    def start(self, wait_for_disk: Callable[[], None]) -> None:
        """Run this on the driver, behind the tasks."""
        self._unfinished.append(self._behind.submit(wait_for_disk))

    def finish(self) -> None:
        """Wait for all that was started, and raise its first error."""
        for started in self._unfinished:
            started.result()
        self.scratch.settle()

    def close(self) -> None:
        """Stop what is still running."""
        self._limits.restore_original_limits()
        self.scratch.settle()

    @abstractmethod
    def compute(self, delayed: list[Any]) -> None:
        """Run tasks that hang on a graph of the caller's own."""

    @abstractmethod
    def _run(self, name: str, calls: Sequence[Callable[[], Result]]) -> list[Result]: ...


class ThreadRunner(Runner):
    def __init__(self, budget: Budget, scratch: Scratch) -> None:
        super().__init__(budget, scratch)
        self._pool = ThreadPoolExecutor(budget.slots, "eigenfold")
        if budget.is_tight:
            release_free_memory()

    def compute(self, delayed: list[Any]) -> None:
        dask.compute(*delayed, scheduler="threads", pool=self._pool)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        super().close()

    def _run(self, name: str, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        graph = {(name, number): (call,) for number, call in enumerate(calls)}
        results = [calls[0]()] if len(calls) == 1 else dask.threaded.get(graph, list(graph), pool=self._pool)
        self.scratch.settle()
        if self.budget.is_tight and len(calls) > 1:
            release_free_memory()
        return list(results)
