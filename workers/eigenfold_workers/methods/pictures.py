"""t-SNE by openTSNE and UMAP by umap-learn, on our graph and from our spectral coordinates.

These are for looking at: the sizes of clusters and the distances between them mean nothing.
"""

import math
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.extras import optional
from eigenfold_core.kernels.lists import nodes_in, squares_in
from eigenfold_core.preparation import Preparation
from eigenfold_core.projectors import load_projector
from eigenfold_core.settings import ModelSettings
from eigenfold_core.store import Version
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.landmarks.choice import Chosen, landmark_count
from eigenfold_workers.methods import spectral
from eigenfold_workers.methods.base import Fitted, Job, Needs
from eigenfold_workers.methods.laid_out import Layout, fit_landmarks
from eigenfold_workers.methods.stages import Stages
from eigenfold_workers.solve.rounds import solve

_LIBRARIES = {"tsne": "openTSNE", "umap": "umap"}
_LIBRARY_BYTES = 500_000_000  # its code, and what it compiles
_BYTES_PER_EDGE = 120
_THREADED_FROM = 3000  # landmarks
_START_TOLERANCE = 0.05


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    if find_spec(library := _LIBRARIES[settings.method]) is None:
        optional(library, "pictures")
    if settings.n_components > 3:
        raise InputError(f"{settings.method} draws pictures, of at most 3 components; ask for fewer")
    if settings.method == "tsne" and n_rows <= settings.perplexity + 1:
        raise InputError(f"{n_rows} rows are too few for perplexity = {settings.perplexity:g}; lower it")
    graph = spectral.needs(n_rows, n_features, _for_graph(settings, n_rows))
    return graph + Needs(_LIBRARY_BYTES + 4096 * _bytes_each(settings), 0, 0, 20 + n_rows * 1e-3)


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    count = landmark_count(n_rows, n_features, _for_graph(settings, n_rows).n_neighbors, settings, budget)
    most = (budget.lone_task_bytes - _LIBRARY_BYTES) // _bytes_each(settings)
    if count > most and settings.landmarks != "auto":
        needed = _LIBRARY_BYTES + count * _bytes_each(settings)
        raise budget.refusal(f"{settings.method} on {count:,} landmarks", needed, "keep fewer landmarks")
    return min(count, most)


def fit(job: Job) -> Fitted:
    runner, settings = job.runner, _for_graph(job.settings, job.scan.n_distinct)
    stages = Stages(job, settings)
    earlier = job.previous if job.previous and job.previous.manifest.settings == job.settings else None
    threads = runner.budget.threads if runner.budget.is_cluster else runner.budget.slots

    def lay_out(chosen: Chosen) -> Layout:
        if earlier:
            start = runner.one(_earlier_layout, chosen, earlier, stages.prepare)
        else:
            pairs = solve(runner, job.journal, chosen.nodes, chosen.walk, settings, None)
            start = pairs.vectors.whole("vectors")[:, : settings.n_components]
        used = threads if len(start) > _THREADED_FROM else 1
        coordinates = runner.one(_optimise, chosen, start, settings, earlier is not None, used)
        return Layout(coordinates, {"solver": _LIBRARIES[settings.method], "residuals": [], "errors": []})

    count = landmarks(len(stages.nodes), stages.nodes.n_features, job.settings, runner.budget)
    return fit_landmarks(stages, count, "median", lay_out)


def _for_graph(settings: ModelSettings, n_rows: int) -> ModelSettings:
    changes = {"bandwidth": "adaptive", "tolerance": max(settings.tolerance, _START_TOLERANCE)}
    if settings.method == "tsne":
        most = min(n_rows, settings.landmarks) if isinstance(settings.landmarks, int) else n_rows
        changes["n_neighbors"] = max(min(math.ceil(3 * settings.perplexity), most - 1), 2)
    return settings.model_copy(update=changes)


def _bytes_each(settings: ModelSettings) -> int:
    return 500 + _BYTES_PER_EDGE * _for_graph(settings, 10**6).n_neighbors


