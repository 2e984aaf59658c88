"""Inputs and settings that nothing was tuned to: python -m benchmarks.unseen [ROWS ...]"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import anndata
import numpy as np
import zarr
from pynndescent import NNDescent
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import eigenfold
from benchmarks import accuracy, peer
from benchmarks.inputs import DATA, path_of, sparse_counts
from benchmarks.measure import best_of, command, print_header, print_machine, print_row, timed
from benchmarks.serving_processes import eigenfold_server

_EXACT_UP_TO = 10_000  # rows, for which the peer is quicker without an index
_RECALL = 0.98
_PROJECTED = 20_000  # rows
_INTERFACES = "estimator", "fit (CLI)", "project, rows/s", "gRPC, rows/s"
_BREADTHS = (1, 1.25, 1.5, 2, 2.5, 3, 4)  # of pynndescent's lists, relative to the neighbours wanted


def sentences(count: int) -> np.ndarray:
    """There are only 100,000; for more, other rows stand in."""
    rows = zarr.open_array(path_of("sentences"), mode="r")
    return rows[:count] if count <= rows.shape[0] else turned(count)


def turned(count: int) -> np.ndarray:
    return zarr.open_array(path_of("turned-1m"), mode="r")[:count]


def uneven_clusters(count: int) -> np.ndarray:
    """Sizes that fall like 1 / rank², and spreads from 0.3 to 3."""
    rng, shares = np.random.default_rng(0), np.arange(1, 41) ** -2.0
    labels = rng.choice(40, count, p=shares / shares.sum())
    rows = (
        2 * rng.normal(size=(40, 12))[labels]
        + rng.normal(size=(count, 12)) * 3 ** rng.uniform(-1, 1, (40, 1))[labels]
    )
    return (rows @ np.linalg.qr(rng.normal(size=(96, 12)))[0].T).astype(np.float32)


def with_copies(count: int) -> np.ndarray:
    rows = turned(count)
    rows[-3 * count // 10 :] = rows[np.random.default_rng(0).integers(count // 2, size=3 * count // 10)]
    return rows


def in_tiny_chunks(count: int) -> zarr.Array:
    return zarr.create_array(tempfile.mkdtemp(), data=turned(count), chunks=(100, 128))


CASES: dict[str, tuple[Callable[[int], Any], dict[str, Any]]] = {
    "sentences, cosine": (sentences, {"metric": "cosine"}),
    "sparse counts, pca 50": (lambda count: sparse_counts(count, each=200), {"pca": 50}),
    "uneven clusters": (uneven_clusters, {}),
    "30% copies": (with_copies, {}),
    "2 components": (turned, {"n_components": 2}),
    "64 components": (turned, {"n_components": 64}),
    "50 neighbours": (turned, {"n_neighbors": 50}),
    "chunks of 100 rows": (in_tiny_chunks, {}),
}


def peers_graph(rows: np.ndarray, metric: str, k: int, breadth: float) -> tuple[np.ndarray, np.ndarray]:
    if len(rows) <= _EXACT_UP_TO:
        return NearestNeighbors(n_neighbors=k, metric=metric).fit(rows).kneighbors()[::-1]
    graph = NNDescent(rows, metric, n_neighbors=round(breadth * (k + 1)), random_state=0).neighbor_graph
    return graph[0][:, 1 : k + 1], graph[1][:, 1 : k + 1]


def by_peer(
    data: Any, metric: str = "euclidean", pca: int = 0, n_components: int = 16, n_neighbors: int = 15
) -> tuple[float, float]:
    """Seconds and recall, in memory and storing nothing. Only the search that reaches the recall is timed."""
    started = perf_counter()
    rows = PCA(pca, svd_solver="arpack").fit_transform(data) if pca else data[:]
    preparing = perf_counter() - started
    compared = normalize(rows) if metric == "cosine" else rows
    for breadth in _BREADTHS:
        started = perf_counter()
        indices, distances = peers_graph(rows, metric, n_neighbors, breadth)
        searching = perf_counter() - started
        distances = np.sqrt(2 * np.abs(distances)) if metric == "cosine" else distances
        if (recall := accuracy.recall_of(compared, indices)) >= _RECALL:
            break
    started = perf_counter()
    weights = peer.kernel(indices.astype(np.int32), np.maximum(distances, 1e-6))
    order = sparse.csgraph.reverse_cuthill_mckee(weights, symmetric_mode=True)
    peer.by_eigsh(weights[order][:, order], n_components, 1e-4)
    return preparing + searching + perf_counter() - started, recall


def by_us(data: Any, **settings: Any) -> tuple[float, float]:
    started = perf_counter()
    recall = eigenfold.fit(data, **settings).report.recall
    return perf_counter() - started, recall


def through_interfaces(data: Any, folder: Path, **settings: Any) -> list[str]:
    """The estimator's and the command's fit, and rows projected a second in process and over gRPC."""
    options = {name: settings.pop(name) for name in ["pca"] if name in settings}
    estimator = eigenfold.DiffusionMap(**{"n_components": 16} | settings, options=options)
    source = data.store.root if isinstance(data, zarr.Array) else folder / "rows.zarr"
    if sparse.issparse(data):
        anndata.AnnData(data).write_zarr(source)
    elif isinstance(data, np.ndarray):
        zarr.create_array(source, data=data, chunks=(min(len(data), 50_000), data.shape[1]))
    flags = [f"--{name.removeprefix('n_')}={value}" for name, value in (settings | options).items()]
    fits = timed(estimator.fit, data), command("fit", source, folder / "store", *flags).seconds
    rows, model = data[:_PROJECTED], eigenfold.load(folder / "store")
    with eigenfold_server(folder / "store") as server, eigenfold.Client(server.address) as client:
        rates = [rows.shape[0] / best_of(2, place.project, rows) for place in (model, client)]
    return [*(f"{seconds:.2f} s" for seconds in fits), *(f"{rate:,.0f}" for rate in rates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[2000, 100_000])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--fit-only", action="store_true", help="leave out the other interfaces")
    options = parser.parse_args()
    print_machine("pynndescent", "scipy")
    print_header(("input", "rows", "peer", "eigenfold", "speed", "their recall", "ours", *_INTERFACES))
    with tempfile.TemporaryDirectory(dir=DATA) as tempfile.tempdir:
        for name in options.only:
            make, settings = CASES[name]
            for run in (by_peer, by_us):
                run(make(_EXACT_UP_TO + 2000), **settings)
            for count in options.rows:
                data, repeats = make(count), 3 if count <= _EXACT_UP_TO else 1
                theirs, ours = (
                    min(run(data, **settings) for _ in range(repeats)) for run in (by_peer, by_us)
                )
                seconds = f"{theirs[0]:.2f} s", f"{ours[0]:.2f} s", f"{theirs[0] / ours[0]:.1f}x"
                with tempfile.TemporaryDirectory() as folder:
                    others = [] if options.fit_only else through_interfaces(data, Path(folder), **settings)
                print_row(name, f"{count:,}", *seconds, f"{theirs[1]:.3f}", f"{ours[1]:.3f}", *others)


if __name__ == "__main__":
    main()
