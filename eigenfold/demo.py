"""The whole path on a swiss roll: Zarr, a fit on Dask, a server on loopback, a picture."""

import time
from pathlib import Path

import numpy as np
import zarr

import eigenfold
from eigenfold.cli.output import print_fields, progress
from eigenfold.picture import Panel, draw
from eigenfold.summary import summary
from eigenfold_core.location import Folder
from eigenfold_core.store import Store
from eigenfold_service.server import serving

_FEATURES = 32
_HEIGHT = 60  # two thirds of the roll's length, so the first two coordinates are its two sides
_NEW_ROWS = 200
_DRAWN = 5000


def run(folder: Path, n_rows: int) -> None:
    rng = np.random.default_rng(0)
    frame = np.linalg.qr(rng.normal(size=(_FEATURES, 3)))[0].T
    turn = np.sqrt(rng.uniform(1.5**2, 4.5**2, n_rows + _NEW_ROWS))
    height = rng.uniform(0, _HEIGHT, n_rows + _NEW_ROWS)
    roll = np.pi * turn[:, None] * np.column_stack([np.cos(np.pi * turn), np.sin(np.pi * turn)])
    rows = (np.column_stack([roll, height]) @ frame).astype(np.float32)

    # A new folder for each run, so that nothing is ever overwritten.
    place = Folder(folder.absolute()) / Store.new_name()
    data, store, picture = place.path / "roll.zarr", place.path / "store", place.path / "embedding.svg"
    place.write(picture.name, b"")
    zarr.create_array(str(data), data=rows[:n_rows], chunks=(10_000, _FEATURES))
    print(f"1. Wrote a swiss roll of {n_rows:,} rows in {_FEATURES} dimensions to {data}")

    print("2. Fitting a diffusion map. The first run also compiles the kernels.", flush=True)
    with progress():
        model = eigenfold.fit(data, store, n_components=2)
    print_fields(summary(model.manifest))

    with serving(store, listen="127.0.0.1:0") as server, eigenfold.Client(server.address) as client:
        stray = client.project(rng.normal(scale=5, size=_FEATURES))
        started = time.perf_counter()
        new = client.project(rows[n_rows:])
        took = time.perf_counter() - started
    print(
        f"3. Served it on {server.address}.\n   Projected {_NEW_ROWS} new points over gRPC in {took:.3f} s."
    )
    print(f"   {new.is_novel.sum()} of them were flagged as novel (novelty over 1).")
    print(f"   A point far off the roll got a novelty of {stray.novelty[0]:.0f}.")

    drawn = slice(min(_DRAWN, n_rows))
    seen = np.column_stack([roll[:, 0] + 0.25 * height, roll[:, 1] + 0.12 * height])
    panels = [
        Panel("The input, seen in 3 of its 32 dimensions", seen[drawn], seen[n_rows:]),
        Panel(
            "Its embedding; rings are new points, over gRPC",
            np.asarray(model.embedding[drawn]),
            new.coordinates,
        ),
    ]
    place.write(picture.name, draw(panels, turn[drawn], turn[n_rows:]).encode())
    print(f"4. Drew it in {picture}\nTo serve it again: eigenfold serve {store}")
