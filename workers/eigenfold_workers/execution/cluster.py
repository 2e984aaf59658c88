"""Running on a Dask cluster, whose workers share only the store and the scratch location."""

import asyncio
import concurrent.futures
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import dask
import distributed

from eigenfold_core.errors import ResourceError, StoreError
from eigenfold_core.location import Location
from eigenfold_core.native import blas, release_free_memory
from eigenfold_workers.execution import preflight
from eigenfold_workers.execution.budget import Budget, machine_memory
from eigenfold_workers.execution.runner import Result, Runner, log
from eigenfold_workers.execution.scratch import Scratch

_LOOK_SECONDS = 1  # between looks at whether the cluster still has workers


class Cluster:
    """A connection to a scheduler. Dask's own configuration gives TLS and the time-outs."""

    def __init__(self, address: str | None) -> None:
        self._owned = address is not None
        try:
            self.client = (
                distributed.Client(address, set_as_default=False) if address else distributed.get_client()
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ResourceError(
                f"cannot reach the Dask scheduler at {address} ({cause}); check its address and TLS settings"
            ) from None
        self._patience = dask.utils.parse_timedelta(
            dask.config.get("eigenfold.no-workers-timeout", "5 minutes")
        )

    def workers(self) -> dict[str, Any]:
        with self.connected():
            return self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]

    def capacity(self) -> tuple[list[int], list[int]]:
        """Each worker's memory limit and threads, once there is a worker."""
        since = time.monotonic()
        if not self.workers():
            log.info("waiting for a worker")
        while not (workers := self.workers().values()):
            self.check_patience(since)
            time.sleep(0.2)
        return [w["memory_limit"] or machine_memory() // 2 for w in workers], [w["nthreads"] for w in workers]

    def check_code_and_input(self, check_input: Callable[[], object]) -> None:
        code = preflight.code_digest()
        self._on_every_worker(preflight.importer(), code)
        with self.connected():  # the scheduler unpickles every task
            if problem := self.client.run_on_scheduler(preflight.importer(), code):
                raise ResourceError(f"the scheduler {problem}")
        self._on_every_worker(preflight.problem_in, check_input)

    def check_sharing(self, locations: list[Location]) -> None:
        for location in locations:
            token = f".probe-{secrets.token_hex(6)}"
            location.write(f"{token}/driver", b"")
            try:
                self._on_every_worker(preflight.problem_sharing, location, token)
            finally:
                with suppress(StoreError):
                    location.clear(token)

    def check_patience(self, since: float) -> None:
        if time.monotonic() - since > self._patience:
            raise ResourceError(
                f"the cluster has had no workers for {self._patience:g} s; start some and run it again"
            )

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Explain the loss of the scheduler, which Dask reports in many ways."""
        try:
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(
                error, OSError | distributed.CancelledError
            ):
                raise
            raise ResourceError("lost the Dask scheduler; run the same command again to resume") from error

    def close(self) -> None:
        if self._owned:
            self.client.close()

    def _on_every_worker(self, find_problem: Callable[..., str | None], *arguments: Any) -> None:
        with self.connected():
            found = self.client.run(find_problem, *arguments, on_error="return")
        for address, problem in found.items():
            if problem and not isinstance(problem, OSError):  # a worker that just left is no problem
                raise ResourceError(f"worker {address} {problem}")


class ClusterRunner(Runner):
    def __init__(self, budget: Budget, scratch: Scratch, cluster: Cluster) -> None:
        super().__init__(budget, scratch)
        self._cluster = cluster
        self._client = cluster.client

    def compute(self, delayed: list[Any]) -> None:
        self._finish(lambda: self._client.compute(delayed))

    def _run(self, name: str, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        prefix, code = f"{name}-{secrets.token_hex(8)}", preflight.code_digest()
        graph = {(prefix, number): (_on_worker, call, code) for number, call in enumerate(calls)}
        results = self._finish(lambda: self._client.get(graph, list(graph), sync=False)) if calls else []
        self.scratch.settle()
        return results

    def _finish(self, submit: Callable[[], list[Any]]) -> list[Any]:
        """The tasks' results, or the first error. Dask alone would wait for ever for a worker."""
        staffed = time.monotonic()
        with self._cluster.connected():
            futures = submit()
            loop: Any = self._client.loop
            results = asyncio.run_coroutine_threadsafe(
                self._client.gather(futures, asynchronous=True), loop.asyncio_loop
            )
        try:
            while not concurrent.futures.wait([results], _LOOK_SECONDS).done:
                if self._cluster.workers():
                    staffed = time.monotonic()
                self._cluster.check_patience(staffed)
            if any(future.status == "error" for future in futures):
                return results.result()  # raises the task's own error
            with self._cluster.connected():
                return results.result()
        except distributed.KilledWorker:
            raise ResourceError(
                "workers keep dying during one task; check their logs and memory, then run it again"
            ) from None
        finally:
            results.cancel()
            for future in futures:
                future.release()


def _on_worker(call: Callable[[], Result], code: str) -> Result:
    if preflight.code_digest() != code:  # it joined after the checks, as in a rolling upgrade
        raise ResourceError(f"worker {distributed.get_worker().address} {preflight.OTHER_CODE}")
    blas().limit(limits=1)
    try:
        return call()
    finally:
        release_free_memory()
