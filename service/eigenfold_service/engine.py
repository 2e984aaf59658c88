"""Finds models and runs projections, within the server's limits."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TypeVar

import numpy as np
from grpc import ServicerContext, StatusCode

from eigenfold_core.projectors import Projector
from eigenfold_core.result import Matrix, Projection, is_sparse, joined
from eigenfold_service import wire
from eigenfold_service.catalog import Catalog
from eigenfold_service.errors import PastLimitError, ServiceError
from eigenfold_service.loader import Model
from eigenfold_service.metrics import Counters
from eigenfold_service.settings import ServerSettings
from eigenfold_service.v1 import embedder_pb2 as pb

T = TypeVar("T")

INLINE_ROWS = 8  # so few are not worth handing to another thread
_SLICE_ROWS = (64, 8192)  # enough to be worth a thread; few enough that a cancelled call stops soon


class Engine:
    def __init__(self, catalog: Catalog, settings: ServerSettings, counters: Counters) -> None:
        self.catalog, self.settings, self.counters = catalog, settings, counters
        self._n_threads = settings.threads or _cores()
        self._threads = ThreadPoolExecutor(self._n_threads, "eigenfold-project")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def place_in_queue(self) -> AbstractContextManager[None]:
        """One of the places for requests that cannot be answered at once."""
        return self.counters.place("queued", self.settings.max_queue, "the server is overloaded")

    def model(self, version: str, call: ServicerContext | None = None) -> Model:
        if model := self.catalog.loaded(version):
            return model
        if self.catalog.current is None:
            raise ServiceError("the server is still loading its model; try again", StatusCode.UNAVAILABLE)
        # The load, and its place, outlast a caller who gives up: else no retry would find it done.
        place = ExitStack()
        place.enter_context(self.place_in_queue())

        def fetch() -> Model:
            with place:
                return self.catalog.fetch(version)

        return _results([in_background(fetch)], call)[0]

    def asked(
        self, request: pb.ProjectBatchRequest | pb.ProjectStreamRequest, call: ServicerContext | None = None
    ) -> tuple[Projector, Matrix]:
        """The projector for a request's version, names and time, and its rows."""
        model, message = self.model(request.version, call), wire.rows_in(request)
        rows = self.checked_rows(message)
        projector = model.projector.asked(message.names, request.t if request.HasField("t") else None)
        projector.check_width(rows.shape[1])
        if is_sparse(rows) and rows.shape[0] > (most := self.most_sparse_rows(projector)):
            raise PastLimitError(f"{rows.shape[0]} sparse rows are too many; send at most {most} a request")
        return projector, rows

    def most_sparse_rows(self, projector: Projector) -> int:
        """As many as would fill a message once they are dense, since the work goes by that size."""
        prepare = projector.prepare
        width = prepare.width if prepare.reduces_sparse_rows else projector.n_features
        return max(1, min(self.settings.max_rows, self.settings.max_message // (4 * width)))

    def checked_rows(self, message: pb.Rows | pb.SparseRows) -> Matrix:
        rows, most = wire.unpack_rows(message), self.settings.max_rows
        if rows.shape[0] > most:
            raise PastLimitError(f"{rows.shape[0]} rows are too many; send at most {most} a request")
        return rows

    def project(self, rows: Matrix, projector: Projector, call: ServicerContext | None = None) -> Projection:
        """Share the rows among the threads. Slices that have not started are dropped if `call` ends."""
        project, count = projector.project, rows.shape[0]
        if count <= INLINE_ROWS:
            result = project(rows)
        else:
            # Rows of one slice share what is in the cache, so a busy server cuts as little as it can.
            threads = 1 if self.counters.queued > self._n_threads else self._n_threads
            turns = math.ceil(count / (threads * _SLICE_ROWS[1]))
            size = max(math.ceil(count / (threads * turns)), _SLICE_ROWS[0])
            slices = [self._threads.submit(project, rows[at : at + size]) for at in range(0, count, size)]
            result = joined(_results(slices, call))
        novel, invalid = np.count_nonzero(result.is_novel), np.count_nonzero(result.status)
        self.counters.count_rows(count, int(novel), int(invalid))
        return result

    def reconstruct(self, request: pb.ReconstructRequest, call: ServicerContext) -> tuple[np.ndarray, str]:
        if not self.settings.allow_reconstruct:
            cause = "this server does not reconstruct, as that reveals training rows; see --allow-reconstruct"
            raise ServiceError(cause, StatusCode.PERMISSION_DENIED)
        projector, coordinates = (
            self.model(request.version, call).projector,
            self.checked_rows(request.coordinates),
        )
        if len(coordinates) > (most := max(1, self.settings.max_message // (8 * projector.n_features))):
            raise PastLimitError(f"the answer would be too large; send at most {most} rows a request")
        with self.place_in_queue():
            return _results([self._threads.submit(projector.reconstruct, coordinates)], call)[
                0
            ], projector.version


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread, so that a read stuck on a dead store does not hold up the exit.

    Cancelling the future only ends the wait for it.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        with suppress(InvalidStateError):
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="eigenfold-store", daemon=True).start()
    return outcome


def _results(futures: Sequence[Future[T]], call: ServicerContext | None) -> list[T]:
    """Raises CancelledError once the call is cancelled or its deadline passes."""

    def abandon() -> None:
        for future in futures:
            future.cancel()

    if call and not call.add_callback(abandon):
        abandon()
    futures[-1].result()  # the last to start is the first to hear of a cancellation
    return [future.result() for future in futures]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
