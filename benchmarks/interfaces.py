"""Start-up, each interface's cost, and a real input from end to end: python -m benchmarks.interfaces"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from sklearn.neighbors import KNeighborsClassifier

import eigenfold
from benchmarks import accuracy, peer
from benchmarks.inputs import DATA, fashion, path_of
from benchmarks.measure import best_of, command, print_header, print_machine, print_row, timed
from benchmarks.serving_processes import eigenfold_server


def run(*words: object, **environment: str) -> None:
    line = [sys.executable, "-m", "eigenfold", *map(str, words)]
    subprocess.run(line, env=os.environ | environment, check=True, capture_output=True)


def start_up(folder: Path) -> None:
    print(f"--help: {best_of(10, run, '--help'):.2f} s")
    print(f"first demo, compiling: {timed(run, 'demo', folder, NUMBA_CACHE_DIR=str(folder / 'cache')):.1f} s")
    print(f"second demo: {timed(run, 'demo', folder, NUMBA_CACHE_DIR=str(folder / 'cache')):.1f} s\n")


def interfaces(folder: Path) -> None:
    steps = (
        "fit",
        "estimator",
        "fit (CLI)",
        "project",
        "project (CLI)",
        "project (gRPC)",
        "diagnose",
        "report (CLI)",
    )
    print_header(("rows", *steps))
    eigenfold.fit(zarr.open_array(path_of("shifted"), mode="r")[:20_000])
    for count in (2000, 100_000, 1_000_000):
        rows, store = zarr.open_array(path_of("shifted"), mode="r")[:count], folder / f"store-{count}"
        zarr.create_array(source := folder / f"{count}.zarr", data=rows, chunks=(min(count, 50_000), 64))
        repeats = 3 if count < 10_000 else 1
        seconds = [
            best_of(repeats, eigenfold.fit, rows),
            best_of(repeats, eigenfold.DiffusionMap(16).fit, rows),
        ]
        seconds += [
            command("fit", source, store).seconds,
            best_of(repeats, eigenfold.load(store).project, rows),
        ]
        seconds.append(command("project", store, source, folder / f"out-{count}").seconds)
        with eigenfold_server(store) as server, eigenfold.Client(server.address) as client:
            seconds.append(best_of(repeats, client.project, rows))
        seconds += [timed(eigenfold.diagnose, source), command("report", store, folder / "page.html").seconds]
        print_row(f"{count:,}", *(f"{s:.2f} s" for s in seconds))


def real_input(folder: Path) -> None:
    """Fashion-MNIST through the command and the server, and scipy's exact embedding with textbook Nyström."""
    (train, labels), (test, truth) = fashion("train"), fashion("t10k")

    def score(fitted: np.ndarray, new: np.ndarray) -> str:
        return f"{KNeighborsClassifier(10).fit(fitted, labels).score(new, truth):.2%}"

    command("fit", path_of("fashion"), folder / "fashion")
    model = eigenfold.load(folder / "fashion")
    with eigenfold_server(folder / "fashion") as server, eigenfold.Client(server.address) as client:
        print(
            f"\n10-NN accuracy, ours: {score(np.asarray(model.embedding), client.project(test).coordinates)}"
        )
    indices, distances = accuracy.exact_neighbors(train, train, peer.K)
    gaps, vectors, roots = true = accuracy.true_eigenpairs(indices, distances, False)
    psi = (vectors / roots[:, None])[:, : peer.COMPONENTS]
    reach, near = KNeighborsClassifier(peer.K).fit(train, labels).kneighbors(test)
    scale = distances[:, peer.K // 2]
    weights = np.exp(-(reach**2) / (reach[:, [peer.K // 2]] * scale[near]))
    projected = np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), psi[near])
    print(f"scipy on exact neighbours: {score(psi * (1 - gaps[: peer.COMPONENTS]), projected)}")
    values, columns = accuracy.errors(1 - model.eigenvalues, np.asarray(model.embedding), true)
    print(f"against the exact graph, 1 - λ is off by up to {values:.1%}, a vector by up to {columns:.1%}")


if __name__ == "__main__":
    print_machine("numba", "grpcio")
    path_of("shifted")
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        for part in (start_up, interfaces, real_input):
            part(Path(scratch))
