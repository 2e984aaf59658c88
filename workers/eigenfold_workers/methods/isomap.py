"""Landmark Isomap (de Silva and Tenenbaum, 2003): classical scaling of geodesics from a set of sources.

Small inputs have every node as a source, which is Isomap itself. Nothing is ever n x n beyond that.
"""

import numpy as np
from scipy.spatial.distance import cdist

from eigenfold_core.projectors import PROJECTOR
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.geodesics import geodesics
from eigenfold_workers.landmarks.choice import Chosen, choose_landmarks, landmark_count
from eigenfold_workers.landmarks.index import build_index
from eigenfold_workers.landmarks.values import Valuation
from eigenfold_workers.methods.base import SPARE, Fitted, Job, Needs, check_spread
from eigenfold_workers.methods.scaling import USUAL_LANDMARKS, carried, followed_by, triangulation
from eigenfold_workers.methods.stages import Placed, Stages, graph_needs
from eigenfold_workers.principal import decorrelated
from eigenfold_workers.solve.operator import strips

_PATHS = 8_000_000  # nodes times sources that take about a second
_COMPARED_SOURCES = 256


def source_count(n_nodes: int, n_components: int) -> int:
    return min(n_nodes, max(min(USUAL_LANDMARKS, _PATHS // n_nodes), 64, 2 * carried(n_components)))


def needs(n_rows: int, n_features: int, settings: ModelSettings) -> Needs:
    sources = source_count(max(n_rows, 1), settings.n_components)
    solving = 4 * (sources + 128 + carried(settings.n_components)) + 6 * settings.n_neighbors
    own = Needs(24 * sources**2, 0, 4 * sources**2, n_rows * sources * 4e-7)
    return graph_needs(n_rows, n_features, settings, solving) + own


def landmarks(n_rows: int, n_features: int, settings: ModelSettings, budget: Budget) -> int:
    return landmark_count(n_rows, n_features, settings.n_neighbors, settings, budget)


def fit(job: Job) -> Fitted:
    runner, draft, settings = job.runner, job.draft, job.settings.model_copy(update={"bandwidth": "adaptive"})
    stages = Stages(job, settings)
    everything, scale = stages.everything(), stages.prepare.scale
    nodes, walk, shown = everything.nodes, everything.walk, slice(settings.n_components)

    def solve() -> Placed:
        count = source_count(len(nodes), settings.n_components)
        lowest = runner.map(_lowest_hashes, nodes.table.blocks, of=everything, count=count)
        hashes, sources = map(np.concatenate, zip(*lowest, strict=True))
        sources = np.sort(sources[np.argsort(hashes)[:count]])  # by hash, so that a re-fit keeps most
        paths = geodesics(runner, walk.table, sources)
        among = np.hstack([table.take("distances", sources) for table in paths]).astype(np.float64)
        among = np.minimum(among, among.T)
        coefficients, residuals = triangulation(
            among**2 / -2, settings.n_components, carried(settings.n_components)
        )
        coefficients[:-1] /= -2

        rough = nodes.table.like("carried")
        unreached = sum(
            runner.map(_triangulate, rough.blocks, paths=paths, coefficients=coefficients, out=rough)
        )
        raw = min(settings.n_components + SPARE, len(residuals))
        scores, deviations, affine = decorrelated(runner, rough, raw)
        check_spread(deviations[0] / scale)
        vectors = nodes.table.like("vectors", durable=True)
        runner.map(_rescale, vectors.blocks, scores=scores, factors=deviations / scale, out=vectors)

        kept = landmark_count(len(nodes), nodes.n_features, everything.graph.k, settings, runner.budget)
        chosen = choose_landmarks(runner, everything, kept, settings, stages.row_cost) or everything
        is_exact = chosen is everything and count == len(nodes) and not (unreached or stages.rule.mutual)
        record = build_index(
            runner, chosen, draft, settings, "geodesic" if is_exact else "barycentric", stages.rule
        )
        if is_exact:
            every = np.hstack([table.whole("distances") for table in paths])
            draft.write(PROJECTOR, geodesics=every, coefficients=followed_by(coefficients, affine) / scale)
        valuation = Valuation(nodes, chosen, draft, record, settings.metric)
        if unreached:
            vectors = valuation.place_islands(runner, vectors, rough, np.ones(raw))
        valuation.write_values(runner, vectors)
        for table in (*paths, rough, scores):
            table.drop()
        report = {
            "solver": "direct",
            "residuals": residuals[shown],
            "errors": residuals[shown],
            "residual_variance": _residual_variance(among, vectors.take("vectors", sources)[:, shown]),
            "landmarks": len(chosen.nodes),
            "projection_error": runner.one(
                valuation.projection_error, vectors, np.ones(settings.n_components)
            ),
        }
        report = {name: np.asarray(value).tolist() for name, value in report.items()}
        variances = (deviations / scale) ** 2
        return Placed(
            vectors=vectors, record=record, arrays=draft.arrays, report=report, eigenvalues=variances
        )

    placed = stages.last("solve", walk, solve)
    return Fitted(
        vectors=stages.by_row(placed.vectors),
        factors=np.ones(len(placed.eigenvalues)),
        eigenvalues=placed.eigenvalues,
        projector=placed.record,
        report=stages.report(everything) | placed.report,
    )


def _lowest_hashes(block: int, of: Chosen, count: int) -> tuple[np.ndarray, np.ndarray]:
    """An island may have no path to the rest, so it is never a source."""
    hashes, linked = of.nodes.table.get(block, "hashes"), np.flatnonzero(of.walk.table.get(block, "mass"))
    lowest = linked[np.argsort(hashes[linked])[:count]]
    return hashes[lowest], of.nodes.table.starts[block] + lowest


def _triangulate(block: int, paths: list[Table], coefficients: np.ndarray, out: Table) -> int:
    """A node that no path reaches waits at the centre, with a mass of 0. Returns how many do."""
    parts = [table.get(block, "distances") for table in paths]
    is_reached = np.isfinite(parts[0][:, 0])
    rough = np.empty((len(parts[0]), coefficients.shape[1]), np.float32)
    for strip in strips(len(rough)):
        distances = np.hstack([part[strip] for part in parts], dtype=np.float64)
        distances[~is_reached[strip]] = 0
        rough[strip] = (distances**2 @ coefficients[:-1] + coefficients[-1]) * is_reached[strip, None]
    out.put(block, mass=is_reached, **{"0": rough})
    return int(np.sum(~is_reached))


def _rescale(block: int, scores: Table, factors: np.ndarray, out: Table) -> None:
    out.put(block, vectors=scores.get(block, "vectors") * factors.astype(np.float32))


def _residual_variance(geodesic: np.ndarray, coordinates: np.ndarray) -> list[float]:
    """1 - R² between the sources' geodesic distances and those in their first 1, 2, ... coordinates."""
    some = np.linspace(0, len(geodesic) - 1, min(_COMPARED_SOURCES, len(geodesic))).astype(int)
    pairs, squares, found = np.triu_indices(len(some), 1), 0.0, []
    wanted = geodesic[np.ix_(some, some)][pairs]
    for column in coordinates[some].T.astype(np.float64):
        squares = squares + cdist(column[:, None], column[:, None], "sqeuclidean")[pairs]
        with np.errstate(invalid="ignore", divide="ignore"):
            found.append(float(np.nan_to_num(1 - np.corrcoef(np.sqrt(squares), wanted)[0, 1] ** 2)))
    return found
