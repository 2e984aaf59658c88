"""Batches over gRPC, beside other libraries' searches of the same landmarks in process.

A peer gets the lowest effort that reaches eigenfold's recall, all the cores, and the cheapest
Nyström sum: the textbook one over the k nearest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import faiss
import numpy as np

from benchmarks.inputs import DATA
from benchmarks.serving_processes import eigenfold_server
from eigenfold_core.kernels.beam import SCALE, WEIGHT
from eigenfold_core.projectors import load_projector
from eigenfold_core.projectors.nystrom import NystromProjector
from eigenfold_core.store import Store
from eigenfold_service.client import Client

Search = Callable[[np.ndarray, int, float], tuple[np.ndarray, np.ndarray]]  # to (squares, landmarks)
Peer = tuple[Search, Sequence[float]]  # and its efforts, rising

RECALL_ROWS = 2000
ROUNDS = 11


def _faiss(description: str, knob: str, efforts: Sequence[int], projector: NystromProjector) -> Peer:
    landmarks = projector.arrays["rows"]
    description = description.format(lists=4 * round(len(landmarks) ** 0.5))
    saved = DATA / f"{projector.version}-{description}.faiss"
    if not saved.exists():
        index = faiss.index_factory(landmarks.shape[1], description)
        index.train(landmarks[:: max(1, len(landmarks) // 200_000)])
        index.add(landmarks)
        faiss.write_index(index, str(saved))
    index = faiss.read_index(str(saved))

    def search(queries: np.ndarray, k: int, effort: float) -> tuple[np.ndarray, np.ndarray]:
        faiss.ParameterSpace().set_index_parameter(index, knob, effort)
        return index.search(queries, k)

    return search, efforts


def _pynndescent(projector: NystromProjector) -> Peer:
    from pynndescent import NNDescent

    index = NNDescent(np.array(projector.arrays["rows"]), random_state=0, parallel_batch_queries=True)
    index.prepare()

    def search(queries: np.ndarray, k: int, effort: float) -> tuple[np.ndarray, np.ndarray]:
        landmarks, distances = index.query(queries, k, epsilon=effort)
        return distances**2, landmarks

    return search, np.arange(0, 0.4, 0.005).tolist()


PEERS: dict[str, Callable[[NystromProjector], Peer]] = {
    "hnsw": partial(_faiss, "HNSW32", "efSearch", [*range(8, 64, 2), *range(64, 513, 8)]),
    "ivf": partial(_faiss, "IVF{lists},Flat", "nprobe", [*range(1, 32), *range(32, 257, 4)]),
    "pynndescent": _pynndescent,
}


def batches(store: Path, rows: np.ndarray, peers: Sequence[str]) -> None:
    projector = load_projector(Store(store).open())
    assert isinstance(projector, NystromProjector)
    k, sample = projector.record.n_neighbors, projector.prepare(rows[:RECALL_ROWS])[0]
    truth = faiss.knn(sample, projector.arrays["rows"], k)[1]

    def recall(found: np.ndarray) -> float:
        return float((truth[:, :, None] == found[:, None, :]).any(axis=2).mean())

    our_recall = recall(projector.index.average(sample, projector.arrays["values"], recorded=1024).chosen)
    print(f"{'':14}{'recall':>8}{'effort':>8}{'rows/s':>10}{'eigenfold over gRPC':>21}{'ratio':>8}")
    print(f"{'eigenfold':14}{our_recall:8.4f}")
    with eigenfold_server(store) as server, Client(server.address) as client:
        for name in peers:
            search, efforts = PEERS[name](projector)
            for effort in efforts:
                if (reached := recall(search(sample, k, effort)[1])) >= our_recall:
                    break
            contenders = (
                partial(_project_with, partial(search, k=k, effort=effort), projector),
                client.project,
            )
            seconds = [[_timed(contender, rows) for contender in contenders] for _ in range(1 + ROUNDS)]
            theirs, ours = len(rows) / np.median(seconds[1:], axis=0)
            print(f"{name:14}{reached:8.4f}{effort:8.3g}{theirs:10.0f}{ours:21.0f}{ours / theirs:8.2f}")


def _project_with(search: Callable[..., tuple], projector: NystromProjector, rows: np.ndarray) -> np.ndarray:
    arrays = projector.arrays
    squares, landmarks = search(projector.prepare(rows)[0])
    radii = arrays["radii"][landmarks]
    scales = np.sqrt(squares[:, [squares.shape[1] // 2]]) * radii[..., SCALE]
    weights = np.exp(-squares / scales) * radii[..., WEIGHT]
    weights /= weights.sum(axis=1, keepdims=True)
    raw = (weights[:, None, :] @ arrays["values"][landmarks])[:, 0] * projector.factors
    return raw @ arrays["rotation"] + arrays["offset"]


def _timed(project: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    sleep(0.2)  # until the last contender's idle threads stop spinning
    started = perf_counter()
    project(rows)
    return perf_counter() - started
