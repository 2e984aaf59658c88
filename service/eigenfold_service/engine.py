"""Runs projections within the server's limits."""

import asyncio
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from grpc import StatusCode

from eigenfold_core.errors import InputError
from eigenfold_core.result import Projection, check_width
from eigenfold_service import logs, wire
from eigenfold_service.catalog import Catalog, Model
from eigenfold_service.errors import PastLimitError, ServiceError
from eigenfold_service.metrics import Counters
from eigenfold_service.settings import ServerSettings
from eigenfold_service.v1 import embedder_pb2 as pb

INLINE_ROWS = 4  # so few take less time than handing them to a thread
_SLICE_ROWS = (64, 1024)  # enough to be worth a thread; few enough that a cancelled call stops soon


class Engine:
    def __init__(self, catalog: Catalog, settings: ServerSettings, counters: Counters) -> None:
        self.catalog, self.settings, self.counters = catalog, settings, counters
        self._n_threads = settings.threads or _cores()
        self._threads = ThreadPoolExecutor(self._n_threads, "eigenfold-project")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Hold one of the places for requests that cannot be answered at once, or refuse."""
        if self.counters.queued >= self.settings.max_queue:
            raise ServiceError("the server is overloaded; try again later", StatusCode.RESOURCE_EXHAUSTED)
        self.counters.queued += 1
        try:
            yield
        finally:
            self.counters.queued -= 1

    async def model(self, version: str) -> Model:
        if model := self.catalog.loaded(version):
            return model
        with self.place_in_queue():
            return await self.catalog.fetch(version)

    def checked_rows(self, message: pb.Rows, model: Model) -> np.ndarray:
        rows = wire.unpack_rows(message)
        check_width(rows.shape[1], model.projector.n_features)
        if len(rows) > self.settings.max_rows:
            raise PastLimitError(
                f"{len(rows)} rows are too many; send at most {self.settings.max_rows} a request"
            )
        return rows

    async def project(self, rows: np.ndarray, model: Model) -> Projection:
        """Share the rows among the threads. Cancelling drops the slices that have not started."""
        project = model.projector.project
        if len(rows) <= INLINE_ROWS:
            result = project(rows)
        else:
            size = min(max(math.ceil(len(rows) / self._n_threads), _SLICE_ROWS[0]), _SLICE_ROWS[1])
            run = asyncio.get_running_loop().run_in_executor
            slices = [run(self._threads, project, rows[at : at + size]) for at in range(0, len(rows), size)]
            result = wire.joined(await asyncio.gather(*slices))
        novel, invalid = np.count_nonzero(result.is_novel), np.count_nonzero(result.status)
        self.counters.count_rows(len(rows), int(novel), int(invalid))
        return result


def status_of(error: Exception, method: str) -> tuple[StatusCode, str]:
    """What a client is told. The text of an unexpected error goes to the log alone."""
    if isinstance(error, ServiceError):
        return error.code, str(error)
    if isinstance(error, InputError):
        return StatusCode.INVALID_ARGUMENT, str(error)
    logs.bug("request failed", error, method=method)
    return StatusCode.INTERNAL, "internal error; the server's log has the cause"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
