"""The other methods beside scikit-learn and dask-ml, and at a million rows: python -m benchmarks.methods"""

import argparse
import tempfile
import time

import dask.array
import numpy as np
import zarr
from sklearn import decomposition, manifold

import eigenfold
from benchmarks.inputs import DATA, path_of, sparse_counts, swiss_roll
from benchmarks.measure import best_of, command, print_header, print_machine, print_row, timed

# The peer, and about the most rows that it finishes in two minutes.
PEERS = {
    "isomap": (manifold.Isomap(n_neighbors=15, n_jobs=-1), 20_000),
    "lle": (manifold.LocallyLinearEmbedding(n_neighbors=15, n_jobs=-1, random_state=0), 150_000),
    "ltsa": (
        manifold.LocallyLinearEmbedding(n_neighbors=15, method="ltsa", n_jobs=-1, random_state=0),
        50_000,
    ),
}


def explained(coordinates: np.ndarray, truth: np.ndarray) -> str:
    """R² of arc length and of height, under an affine fit."""
    basis = np.column_stack([np.asarray(coordinates, float), np.ones(len(truth))])
    left = (truth - basis @ np.linalg.lstsq(basis, truth)[0]).var(axis=0) / truth.var(axis=0)
    return ", ".join(f"{1 - share:.4f}" for share in left)


def manifolds() -> None:
    print_header(("method", "rows", "scikit-learn", "eigenfold", "speed", "their R²", "our R²"))
    for method, (peer, count) in PEERS.items():
        (rows, truth), settings = swiss_roll(count), {"method": method, "n_components": 2}
        peer.fit(rows[:1000])
        eigenfold.fit(rows[:12_000], **settings)
        theirs, started = timed(peer.fit, rows), time.perf_counter()
        embedding = np.asarray(eigenfold.fit(rows, **settings).embedding)
        ours = time.perf_counter() - started
        scores = explained(peer.embedding_, truth), explained(embedding, truth)
        print_row(method, f"{count:,}", f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.0f}x", *scores)


def million() -> None:
    print_header(("method", "time", "peak memory", "R² of fitted rows", "R² of 10,000 new rows"))
    rows, truth = swiss_roll(1_010_000)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        zarr.create_array(source := f"{folder}/roll.zarr", data=rows[10_000:], chunks=(50_000, rows.shape[1]))
        for method in ("isomap", "ltsa", "lle", "kernel-pca"):
            run = command(
                "fit", source, f"{folder}/{method}", "--method", method, "--components", 2, "--memory", "2GB"
            )
            model = eigenfold.load(f"{folder}/{method}")
            new = model.project(rows[:10_000]).coordinates
            scores = explained(model.embedding, truth[10_000:]), explained(new, truth[:10_000])
            print_row(method, f"{run.seconds:.1f} s", f"{run.peak_bytes / 1e9:.2f} GB", *scores)


def pca() -> None:
    from dask_ml.decomposition import PCA as DaskPCA

    def by_scikit_learn(data: object, solver: str, count: int) -> None:
        rows = zarr.open_array(data, mode="r")[:] if isinstance(data, str) else data
        decomposition.PCA(count, svd_solver=solver, random_state=0).fit_transform(rows)

    def by_dask_ml(path: str, count: int) -> None:
        DaskPCA(count, svd_solver="full").fit_transform(dask.array.from_zarr(path)).compute()

    print_header(("input", "scikit-learn's best", "dask-ml", "eigenfold", "speed"))
    for name, data, solver, count in (
        ("fashion", str(path_of("fashion")), "covariance_eigh", 16),
        ("turned-1m", str(path_of("turned-1m")), "covariance_eigh", 16),
        ("100,000 x 20,000 sparse counts", sparse_counts(100_000), "arpack", 50),
    ):
        theirs = best_of(2, by_scikit_learn, data, solver, count)
        chunked = timed(by_dask_ml, data, count) if isinstance(data, str) else None
        ours = best_of(2, eigenfold.fit, data, method="pca", n_components=count)
        speeds = f"{theirs / ours:.1f}x" + (f", {chunked / ours:.1f}x" if chunked else "")
        print_row(
            name, f"{theirs:.2f} s ({solver})", f"{chunked:.2f} s" if chunked else "", f"{ours:.2f} s", speeds
        )


if __name__ == "__main__":
    parts = {"manifolds": manifolds, "million": million, "pca": pca}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    print_machine("scikit-learn", "dask-ml")
    for part in parser.parse_args().parts:
        parts[part]()
        print()
