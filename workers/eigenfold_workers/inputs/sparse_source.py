"""A sparse matrix stored as its three arrays, by row or by column. It is copied to scratch, still sparse."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from eigenfold_core.errors import InputError
from eigenfold_core.result import Matrix, as_matrix
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.inputs.sources import Source, Tiles

_BYTES_PER_VALUE = 64  # while a band of columns is turned into rows


class StoredSparseSource(Source):
    is_sparse = True

    def __init__(self, shape: Sequence[int], parts: list[Any], is_by_column: bool, name: str | None) -> None:
        super().__init__(shape, parts[0].dtype)
        self.name = name
        self._values, self._indices, self._indptr = parts
        self._is_by_column = is_by_column

    def needs_staging(self, budget: Budget) -> bool:
        return True

    def staged_bytes(self, budget: Budget) -> int:
        return self._values.shape[0] * 12 + 8 * self.n_rows

    def read(self, start: int, stop: int) -> Matrix:
        """Rows, or the transposes of columns where it is stored by column."""
        indptr = self._indptr[start : stop + 1].astype(np.int64)
        stored, width = slice(indptr[0], indptr[-1]), self.n_rows if self._is_by_column else self.n_features
        values = self._values[stored]
        values = values.astype(np.float32) if values.dtype == np.float16 else values  # scipy has none
        try:
            parts = values, self._indices[stored].astype(np.int64), indptr - indptr[0]
            rows = sparse.csr_array(parts, (stop - start, width))
            rows.check_format()
        except ValueError as error:
            raise InputError(f"the sparse matrix {self.name} is damaged ({error}); save it again") from None
        return as_matrix(_with_small_indices(rows))

    def _staged(self, runner: Runner) -> Tiles:
        if not self._is_by_column:
            return super()._staged(runner)
        bands = self._indptr[0 : self.n_features] // runner.budget.rows_within(_BYTES_PER_VALUE)
        cuts = [*np.flatnonzero(np.diff(bands, prepend=-1)).tolist(), self.n_features]
        tiles = Tiles(runner.scratch.table("input", self.slab_starts(runner.budget)), self, len(cuts) - 1)
        for across, band in enumerate(itertools.pairwise(cuts)):
            rows = self.read(*band).T.tocsr()
            for block in tiles.table.blocks:
                tiles.put(rows[slice(*tiles.table.span(block))], block, across)
        return tiles


def _with_small_indices(rows: Any) -> Matrix:
    if max(rows.nnz, *rows.shape) < 2**31:
        rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return rows
