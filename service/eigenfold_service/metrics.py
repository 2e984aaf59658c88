"""Counters in memory that the server's processes share, and their Prometheus form.

Each process writes only its own `Counters`, and one that replaces a dead one carries on its totals.
"""

import ctypes
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char, c_double, c_uint64
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from grpc import StatusCode
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from eigenfold_service.errors import ServiceError

METHODS = {"Project": 0, "ProjectBatch": 1, "ProjectStream": 2, "GetModel": 3, "Reconstruct": 4}
_CODES = {code: index for index, code in enumerate(StatusCode)}
_OK = _CODES[StatusCode.OK]
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_counting = threading.Lock()


class _Histogram(ctypes.Structure):
    _fields_ = (("counts", c_uint64 * (max(len(_SECONDS), len(_ROWS)) + 1)), ("total", c_double))


class Counters(ctypes.Structure):
    """One process's totals and state."""

    _fields_ = (
        ("codes", c_uint64 * len(_CODES) * len(METHODS)),
        ("seconds", _Histogram * len(METHODS)),
        ("sizes", _Histogram * len(METHODS)),
        ("ordinary_rows", c_uint64),
        ("novel_rows", c_uint64),
        ("invalid_rows", c_uint64),
        ("loads", c_uint64),
        ("failed_loads", c_uint64),
        ("restarts", c_uint64),
        ("queued", c_uint64),
        ("streams", c_uint64),
        ("ready", c_bool),
        ("stale", c_bool),
        ("version", c_char * 64),
    )

    def count_request(
        self, method: str, seconds: float, rows: int | None = None, failure: StatusCode | None = None
    ) -> None:
        codes, times, time_counts, sizes, size_counts = self._of_method[method]
        with _counting:
            codes[_OK if failure is None else _CODES[failure]] += 1
            time_counts[bisect_left(_SECONDS, seconds)] += 1
            times.total += seconds
            if rows is not None:
                size_counts[bisect_left(_ROWS, rows)] += 1
                sizes.total += rows

    @cached_property
    def _of_method(self) -> dict[str, tuple[Any, ...]]:
        """ctypes would make these views anew for every call."""
        return {
            method: (
                self.codes[i],
                self.seconds[i],
                self.seconds[i].counts,
                self.sizes[i],
                self.sizes[i].counts,
            )
            for method, i in METHODS.items()
        }

    def count_rows(self, rows: int, novel: int, invalid: int) -> None:
        with _counting:
            self.ordinary_rows += rows - novel - invalid
            if novel or invalid:
                self.novel_rows += novel
                self.invalid_rows += invalid

    @contextmanager
    def place(self, gauge: Literal["queued", "streams"], places: int, full: str) -> Iterator[None]:
        """Hold one of the places that `gauge` counts, or refuse with the words `full`."""
        with _counting:
            if getattr(self, gauge) >= places:
                raise ServiceError(f"{full}; try again later", StatusCode.RESOURCE_EXHAUSTED)
            setattr(self, gauge, getattr(self, gauge) + 1)
        try:
            yield
        finally:
            with _counting:
                setattr(self, gauge, getattr(self, gauge) - 1)

    def forget_state(self) -> None:
        """The process is gone, and only its totals still hold."""
        self.queued = self.streams = 0
        self.ready = self.stale = False
        self.version = b""


class Collector:
    """Sums the processes' counters when Prometheus asks."""

    def __init__(self, processes: Sequence[Counters]) -> None:
        self._processes = processes

    def collect(self) -> Iterator[Metric]:
        yield self._requests()
        yield self._histogram(
            "request_seconds", "Time from reading a request to its answer.", "seconds", _SECONDS
        )
        yield self._histogram("request_rows", "Rows in each answered request.", "sizes", _ROWS)
        yield self._outcomes(
            "rows", "Rows projected.", ordinary="ordinary_rows", novel="novel_rows", invalid="invalid_rows"
        )
        yield self._outcomes("model_loads", "Attempts to load a version.", ok="loads", failed="failed_loads")
        yield self._versions()
        yield CounterMetricFamily("eigenfold_process_restarts", "Processes replaced.", self._sum("restarts"))
        for name, meaning, field in (
            ("ready_processes", "Processes that are warm and not stopping.", "ready"),
            ("stale_processes", "Processes that cannot read the store or load its current version.", "stale"),
            ("queued_requests", "Requests that wait for, or hold, a thread or a version's load.", "queued"),
            ("open_streams", "Open ProjectStream calls.", "streams"),
        ):
            yield GaugeMetricFamily(f"eigenfold_{name}", meaning, self._sum(field))

    def _sum(self, field: str) -> int:
        return sum(getattr(process, field) for process in self._processes)

    def _requests(self) -> Metric:
        family = CounterMetricFamily("eigenfold_requests", "Requests by status.", labels=["method", "code"])
        counts = np.sum([process.codes for process in self._processes], axis=0)
        for method, row in METHODS.items():
            for code, column in _CODES.items():
                if counts[row, column] or code is StatusCode.OK:
                    family.add_metric([method, code.name], int(counts[row, column]))
        return family

    def _histogram(self, name: str, meaning: str, field: str, bounds: Sequence[float]) -> Metric:
        family = HistogramMetricFamily(f"eigenfold_{name}", meaning, labels=["method"])
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        for method, index in METHODS.items():
            parts = [getattr(process, field)[index] for process in self._processes]
            counts = np.sum([part.counts for part in parts], axis=0).tolist()
            buckets = list(zip(edges, accumulate(counts), strict=False))
            family.add_metric([method], buckets, sum(part.total for part in parts))
        return family

    def _outcomes(self, name: str, meaning: str, **fields: str) -> Metric:
        family = CounterMetricFamily(f"eigenfold_{name}", meaning, labels=["outcome"])
        for outcome, field in fields.items():
            family.add_metric([outcome], self._sum(field))
        return family

    def _versions(self) -> Metric:
        family = GaugeMetricFamily(
            "eigenfold_model_info", "Processes by current version.", labels=["version"]
        )
        for version, count in Counter(process.version for process in self._processes).items():
            if version:
                family.add_metric([version.decode()], count)
        return family
