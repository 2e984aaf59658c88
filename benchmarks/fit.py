"""The whole fit beside the peer's, from Zarr to Zarr: python -m benchmarks.fit [INPUT ...]"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import zarr

import eigenfold
from benchmarks import accuracy, peer
from benchmarks.inputs import DATA, path_of
from benchmarks.measure import in_own_process, print_header, print_machine, print_row, timed
from eigenfold_core.errors import ResourceError

# For each input the quicker of the peer's two solvers, at the least effort that is accurate to 1%.
PEERS = {"fashion": ("eigsh", 1e-4), "shifted": ("eigsh", 1e-4), "roll": ("lobpcg", 10)}
_WARM_UP_ROWS = 20_000


def run_ours(source: str, output: str, repeats: int, settings: dict[str, str]) -> float:
    eigenfold.fit(zarr.open_array(source, mode="r")[:_WARM_UP_ROWS], **settings)
    times = []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        times.append(timed(eigenfold.fit, source, output, **settings))
    return min(times)


def run_peer(source: str, output: str, repeats: int, solver: str, effort: float) -> dict[str, float]:
    peer.fit(source, output, solver, effort, _WARM_UP_ROWS)
    return min(
        (peer.fit(source, output, solver, effort) for _ in range(repeats)), key=lambda run: sum(run.values())
    )


def run_scanpy(source: str) -> float:
    peer.by_scanpy(source, _WARM_UP_ROWS)
    return timed(peer.by_scanpy, source)


def compare(name: str, folder: Path, repeats: int, scanpy: str | None) -> None:
    source = path_of(name)
    theirs = in_own_process(run_peer, source, folder / "peer", repeats, *PEERS[name])
    data, peer_seconds = zarr.open_array(source, mode="r")[:], sum(theirs.result.values())

    def report(who: str, seconds: float, peak: int, *result: np.ndarray) -> None:
        indices, distances, gaps, embedding = map(np.asarray, result)
        values, vectors = accuracy.errors(
            gaps, embedding, accuracy.true_eigenpairs(indices, distances, name == "roll")
        )
        speed = f"{seconds:.1f} s", f"{peer_seconds / seconds:.1f}x", f"{peak / 1e9:.2f} GB"
        print_row(
            name, who, *speed, f"{accuracy.recall(data, distances):.4f}", f"{values:.3%}", f"{vectors:.2%}"
        )

    half, runs = f"{theirs.peak_bytes // 2_000_000}MB", {}
    for who, settings in {"eigenfold": {}, f"eigenfold in {half}": {"memory": half}}.items():
        try:
            eigenfold.plan(source, **settings)
        except ResourceError as refusal:
            print(f"{who}: {refusal}")
            continue
        run = in_own_process(run_ours, source, folder / who, repeats, settings)
        runs[who] = run, eigenfold.load(folder / who)
    if scanpy:
        run = in_own_process(run_scanpy, source, python=scanpy)
        print_row(
            name,
            "scanpy",
            f"{run.result:.1f} s",
            f"{peer_seconds / run.result:.1f}x",
            f"{run.peak_bytes / 1e9:.2f} GB",
            "",
            "",
            "",
        )
    group = zarr.open_group(folder / "peer", mode="r")
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in theirs.result.items())
    stored = (group[array][:] for array in ("indices", "distances", "gaps", "embedding"))
    report(f"pynndescent + {PEERS[name][0]} ({stages})", peer_seconds, theirs.peak_bytes, *stored)
    for who, (run, model) in runs.items():
        report(who, run.result, run.peak_bytes, *model.neighbors(), 1 - model.eigenvalues, model.embedding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument(
        "--repeats", type=int, default=1, help="timed runs of each contender; the best counts"
    )
    parser.add_argument("--scanpy", metavar="PYTHON", help="also time scanpy 1.13, in this interpreter")
    options = parser.parse_args()
    print_machine("numba", "pynndescent", "scipy", "pyamg")
    print_header(
        ("input", "pipeline", "time", "speed", "peak memory", "recall", "error of 1-λ", "error of vectors")
    )
    for name in options.inputs:
        path_of(name)
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            compare(name, Path(folder), options.repeats, options.scanpy)


if __name__ == "__main__":
    main()
