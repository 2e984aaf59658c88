"""Running on a Dask cluster, whose workers share only the store and the scratch location."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import dask
import distributed

from eigenfold_core.errors import ResourceError
from eigenfold_core.location import Location
from eigenfold_workers.execution import preflight
from eigenfold_workers.execution.budget import RESERVED_BYTES, Budget, machine_memory, readable
from eigenfold_workers.execution.runner import Result, Runner, blas, log, release_free_memory
from eigenfold_workers.execution.scratch import Scratch

_USABLE_SHARE = 0.8  # Dask pauses a worker above this share of its memory limit


class Cluster:
    """A connection to a scheduler. Dask's own configuration gives TLS and the time-outs."""

    def __init__(self, address: str | None) -> None:
        self._owned = address is not None
        try:
            self.client = (
                distributed.Client(address, set_as_default=False) if address else distributed.get_client()
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ResourceError(
                f"cannot reach the Dask scheduler at {address} ({error}); check its address and TLS settings"
            ) from None
        self.patience = dask.utils.parse_timedelta(
            dask.config.get("eigenfold.no-workers-timeout", "5 minutes")
        )

    def workers(self) -> dict[str, Any]:
        return self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]

    def budget(self, least_task: int, shared: int) -> Budget:
        """What the smallest worker can give each of its threads."""
        since = time.monotonic()
        if not self.workers():
            log.info("waiting for a worker")
        while not (workers := self.workers().values()):
            self.check_patience(since)
            time.sleep(0.2)
        usable = [
            (w["memory_limit"] or machine_memory() // 2) * _USABLE_SHARE - RESERVED_BYTES - shared
            for w in workers
        ]
        threads = [w["nthreads"] for w in workers]
        task_bytes = int(min(size / count for size, count in zip(usable, threads, strict=True)))
        if task_bytes < least_task:
            needed = (least_task * max(threads) + RESERVED_BYTES + shared) / _USABLE_SHARE + 1e8
            raise ResourceError(
                f"a worker has too little memory; give each {readable(needed)}, or fewer threads"
            )
        return Budget(sum(threads), task_bytes, 0, int(min(usable)), is_cluster=True)

    def check(self, shared: list[Location], check_input: Callable[[], object]) -> None:
        """Refuse to start unless every worker has this code and sees the same input and locations."""
        code = preflight.code_digest()
        self._on_every_worker(preflight.importer(), code)
        self._on_every_worker(preflight.problem_in, check_input)
        for location in shared:
            token = f".probe-{secrets.token_hex(6)}"
            location.write(f"{token}/driver", b"")
            try:
                self._on_every_worker(preflight.problem_sharing, location, token)
            finally:
                location.clear(token)

    def check_patience(self, since: float) -> None:
        if time.monotonic() - since > self.patience:
            raise ResourceError(
                f"the cluster has had no workers for {self.patience:g} s; start some and run it again"
            )

    def close(self) -> None:
        if self._owned:
            self.client.close()

    def _on_every_worker(self, find_problem: Callable[..., str | None], *arguments: Any) -> None:
        for address, problem in self.client.run(find_problem, *arguments, on_error="return").items():
            if problem and not isinstance(problem, OSError):  # a worker that just left is no problem
                raise ResourceError(f"worker {address} {problem}")


class ClusterRunner(Runner):
    def __init__(self, budget: Budget, scratch: Scratch, cluster: Cluster) -> None:
        super().__init__(budget, scratch)
        self._cluster = cluster
        self._client = cluster.client

    def compute(self, delayed: list[Any]) -> None:
        self._finish(self._client.compute(delayed))

    def close(self) -> None:
        """Nothing to do: `_finish` leaves no task behind."""

    def _run(self, name: str, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        prefix = f"{name}-{secrets.token_hex(8)}"
        graph = {(prefix, number): (_on_worker, call) for number, call in enumerate(calls)}
        with _explained():
            return self._finish(self._client.get(graph, list(graph), sync=False))

    def _finish(self, futures: list[Any]) -> list[Any]:
        staffed = time.monotonic()
        try:
            with _explained():
                while True:
                    with suppress(TimeoutError):
                        distributed.wait(futures, timeout=2)
                        return self._client.gather(futures)
                    for future in futures:
                        if future.status == "error":
                            future.result()
                    if self._cluster.workers():
                        staffed = time.monotonic()
                    self._cluster.check_patience(staffed)
        finally:
            for future in futures:
                future.release()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        raise ResourceError(
            "workers keep dying during one task; check their logs and memory, then run the same command again"
        ) from None
    except (OSError, distributed.CancelledError, distributed.client.ClosedClientError) as error:
        raise ResourceError(
            f"lost the Dask scheduler ({error}); run the same command again to resume"
        ) from None


def _on_worker(call: Callable[[], Result]) -> Result:
    blas().limit(limits=1)
    try:
        return call()
    finally:
        release_free_memory()
