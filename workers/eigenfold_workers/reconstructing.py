"""From a file of coordinates back to rows, a chunk at a time."""

from typing import Any

import numpy as np

from eigenfold_core.arrays import StoredArray
from eigenfold_core.errors import InputError
from eigenfold_core.location import Folder, Location
from eigenfold_core.projectors import load_projector
from eigenfold_core.result import as_rows
from eigenfold_core.store import Version
from eigenfold_workers import outputs
from eigenfold_workers.draft import chunk_rows
from eigenfold_workers.inputs import open_input

MOST_VALUES = 1 << 27  # coordinates, which are read whole


def reconstruct_to(version: Version, data: Any, output: Location) -> int:
    """Of a table from `project` or `export`, the coordinates' columns are used. Returns how many rows."""
    opened, file, projector = open_input(data), outputs.file_of(output), load_projector(version)
    source = opened.source
    source.check_apart_from(output)
    if not file and output.children():
        raise outputs.exists(output)
    if source.n_rows * source.n_features > MOST_VALUES:
        raise InputError(f"reconstruct takes at most {MOST_VALUES:,} numbers; split the coordinates")
    ours = [place for place, name in enumerate(opened.features or ()) if name.startswith("coordinate_")]
    coordinates = as_rows(source.read(0, source.n_rows))[:, ours or slice(None)]
    projector.reconstruct(coordinates[:1])  # most mistakes show before anything is written

    group, shape = Folder.temporary() if file else output, (source.n_rows, projector.n_features)
    array = StoredArray.plan(group / "rows", shape, np.float64, chunk_rows(8 * shape[1]))
    try:
        parts = (
            projector.reconstruct(coordinates[slice(*array.span(chunk))]) for chunk in range(array.n_chunks)
        )
        array = StoredArray(
            array.location, array.finish([array.write_chunk(*part) for part in enumerate(parts)])
        )
    except BaseException:
        array.location.clear()
        raise
    if file:
        names = projector.feature_names or [f"feature_{number + 1}" for number in range(shape[1])]
        outputs.write_file(file, {"rows": array}, opened.ids, names)
    else:
        outputs.finish_group(output, source.n_rows, opened.ids, version.name)
    return source.n_rows
