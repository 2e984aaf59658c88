"""One ProjectStream call: read ahead a little, project what waits together, answer in order."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from time import perf_counter

import grpc
import numpy as np

from eigenfold_core.projectors import Projector
from eigenfold_service import wire
from eigenfold_service.engine import Engine
from eigenfold_service.errors import status_of
from eigenfold_service.v1 import embedder_pb2 as pb

_METHOD = "ProjectStream"
# Past either, reading pauses and HTTP/2 flow control holds the sender back.
_READ_AHEAD_REQUESTS, _READ_AHEAD_BYTES = 256, 1 << 20


@dataclass(slots=True)
class _Accepted:
    id: str
    read_at: float
    projector: Projector
    rows: np.ndarray


_Waiting = _Accepted | pb.ProjectStreamResponse  # a refusal is answered already, and only waits its turn


class Stream:
    def __init__(self, engine: Engine, requests: Iterator[pb.ProjectStreamRequest]) -> None:
        self.complete = False  # whether the caller's last request was read
        self._engine, self._requests = engine, requests
        self._waiting: list[_Waiting] = []
        self._waiting_bytes = 0
        self._reading = True
        self._changed = threading.Condition()

    def stop_reading(self) -> None:
        """`responses` ends once the requests already read are answered."""
        with self._changed:
            self._reading = False
            self._changed.notify_all()

    def responses(self) -> Iterator[pb.ProjectStreamResponse]:
        threading.Thread(target=self._read, name="eigenfold-stream", daemon=True).start()
        while waiting := self._take():
            accepted = (request for request in waiting if isinstance(request, _Accepted))
            runs = groupby(accepted, lambda request: (request.projector, request.rows.dtype))
            answers = chain.from_iterable(self._answer(list(run)) for _, run in runs)
            for request in waiting:
                yield next(answers) if isinstance(request, _Accepted) else request

    def _take(self) -> list[_Waiting]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._reading)
            waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._changed.notify()
        return waiting

    def _read(self) -> None:
        with suppress(grpc.RpcError):  # the caller went away
            for message in self._requests:
                checked = self._check(message)
                size = len(checked.id) + (checked.rows.nbytes if isinstance(checked, _Accepted) else 0)
                with self._changed:
                    if not self._reading:
                        return
                    self._waiting.append(checked)
                    self._waiting_bytes += size
                    self._changed.notify()
                    self._changed.wait_for(self._has_room)
            self.complete = True
        self.stop_reading()

    def _has_room(self) -> bool:
        full = len(self._waiting) >= _READ_AHEAD_REQUESTS or self._waiting_bytes >= _READ_AHEAD_BYTES
        return not (full and self._reading)

    def _check(self, message: pb.ProjectStreamRequest) -> _Waiting:
        read_at = perf_counter()
        try:
            return _Accepted(message.id, read_at, *self._engine.asked(message))
        except Exception as error:
            code, cause = status_of(error, _METHOD)
            self._engine.counters.count_request(_METHOD, perf_counter() - read_at, failure=code)
            return pb.ProjectStreamResponse(
                id=message.id, refusal=pb.Refusal(code=code.value[0], message=cause)
            )

    def _answer(self, requests: list[_Accepted]) -> Iterator[pb.ProjectStreamResponse]:
        counters = self._engine.counters
        result = self._engine.project(
            np.concatenate([request.rows for request in requests]), requests[0].projector
        )
        stop = 0
        for request in requests:
            start, stop = stop, stop + len(request.rows)
            counters.count_request(_METHOD, perf_counter() - request.read_at, stop - start)
            yield pb.ProjectStreamResponse(
                id=request.id, projection=wire.pack_projection(result, slice(start, stop))
            )
