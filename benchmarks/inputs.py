"""The benchmarks' inputs, made on first use and kept as Zarr.

Fashion-MNIST (Zalando Research, MIT licence) comes from Debian's `dataset-fashion-mnist`, or from
the folder that FASHION_MNIST names.
"""

import gzip
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage, sparse

from benchmarks.sentences import embedded_definitions

DATA = Path(os.environ.get("EIGENFOLD_BENCH_DATA", Path(__file__).parent / "data"))
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
HELD_OUT = 10_000


def fashion(part: str) -> tuple[np.ndarray, np.ndarray]:
    """Images (n, 784) and labels of `train` or `t10k`."""
    if not FASHION.exists():
        raise SystemExit(f"{FASHION} is missing: install dataset-fashion-mnist, or set FASHION_MNIST")
    images = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return pixels.astype(np.float32), np.frombuffer(labels, np.uint8, offset=8)


def _images_and_axes(n_axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    images = np.concatenate([fashion("train")[0], fashion("t10k")[0]])
    axes = np.linalg.eigh(np.cov(images, rowvar=False))[1][:, ::-1][:, :n_axes].astype(np.float32)
    return images, images.mean(axis=0), axes


def _fashion() -> Iterator[np.ndarray]:
    yield fashion("t10k")[0]
    yield fashion("train")[0]


def _shifted() -> Iterator[np.ndarray]:
    """All 70,000 images moved by -2..2 by -1..1 pixels, on 64 principal axes, shuffled."""
    images, mean, axes = _images_and_axes(64)
    padded = np.pad(images.reshape(-1, 28, 28), ((0, 0), (1, 1), (2, 2)))
    moved = [
        (padded[:, y : y + 28, x : x + 28].reshape(-1, 784) - mean) @ axes for y in range(3) for x in range(5)
    ]
    rows = np.random.default_rng(0).permutation(np.concatenate(moved))
    yield rows[-HELD_OUT:]
    yield rows[:1_000_000]


def _roll() -> Iterator[np.ndarray]:
    """A swiss roll turned into 32 dimensions."""
    rng = np.random.default_rng(0)
    frame = np.linalg.qr(rng.normal(size=(32, 3)))[0].T
    for count in (HELD_OUT, 1_000_000):
        angle, height = rng.uniform(1.5 * np.pi, 4.5 * np.pi, count), rng.uniform(0, 21, count)
        points = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)])
        yield (points @ frame).astype(np.float32)


def _turned(
    rows: int, n_axes: int = 128, dtype: type = np.float32, alike: int = 1000
) -> Iterator[np.ndarray]:
    """Images under random turns (15 degrees either way) and shifts (2 pixels), on principal axes.

    `alike` rows share one turn and shift.
    """
    images, mean, axes = _images_and_axes(n_axes)
    rng = np.random.default_rng(0)
    grid = np.indices((28, 28)).reshape(2, -1) - 13.5
    axis_images = axes.T.reshape(-1, 28, 28)

    def batch(count: int) -> np.ndarray:
        # Moving the axes instead of the images gives the same products for far less work.
        angle = np.radians(rng.uniform(-15, 15))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        where = turn @ grid + 13.5 + rng.uniform(-2, 2, (2, 1))
        moved = np.stack([ndimage.map_coordinates(axis, where, order=1) for axis in axis_images], axis=1)
        return (images[rng.choice(len(images), count, replace=False)] @ moved - mean @ axes).astype(dtype)

    for count in (HELD_OUT, *[100_000] * (rows // 100_000)):
        yield rng.permutation(np.concatenate([batch(alike) for _ in range(count // alike)]))


# Each maker yields the held-out rows first, then the rows to fit.
MAKERS = {
    "fashion": _fashion,
    "shifted": _shifted,
    "roll": _roll,
    "sentences": lambda: embedded_definitions(HELD_OUT, 100_000),
    "turned-1m": lambda: _turned(1_000_000),
    "turned-10m": lambda: _turned(10_000_000),
    "turned-26gb": lambda: _turned(4_200_000, 784, np.float64, alike=5000),
}


def path_of(name: str) -> Path:
    """The Zarr array of the named input."""
    path = DATA / f"{name}.zarr"
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        batches = MAKERS[name]()
        first = next(batches)
        np.save(DATA / f"{name}-held-out.npy", first)
        partial, width = path.with_suffix(".partial"), first.shape[1]
        chunks = (10_000 if width > 200 else 50_000, width)
        array = zarr.create_array(partial, shape=(0, width), chunks=chunks, dtype=first.dtype, overwrite=True)
        for batch in batches:
            array.append(batch)
        partial.rename(path)
    return path


def held_out(name: str) -> np.ndarray:
    """10,000 more rows of the same kind, which are not in the array."""
    path_of(name)
    return np.load(DATA / f"{name}-held-out.npy")


def swiss_roll(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spread rows in 32 dimensions, and each one's arc length and height."""
    rng = np.random.default_rng(1)
    turn, height = np.pi * np.sqrt(rng.uniform(1.5**2, 4.5**2, count)), rng.uniform(0, 21, count)
    frame = np.linalg.qr(rng.normal(size=(32, 3)))[0].T
    rows = np.column_stack([turn * np.cos(turn), height, turn * np.sin(turn)]) @ frame
    return rows.astype(np.float32), np.column_stack(
        [(turn * np.hypot(1, turn) + np.arcsinh(turn)) / 2, height]
    )


def sparse_counts(count: int, features: int = 20_000, each: int = 500) -> sparse.csr_array:
    """Logarithms of counts, drawn for each row from a mixture of 40 topics."""
    rng = np.random.default_rng(0)
    topics = np.array(
        [rng.choice(features, 4096, p=rng.dirichlet(np.full(features, 0.05))) for _ in range(40)]
    )
    parts = []
    for size in np.diff([*range(0, count, 10_000), count]):
        drawn = rng.multinomial(each, rng.dirichlet(np.full(40, 0.1), size))
        columns = topics[
            np.repeat(np.tile(np.arange(40), size), drawn.ravel()), rng.integers(4096, size=size * each)
        ]
        places = np.arange(size, dtype=np.int32).repeat(each), columns.astype(np.int32)
        parts.append(sparse.csr_array((np.ones(size * each, np.float32), places), (size, features)).log1p())
    return sparse.vstack(parts, format="csr")
