"""A = I - P on tables of vectors, one task per block and pass."""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.product import recur
from eigenfold_workers.execution.mail import Inbox
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency

STRIP = 4096  # rows turned into float64 at once


@dataclass(frozen=True)
class Operator:
    table: Table
    total_mass: float

    def matrix(self, block: int) -> Adjacency:
        return Adjacency.read(self.table, block, "steps")

    def mass(self, block: int) -> np.ndarray:
        """The stationary distribution."""
        return self.table.get(block, "mass") / self.total_mass

    def share(self, table: Table, block: int, over: Table | None = None, /, **columns: np.ndarray) -> None:
        """Store a block's values where its neighbours can fetch their ghosts.

        In an object store scattered rows are dear, so each block sets out its boundary rows by receiver.
        """
        table.put(block, over, **columns)
        if not table.scratch.is_mapped:
            exports = self.table.get(block, "exports")
            table.put(block, **{f"{name}-halo": values[exports] for name, values in columns.items()})

    def ghosts(self, table: Table, block: int, column: str, like: np.ndarray) -> np.ndarray:
        """The values that other blocks shared for this block's ghosts."""
        if not table.scratch.is_mapped:
            return Inbox(table, self.table.get(block, "inbox")).collect(f"{column}-halo")
        nodes = self.table.get(block, "ghosts")
        out = table.scratch.buffer(f"{column}-ghosts", (len(nodes), like.shape[1]), like.dtype)
        return table.take(column, nodes, out)

    def apply(
        self,
        block: int,
        vectors: Table,
        earlier: Table | None = None,
        terms: tuple[float, float, float] = (1, 0, 0),
    ) -> tuple[np.ndarray, np.ndarray]:
        """The block's X, and terms[0] A X + terms[1] X + terms[2] (X - earlier), which uses up `earlier`.

        The second is a scratch buffer: store it or be done with it before the next call.
        """
        x = vectors.get(block, "x")
        ghosts = read_only(self.ghosts(vectors, block, "x", x))
        out = earlier.reclaim(block, "x") if earlier else None  # spares a third of the memory traffic
        if out is not None:
            before = read_only(out)
        else:
            out = vectors.scratch.buffer("x", x.shape, x.dtype)
            before = earlier.get(block, "x") if earlier else x
        recur(*self.matrix(block).csr, x, ghosts, before, np.array(terms, x.dtype), out)
        return x, out


def weighted(roots: np.ndarray, strip: slice, *parts: np.ndarray) -> np.ndarray:
    """A strip of the parts side by side in float64, each row times the root of its mass."""
    joined = np.concatenate([part[strip] for part in parts], axis=1, dtype=np.float64)
    joined *= roots[strip, None]
    return joined


def strips(count: int) -> list[slice]:
    return [slice(start, start + STRIP) for start in range(0, count, STRIP)]