def _earlier_layout(chosen: Chosen, earlier: Version, prepare: Preparation) -> np.ndarray:
    """Where the version before puts today's landmarks."""
    projector, table = load_projector(earlier), chosen.nodes.table
    ours, theirs = prepare.arrays(), projector.prepare.arrays()
    is_alike = all(np.array_equal(ours[name], theirs[name]) for name in ours)
    blocks = (table.get(block, "rows") for block in table.blocks)
    if is_alike or prepare.metric in ("jaccard", "hamming"):
        return np.vstack([projector.extend(rows)[0] for rows in blocks])
    return np.vstack([projector.extend(projector.prepare(prepare.restore(rows))[0])[0] for rows in blocks])


def _optimise(
    chosen: Chosen, start: np.ndarray, settings: ModelSettings, is_refit: bool, threads: int
) -> np.ndarray:
    lists = chosen.graph.lists.whole("lists")[:, : chosen.graph.k]
    near, distances = nodes_in(lists).astype(np.int32), np.sqrt(squares_in(lists))
    spread = math.sqrt(start.var(axis=0).sum())
    start = start + np.random.default_rng(settings.seed).normal(scale=1e-3 * spread, size=start.shape)
    with warnings.catch_warnings(action="ignore"):  # of features that go unused, such as its own transform
        if settings.method == "tsne":
            drawn = _tsne(near, distances, start, settings, is_refit, threads)
        else:
            drawn = _umap(near, distances, start, settings, is_refit)
    found = np.asarray(drawn, np.float64)
    found -= found.mean(axis=0)
    # A picture's size means nothing, so a re-fit keeps the one it had.
    return found * (spread / math.sqrt(found.var(axis=0).sum()) if is_refit else 1)


def _tsne(
    near: np.ndarray,
    distances: np.ndarray,
    start: np.ndarray,
    settings: ModelSettings,
    is_refit: bool,
    threads: int,
) -> np.ndarray:
    library = optional("openTSNE", "pictures")
    index = optional("openTSNE.nearest_neighbors", "pictures").PrecomputedNeighbors(
        near, distances.astype(float)
    )
    affinities = library.affinity.PerplexityBasedNN(
        perplexity=settings.perplexity, knn_index=index, n_jobs=threads
    )
    stages = {"early_exaggeration_iter": 0, "n_iter": 150} if is_refit else {}
    method = {"negative_gradient_method": "bh"} if settings.n_components == 3 else {}
    tsne = library.TSNE(settings.n_components, n_jobs=threads, random_state=settings.seed, **stages, **method)
    return tsne.fit(
        affinities=affinities, initialization=start if is_refit else start * 1e-4 / start[:, 0].std()
    )


def _umap(
    near: np.ndarray, distances: np.ndarray, start: np.ndarray, settings: ModelSettings, is_refit: bool
) -> np.ndarray:
    """On one thread, so that the seed decides the result. It counts a row as its own neighbour."""
    own = np.arange(len(near), dtype=np.int32)
    graph = np.column_stack([own, near]), np.column_stack([np.zeros(len(own), np.float32), distances])
    umap = optional("umap", "pictures").UMAP(
        n_neighbors=near.shape[1] + 1,
        n_components=settings.n_components,
        min_dist=settings.min_dist,
        **(_umap_resuming(near, start) if is_refit else {}),
        init=start.astype(np.float32),
        precomputed_knn=graph,
        force_approximation_algorithm=True,
        random_state=settings.seed,
    )
    return umap.fit_transform(start)


def _umap_resuming(near: np.ndarray, start: np.ndarray) -> dict[str, Any]:
    """Keywords that make umap-learn go on from `start` with small steps.

    By default it stretches each axis of a start to a span of 10, which makes every picture square.
    It cannot be told to leave a start alone, so it is asked for about the edge length that this one has.
    """
    strong = near[:, : math.ceil(near.shape[1] / 2)]  # its median is weighted towards the nearer neighbours
    return {
        "compatibility_layout": False,
        "optimizer": "compatibility",  # that of the first fit
        "init_rescale": "graph_edge",
        "init_scale_factor": float(np.median(np.linalg.norm(start[strong] - start[:, None], axis=2))),
        "learning_rate": 0.02,
        "n_epochs": 50,
    }
