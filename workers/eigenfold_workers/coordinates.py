"""Writing each row's coordinates and cluster into a version."""

from typing import NamedTuple

import numpy as np

from eigenfold_core.alignment import Alignment
from eigenfold_core.arrays import StoredArray
from eigenfold_core.projectors.base import clusters_of
from eigenfold_workers.draft import chunk_rows
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.methods.base import Fitted, Job
from eigenfold_workers.solve.operator import strips


class Totals(NamedTuple):
    """Over all rows."""

    squares: np.ndarray  # of each coordinate, in units of its own
    fourths: np.ndarray
    cluster_sizes: np.ndarray


def write_coordinates(
    job: Job, fitted: Fitted, alignment: Alignment, discriminants: np.ndarray | None
) -> Totals:
    n_rows, (raw, components) = fitted.vectors.size, alignment.rotation.shape
    kinds = {"embedding": ((n_rows, components), "float32")}
    kinds |= {} if discriminants is None else {"clusters": ((n_rows,), "int32")}  # type: ignore[dict-item]
    arrays = {
        name: StoredArray.plan(job.draft.location / name, *kind, chunk_rows(4 * raw))
        for name, kind in kinds.items()
    }
    shared = {"factors": np.array(fitted.factors), "affine": (alignment.rotation, alignment.offset)}
    found = job.runner.map(
        _write_chunk,
        range(arrays["embedding"].n_chunks),
        vectors=fitted.vectors,
        discriminants=discriminants,
        arrays=arrays,
        **shared,
    )
    for name, array in arrays.items():
        job.draft.arrays[name] = array.finish([checksums[name] for checksums, _ in found])
    return Totals(*(np.sum(parts, axis=0) for parts in zip(*(totals for _, totals in found), strict=True)))


def _write_chunk(
    chunk: int,
    vectors: Table,
    factors: np.ndarray,
    affine: tuple[np.ndarray, np.ndarray],
    discriminants: np.ndarray | None,
    arrays: dict[str, StoredArray],
) -> tuple[dict[str, str], Totals]:
    matrix, offset = factors[:, None] * affine[0], affine[1]
    pieces = [
        piece[strip]
        for piece in vectors.pieces("vectors", *arrays["embedding"].span(chunk))
        for strip in strips(len(piece))
    ]
    columns: dict[str, list[np.ndarray]] = {"embedding": []}
    squares, fourths, sizes = np.zeros(len(offset)), np.zeros(len(offset)), np.zeros(0, np.int64)
    for piece in pieces:
        coordinates = piece @ matrix
        columns["embedding"].append((coordinates + offset).astype(np.float32))
        coordinates *= coordinates
        squares += np.ones(len(piece)) @ coordinates
        fourths += np.einsum("ij,ij->j", coordinates, coordinates)
    if discriminants is not None:
        columns["clusters"] = [clusters_of(piece * factors, discriminants) for piece in pieces]
        sizes = np.bincount(np.concatenate(columns["clusters"]), minlength=discriminants.shape[1])
    checksums = {name: array.write_chunk(chunk, *columns[name]) for name, array in arrays.items()}
    return checksums, Totals(squares, fourths, sizes)
