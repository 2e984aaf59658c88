"""What must not grow with the rows: tasks for each block, the driver's traffic, and the width of ids."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import eigenfold
from eigenfold_core.location import Folder
from eigenfold_core.preparation import Preparation
from eigenfold_core.settings import ModelSettings
from eigenfold_workers.execution.budget import Budget
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.mail import gather
from eigenfold_workers.execution.runner import ThreadRunner
from eigenfold_workers.execution.scratch import Scratch
from eigenfold_workers.graph.adjacency import EdgeRule
from eigenfold_workers.graph.cells import Nodes, build_nodes
from eigenfold_workers.graph.neighbors import build_graph, survey
from eigenfold_workers.graph.refine import refine
from eigenfold_workers.graph.walk import build_walk
from eigenfold_workers.inputs import open_input
from eigenfold_workers.inputs.scan import scan
from eigenfold_workers.solve.rounds import solve
from reference import blobs, rectangle
from scale.harness import saved


@pytest.fixture
def steps_of(tmp_path, monkeypatch):
    """For each step of a fit: its tasks, and the bytes that a cluster's driver would send and receive."""
    run, steps = ThreadRunner._run, []

    def record(runner, name, calls):
        results = run(runner, name, calls)
        steps.append((len(calls), len(pickle.dumps((calls, results)))))
        return results

    def fit(n_rows, blocks):
        steps.clear()
        monkeypatch.setattr(Budget, "local", lambda *_: Budget(blocks, 10**9, 0, 10**9))
        data = saved(rectangle(n_rows, (1.7, 1.3, 1)), tmp_path / "rows.zarr", overwrite=True)
        eigenfold.fit(data, n_components=4)
        return np.array(steps).T

    monkeypatch.setattr(ThreadRunner, "_run", record)
    return fit


def test_tasks_grow_like_the_blocks(steps_of):
    (few, _), (many, _) = steps_of(66_000, blocks=4), steps_of(66_000, blocks=16)
    assert (few.max(), many.max()) == (4, 16)
    assert many.sum() <= 1.25 * 4 * few.sum()


def test_not_even_one_number_for_each_row_passes_through_the_driver(steps_of):
    (_, small), (_, large) = steps_of(20_000, blocks=2), steps_of(120_000, blocks=2)
    assert large.max() - small.max() < 4 * 100_000


@pytest.fixture
def runner(tmp_path):
    with closing(ThreadRunner(Budget(3, 10**8, 0, 10**8), Scratch(Folder(tmp_path)))) as runner:
        yield runner


class ShiftedNodes(Nodes):
    """The last nodes of a far larger input."""

    def __len__(self):
        return self.table.size - self.table.starts[0]


def shifted(nodes, first):
    table = nodes.table.model_copy(update={"starts": [first + start for start in nodes.table.starts]})
    layout = table.scratch.table("layout")
    replace(nodes.cells(), starts=nodes.cells().starts + first).write(layout)
    return ShiftedNodes(**dict(nodes) | {"table": table, "layout": layout})


def whole(table, column):
    return np.concatenate([table.get(block, column) for block in table.blocks])


@pytest.mark.parametrize("first", [2**31 - 7000, 4 * 10**9 - 14_000])
def test_graph_and_eigenvectors_are_the_same_with_node_ids_past_31_bits(first, runner):
    settings, rows = ModelSettings(n_components=3), blobs([9000, 5000], apart=30)
    scanned = scan(runner, open_input(rows).source, needs_direction=False)
    nodes = build_nodes(runner, scanned, Preparation.choose(scanned.sample, "euclidean"), 0, 1000, None)
    truth, extent = survey(runner, nodes, settings)
    assert len(nodes.table.blocks) == 3

    def results(first):
        moved = shifted(nodes, first)
        known = replace(truth, nodes=truth.nodes + first, lists=truth.lists + np.uint64(first))
        graph = build_graph(runner, moved, settings, known, extent, None)
        graph.lists = refine(runner, moved.table, graph.lists, 0, known, graph.k, aim=1)
        walk = build_walk(runner, moved, graph, 1, EdgeRule(), 0, settings.n_neighbors)
        pairs = solve(
            runner, Journal(Scratch(runner.scratch.location / str(first))), moved, walk, settings, None
        )
        assert walk.links
        return whole(graph.lists, "lists") - np.uint64(first), whole(pairs.vectors, "vectors")

    for found, expected in zip(results(first), results(0), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
@pytest.mark.parametrize("first", [2**31 - 150, 4 * 10**9 - 300])
def test_rows_past_31_bits_are_taken_and_gathered(first, dtype, runner):
    values, ids = np.arange(600.0).reshape(300, 2), np.random.default_rng(0).integers(300, size=500)
    source = runner.scratch.table("source", first + np.array([0, 100, 200, 300]))
    wanted = runner.scratch.table("wanted", first + np.array([0, 250, 500]))
    for block, part in enumerate(np.split(values, 3)):
        source.put(block, values=part)
    for block, part in enumerate(np.split(ids + first, 2)):
        wanted.put(block, ids=part.astype(dtype))
    np.testing.assert_array_equal(source.take("values", whole(wanted, "ids")), values[ids])
    np.testing.assert_array_equal(
        whole(gather(runner, source, "values", wanted, "ids"), "values"), values[ids]
    )
