"""What comes with the rows: feature names, row ids and other columns. Only the driver reads them."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from eigenfold_core.arrays import StoredArray, bytes_of
from eigenfold_core.errors import InputError
from eigenfold_core.location import Location
from eigenfold_core.manifest import ArrayRecord
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.sources import Source

Column = Callable[[int], Iterator[np.ndarray]]  # a value for each row, the given number of rows at a time

MAX_ID_BYTES = 256
IDS_AT_ONCE = 1 << 16
_SMALLEST_WEIGHT = 1e-12  # relative to the largest


@dataclass(frozen=True)
class Input:
    source: Source
    features: list[str] | None = None
    ids: Column | None = None
    columns: Mapping[str, Column] = field(default_factory=dict)


@dataclass(frozen=True)
class SetAside:
    """The columns of a table that are not features, though they may be numbers."""

    id_column: str | None = None
    skipped: tuple[str, ...] = ()
    label: str | None = None  # need not be there
    is_required: bool = True  # whether the others must be

    def among(self, names: Collection[Any] | None, table: str = "the table") -> "SetAside":
        """What applies to an input with these columns, or with None to one that is no table."""
        missing = [name for name in (self.id_column, *self.skipped) if name and name not in (names or ())]
        if not missing:
            return self
        if not self.is_required:
            return SetAside(label=self.label)
        if names is None:
            raise InputError("id_column and skip_columns apply to tables only; leave them out")
        raise InputError(
            f"{table} has no column {missing[0]!r}; it has {', '.join(map(str, list(names)[:8]))}"
        )

    def __contains__(self, name: object) -> bool:
        return name in (self.id_column, *self.skipped, self.label)


def sliced(values: Any, convert: Callable[[Any], np.ndarray] = np.asarray) -> Column:
    return lambda step: (convert(values[at : at + step]) for at in range(0, values.shape[0], step))


def as_text(values: np.ndarray) -> list[str]:
    if values.dtype.kind in "Mm":
        values = values.astype(str)
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()]


@dataclass(frozen=True)
class Labels:
    """The names and ids of an input, measured so that they can be stored."""

    opened: Input
    id_bytes: int
    digest: str  # empty where there is nothing

    @classmethod
    def of(cls, opened: Input) -> "Labels":
        if not (opened.features or opened.ids):
            return cls(opened, 0, "")
        digest, width = xxhash.xxh3_64(json.dumps(opened.features).encode()), 1
        for batch in _encoded(opened.ids) if opened.ids else ():
            digest.update(bytes_of(batch))
            width = max(width, batch.itemsize)
        return cls(opened, width, digest.hexdigest())

    def write_ids(self, location: Location) -> ArrayRecord:
        """As rows of UTF-8, padded with zeros."""
        assert self.opened.ids
        shape = (self.opened.source.n_rows, self.id_bytes)
        array = StoredArray.plan(location, shape, np.uint8, min(IDS_AT_ONCE, shape[0]), equal=False)
        padded = (batch.astype(f"S{shape[1]}") for batch in _encoded(self.opened.ids))
        rows = (batch.view(np.uint8).reshape(-1, shape[1]) for batch in padded)
        return array.finish([array.write_chunk(*numbered) for numbered in enumerate(rows)])


def decoded_ids(stored: np.ndarray) -> np.ndarray:
    return np.array(as_text(np.ascontiguousarray(stored).view(f"S{stored.shape[1]}")[:, 0]), object)


def stage_weights(weights: Column, table: Table) -> str:
    """Write the column `weight`, at most 1, into a table of equal slabs. Returns its digest."""
    step, largest, digest = table.starts[1], 0.0, xxhash.xxh3_64()
    for slab, batch in enumerate(weights(step)):
        if batch.dtype.kind not in "fiu":
            raise InputError(f"the weights hold {batch.dtype}; pass a positive number for each row")
        if len(bad := np.flatnonzero(~((batch > 0) & (batch < np.inf)))):
            raise InputError(
                f"row {slab * step + bad[0]} has a weight of {batch[bad[0]]}; make all weights positive"
            )
        largest = max(largest, float(batch.max()))
    for slab, batch in enumerate(weights(step)):
        table.put(slab, weight=(scaled := np.maximum(batch.astype(np.float64) / largest, _SMALLEST_WEIGHT)))
        digest.update(bytes_of(scaled))
    return digest.hexdigest()


def _encoded(ids: Column) -> Iterator[np.ndarray]:
    for batch in ids(IDS_AT_ONCE):
        texts = [text.encode(errors="replace") for text in as_text(batch)]
        if len(longest := max(texts, key=len)) > MAX_ID_BYTES:
            start = longest[:30].decode(errors="ignore")
            raise InputError(f"the row id {start!r}... is over {MAX_ID_BYTES} bytes; use shorter ids")
        yield np.array(texts)
