"""The first pass over the input: refuse bad rows, take its fingerprint and draw a sample.

The sample is the distinct rows of lowest hash. So it does not depend on the rows' order, type or
chunking, and two inputs that share most rows share most of their samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.grouping import hash_rows, scramble
from eigenfold_core.kernels.rows import FARTHEST
from eigenfold_core.preparation import Preparation, as_floats
from eigenfold_core.result import Matrix, dense, is_sparse
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.sources import MemorySource, Source, Tiles

_ALL_HASHES = 2**64 - 1


@dataclass(frozen=True)
class Slabs:
    """The input as tasks read it."""

    source: Source
    starts: list[int]
    digests: list[int] | None = None  # of each slab, where it could change after the scan

    @property
    def numbers(self) -> range:
        return range(len(self.starts) - 1)

    def read(self, slab: int) -> Matrix:
        rows = as_floats(self.source.read(*self.starts[slab : slab + 2]))
        if self.digests and _digest(hash_rows(rows), self.starts[slab]) != self.digests[slab]:
            raise InputError("the input changed during the fit; run it again once the input is complete")
        return rows

    def prepared(self, slab: int, prepare: Preparation) -> np.ndarray:
        rows, status = prepare(self.read(slab))
        self._check(slab, rows, status)
        return rows

    def before_front(self, slab: int, prepare: Preparation) -> tuple[Matrix, np.ndarray]:
        """A matrix, sparse where it can be, and the row to take from each of its rows."""
        matrix, offset, status = prepare.before_front(self.read(slab))
        self._check(slab, matrix, status)
        return matrix, offset

    def _check(self, slab: int, rows: Matrix, status: np.ndarray) -> None:
        problem = "no direction, which the metric needs: it is all zeros, or constant under correlation"
        _refuse([self.starts[slab] + np.flatnonzero(status)], problem, "remove them")
        values = rows.data if is_sparse(rows) else rows
        if max(values.max(initial=0), -values.min(initial=0)) >= np.float32(FARTHEST):
            row = self.starts[slab] + abs(rows).sum(axis=1).argmax()
            raise InputError(
                f"row {row} is over 1e14 times as large as the rest; is it a fill value? Remove it"
            )


@dataclass(frozen=True)
class Scan:
    slabs: Slabs
    fingerprint: str
    sample: np.ndarray  # distinct rows, in rising order of their hashes
    sample_hashes: np.ndarray
    sample_rows: np.ndarray  # their numbers in the input
    n_distinct: int  # exact where the sample holds them all, otherwise an estimate
    weights: Table | None = None  # weight, for each row


class _Findings(NamedTuple):
    digest: int
    not_finite: np.ndarray  # row numbers
    zero: np.ndarray
    sample: np.ndarray
    hashes: np.ndarray
    rows: np.ndarray


def sample_size(n_rows: int, n_features: int, at_least: int) -> int:
    return min(max(at_least, n_rows // 64), max(min(512, 16_000_000 // n_features), 8_000_000 // n_features))


def scan(runner: Runner, source: Source, needs_direction: bool, at_least: int = 4096) -> Scan:
    source = source.in_slabs(runner)
    slabs = Slabs(source, source.slab_starts(runner.budget))
    is_stable = isinstance(source, MemorySource | Tiles)
    copy = None
    if not is_stable and source.n_rows * source.n_features * 8 < runner.scratch.room:
        copy = Tiles(runner.scratch.table("input", slabs.starts), source)  # spares decoding it again

    wanted = sample_size(source.n_rows, source.n_features, at_least)
    share = 1.2 * wanted / source.n_rows
    while True:
        below = min(int(share * _ALL_HASHES), _ALL_HASHES)
        found = runner.map(
            _inspect, slabs.numbers, slabs=slabs, below=below, zeros=needs_direction, copy=copy
        )
        _refuse([f.not_finite for f in found], "NaN or infinity", "remove or fill them")
        _refuse([f.zero for f in found], "only zeros, so no direction, which the metric needs", "remove them")
        if copy:
            slabs, is_stable, copy = Slabs(copy, slabs.starts), True, None
        hashes = np.concatenate([f.hashes for f in found])
        lowest = np.unique(hashes, return_index=True)[1]
        if len(lowest) >= wanted // 2 or below == _ALL_HASHES:
            break
        share *= 1.2 * wanted / (len(lowest) + 1)  # most rows are copies

    digests = [f.digest for f in found]
    return Scan(
        Slabs(slabs.source, slabs.starts, None if is_stable else digests),
        f"{sum(digests) % 2**64:016x}",
        np.concatenate([f.sample for f in found])[lowest[:wanted]],
        hashes[lowest[:wanted]],
        np.concatenate([f.rows for f in found])[lowest[:wanted]],
        min(round(len(lowest) / min(share, 1)), source.n_rows),
    )


def _inspect(slab: int, slabs: Slabs, below: int, zeros: bool, copy: Tiles | None) -> _Findings:
    rows, first = slabs.read(slab), slabs.starts[slab]
    if copy:
        copy.put(rows, slab, 0)
    hashes = hash_rows(rows)
    low = np.flatnonzero(hashes <= np.uint64(below))
    low = low[np.unique(hashes[low], return_index=True)[1]]
    values = rows.data if is_sparse(rows) else rows
    not_finite = zero = np.empty(0, np.int64)
    if not (np.isfinite(values.min(initial=0)) and np.isfinite(values.max(initial=0))):
        not_finite = np.flatnonzero(~np.isfinite(dense(rows)).all(axis=1))
    if zeros:
        zero = np.flatnonzero(rows.count_nonzero(axis=1) == 0 if is_sparse(rows) else ~rows.any(axis=1))
    sample = dense(rows[low])
    return _Findings(
        _digest(hashes, first),
        first + not_finite[:1000],
        first + zero[:1000],
        sample,
        hashes[low],
        first + low,
    )


def _digest(hashes: np.ndarray, first_row: int) -> int:
    return int(scramble(hashes + np.arange(first_row, first_row + len(hashes), dtype=np.uint64), 0).sum())


def _refuse(found: list[np.ndarray], problem: str, remedy: str) -> None:
    rows = np.concatenate(found)
    if len(rows) == 1:
        raise InputError(f"row {rows[0]} holds {problem}; {remedy.replace('them', 'it')}")
    if len(rows):
        named = ", ".join(map(str, rows[:5])) + (" and more" if len(rows) > 5 else "")
        raise InputError(f"rows {named} hold {problem}; {remedy}")
