"""Each compiled kernel against plain NumPy."""

import numba
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import reference
from eigenfold_core.grouping import hash_rows, nearest_centre, order_of, ranges_of, squares_between
from eigenfold_core.kernels import codes, edges, product, prolongator, simd
from eigenfold_core.kernels.candidates import list_second_neighbors, list_shortlists
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import improve_with_pairs
from eigenfold_core.kernels.lists import empty_lists, lists_of, nodes_in, squares_in
from eigenfold_core.kernels.scatter import scatter_times
from eigenfold_core.manifest import NeighborRecord
from eigenfold_core.projectors.search import LandmarkIndex
from eigenfold_workers.graph.compare import Rows, compare, compare_with_all


def random_matrix(rows, columns, density=0.1):
    """A sparse matrix, and its arrays as the kernels take them."""
    matrix = sparse.random_array((rows, columns), density=density, format="csr", dtype=np.float32, rng=0)
    arrays = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data
    return matrix.astype(float), tuple(map(read_only, arrays))


def with_lists(rows, k, first=0):
    return Rows(rows, first + np.arange(len(rows)), empty_lists(len(rows), k))


def assert_nearest(lists, distances, first=0):
    expected = np.argsort(distances, axis=1, kind="stable")[:, : lists.shape[1]]
    np.testing.assert_array_equal(nodes_in(lists), first + expected)
    np.testing.assert_allclose(squares_in(lists), np.take_along_axis(distances, expected, 1) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("queries", "targets", "features"), [(1, 1, 1), (9, 33, 7), (64, 31, 130), (9, 1100, 20)]
)
def test_the_register_product_gives_squared_distances(queries, targets, features):
    left, right = reference.noise(queries, features) + 100, reference.noise(targets, features, seed=1) + 100
    np.testing.assert_allclose(squares_between(left, right), cdist(left, right, "sqeuclidean"), rtol=1e-4)


@pytest.mark.parametrize("count", [1, 17, 700])
def test_the_nearest_centre_is_exact_even_for_a_row_that_is_one(count):
    rows = reference.noise(2000, 24)
    centres = rows[:count] + np.float32(0.01) * (np.arange(count) % 2).astype(np.float32)[:, None]
    np.testing.assert_array_equal(nearest_centre(rows, centres), cdist(rows, centres).argmin(axis=1))


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
@pytest.mark.parametrize(
    "rows",
    [
        reference.noise(150, 17),
        reference.blobs([75, 75], 3, apart=1e4),
        np.float32(reference.lattice(15, 10)),
        reference.noise(150, 901) * np.float32(np.geomspace(0.1, 10, 150)[:, None]),
        reference.blobs([75, 75], 33, apart=300),
    ],
    ids=["noise", "cancelling", "ties", "graded", "coarsely rounded"],
)
def test_visiting_every_cell_is_an_exact_search_with_ties_by_id(rows, metric):
    found, distances = with_lists(rows, 6), cdist(rows, rows, metric)
    compare_with_all(found, found, np.array([0, 1, 1, 40, 117, 150]), metric == "cityblock")
    np.fill_diagonal(distances, np.inf)
    assert_nearest(found.lists, distances)


def test_a_visit_improves_the_lists_of_both_parties():
    guests, hosts = with_lists(reference.noise(21, 5), 4, 500), with_lists(reference.noise(70, 5, 1), 4, 100)
    compare(guests, np.indices((21, 2)).reshape(2, -1).T, hosts, np.array([100, 133, 170]), False)
    assert_nearest(guests.lists, cdist(guests.values, hosts.values), 100)
    assert_nearest(hosts.lists, cdist(hosts.values, guests.values), 500)


def test_pairs_offered_twice_and_in_any_order_leave_the_nearest():
    queries, targets, lists = reference.noise(10, 9), reference.noise(30, 9, 1), empty_lists(10, 5)
    pairs = np.indices((10, 30), np.uint32).reshape(2, -1).T + np.uint32([0, 200])
    pairs = np.random.default_rng(0).permutation(np.vstack([pairs, pairs]))
    improve_with_pairs(read_only(queries), lists, pairs, read_only(targets), 200, False)
    assert_nearest(lists, cdist(queries, targets), 200)


def test_second_neighbours_are_those_not_yet_listed():
    indices, distances = reference.exact_neighbors(reference.noise(60, 3), 4)
    lists, out = lists_of(distances**2, indices), np.empty((60 * 16 + 1, 2), np.uint32)
    count = list_second_neighbors(lists, np.arange(60), indices, lists, np.zeros(64, np.int64), out)
    expected = {(i, j) for i, own in enumerate(indices) for j in set(indices[own].ravel()) - {i, *own}}
    assert sorted(map(tuple, out[:count])) == sorted(expected)


@pytest.mark.parametrize("width", [16, 32, 48])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_block_recurrence_is_the_sparse_product(dtype, width):
    steps, csr = random_matrix(50, 70)
    vectors, earlier = reference.noise(70, width).astype(dtype), reference.noise(50, width, 1).astype(dtype)
    x, out, terms = vectors[:50], np.empty_like(earlier), np.array([-1.5, 0.5, 0.25], dtype)
    product.recur(*csr, *map(read_only, (x, vectors[50:], earlier)), terms, out)
    expected = -1.5 * (steps.sum(axis=1)[:, None] * x - steps @ vectors) + 0.5 * x + 0.25 * (x - earlier)
    np.testing.assert_allclose(out, expected, atol=200 * np.finfo(dtype).eps)


def test_edges_are_summed_and_scaled_like_a_sparse_matrix():
    (matrix, csr), (left, right) = random_matrix(40, 40), read_only(reference.noise(2, 40).astype(float))
    summed, scaled = np.empty(40), np.empty(matrix.nnz, np.float32)
    edges.sum_edges(*csr, right, summed)
    edges.scale_edges(*csr, left, right, scaled)
    np.testing.assert_allclose(summed, matrix @ right, atol=1e-12)
    np.testing.assert_allclose(scaled, csr[2] * left.repeat(np.diff(csr[0])) * right[csr[1]], rtol=1e-6)


def test_the_ends_of_edges_are_compared_by_relative_distance():
    (matrix, csr), x = random_matrix(30, 40), reference.noise(40, 16)
    alike, (left, right) = np.empty(matrix.nnz, np.float32), (x[end] for end in matrix.tocoo().coords)
    edges.compare_ends(*csr[:2], x, alike)
    apart, ours, theirs = (np.sum(part**2, axis=1) for part in (left - right, left, right))
    np.testing.assert_allclose(alike, 1 - apart / np.maximum(ours, theirs), atol=1e-5)


@pytest.mark.parametrize("least", [0.01, 0.5, 0.8])
def test_components_are_scipys(least):
    matrix = random_matrix(200, 200, 0.008)[0]
    matrix, roots = sparse.csr_array(matrix.maximum(matrix.T)), np.empty(200, np.int32)
    csr = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data.astype(np.float32)
    edges.find_components(*map(read_only, csr), least, np.array([0, 200]), np.empty(200, np.uint32), roots)
    labels = connected_components(matrix >= least)[1]
    np.testing.assert_array_equal(roots, np.unique(labels, return_index=True)[1][labels])


def test_the_prolongator_acts_as_its_matrix():
    rng, (steps, csr) = np.random.default_rng(0), random_matrix(40, 40)
    aggregates = np.argsort(rng.random((40, 9)))[:, :3].astype(np.int32)
    weights, mass, fine = rng.random((40, 3), np.float32), rng.random(40), rng.random((40, 4))
    matrix = np.zeros((40, 9))
    np.put_along_axis(matrix, aggregates, weights, axis=1)

    restricted, prolonged = np.zeros((9, 4)), np.zeros((40, 4))
    prolongator.restrict(aggregates, weights, mass, fine, restricted)
    prolongator.prolong(aggregates, weights, restricted, prolonged)
    np.testing.assert_allclose(restricted, matrix.T @ (mass[:, None] * fine))
    np.testing.assert_allclose(prolonged, matrix @ restricted)

    slots, products = np.full(9, -1, np.int32), np.zeros((2, 20, 20))
    work = np.zeros(9), np.empty(10, np.int32), slots, np.empty(20, np.int32)
    assert prolongator.galerkin(*csr, mass, aggregates, weights, 0, 40, *work, products) == (40, 9)
    laplacian = np.diag(steps.sum(axis=1)) - steps
    expected = [matrix.T * mass @ laplacian @ matrix, matrix.T * mass @ matrix]
    np.testing.assert_allclose(products[:, slots][:, :, slots], expected, atol=1e-10)


def nystrom_twin(distances, radii, values, k):
    """One query's average, from its distance to every landmark."""
    (scales, inner, outer, weights), ranked = radii.T, np.sort(distances)

    def fade(inner, outer):
        return np.clip((outer - distances) / (outer - inner), 0, 1)

    edge = np.maximum(fade(ranked[k], min(ranked[k] + ranked[0], ranked[k + 2])), fade(inner, outer))
    shares = edge * weights * np.exp(-(distances**2) / (ranked[(k + 1) // 2] * scales))
    return shares @ values / shares.sum()


@pytest.mark.parametrize("beam", [0, 200], ids=["exact", "beam"])
def test_the_extension_is_a_kernel_average(beam):
    k, rows, queries = 7, reference.rectangle(200), reference.rectangle(30, seed=1)
    (indices, distances), values = reference.exact_neighbors(rows, k + 1), reference.noise(200, 3)
    radii = np.column_stack([distances[:, [3, k - 1, k]], np.linspace(1, 2, 200)]).astype(np.float32)
    graph = reference.kernel_from(indices, distances)
    arrays = {
        "rows": rows,
        "radii": radii,
        "edge_starts": graph.indptr.astype(np.int64),
        "edges": graph.indices.astype(np.uint32),
        "regions": rows[:1],
        "region_starts": np.array([0, 1]),
        "centres": rows[:1],
        "entry_starts": np.array([0, 1]),
        "entries": np.zeros(1, np.uint32),
    }
    record = NeighborRecord(
        kind="nystrom",
        novelty_threshold=1,
        n_neighbors=k,
        bandwidth=0,
        mutual=False,
        t=1,
        beam=beam,
        doubtful=1e30,
    )
    expected = [nystrom_twin(own, radii, values, k) for own in cdist(queries, rows)]
    found = LandmarkIndex(record, arrays, "euclidean").average(queries, values).values
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sparse_rows_are_hashed_and_multiplied_like_dense_ones():
    rows = sparse.random_array((50, 70), density=0.2, format="csr", dtype=np.float32, rng=0)
    block, less, dense = reference.noise(70, 32), reference.noise(1, 32), rows.toarray()
    along, out = np.empty((50, 32), np.float32), np.ones((70, 32), np.float32)
    scatter_times(rows.indptr, rows.indices, rows.data, block, less, along, out)
    np.testing.assert_allclose(out, 1 + dense.T @ (dense @ block - less), atol=1e-4)
    np.testing.assert_array_equal(hash_rows(rows), hash_rows(dense))


@pytest.mark.parametrize(("features", "width", "per_byte"), [(50, 64, 1), (128, 128, 1), (200, 128, 2)])
def test_coded_distances_are_those_to_the_rounded_rows(features, width, per_byte):
    rng, unit = np.random.default_rng(0), 0.25
    grid = np.zeros((2, per_byte * width), np.float32)
    grid[:, :features] = rng.integers(1, 9, (2, features))
    middle, step, half = grid[0, :features], unit * grid[1, :features], 128 if per_byte == 1 else 8
    rounded = middle + step * rng.integers(-half, half, (20, features))
    rows = np.float32(rounded + step * rng.uniform(-0.4, 0.4, rounded.shape))
    coded, sizes = np.zeros((20, width), np.uint8), np.zeros((20, 2), np.float32)
    codes.encode(rows, grid, unit, coded, sizes)

    @numba.njit
    def measured(query, coded, grid, sizes):
        weights, keys = np.zeros((2, grid.shape[1]), np.int16), np.arange(len(coded), dtype=np.uint64)
        own = codes.weigh(query, coded, grid, unit, weights)
        codes.measure_codes(weights, own, unit, coded, sizes, keys, 19)  # not a whole number of fours
        return keys

    query = np.float32(middle + unit * rng.integers(-600, 600, features))
    exact = ((rounded - query) ** 2 - (rounded - rows) ** 2).sum(axis=1)
    keys = measured(query, coded, grid, sizes)
    np.testing.assert_array_equal(nodes_in(keys), np.arange(20))
    np.testing.assert_allclose(squares_in(keys), [*exact[:19], 0], rtol=1e-6)
    for too_far in (
        query + 2000,
        query + 9000 * np.eye(features, dtype=np.float32)[0],
    ):  # they would overflow
        assert np.isnan(squares_in(measured(too_far, coded, grid, sizes))[:19]).all()


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_four_vectors_are_summed_at_the_width_of_any_cpu(lanes):
    @numba.njit
    def sums(rows):
        a, b = simd.load(rows, 0, 0, lanes), simd.load(rows, 1, 0, lanes)
        return simd.sums_of(a, b, simd.load(rows, 2, 0, lanes), simd.load(rows, 3, 0, lanes))

    rows = np.random.default_rng(0).integers(-(10**6), 10**6, (4, lanes), np.int32)
    assert sums(rows) == tuple(rows.sum(axis=1))


@pytest.mark.parametrize(("count", "bits"), [(0, 8), (500, 0), (500, 7), (5000, 23), (5000, 64)])
def test_the_radix_order_is_the_stable_one(count, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, count, np.uint64)
    np.testing.assert_array_equal(order_of(values), np.argsort(values, kind="stable"))


@pytest.mark.parametrize("starts", [[0, 5], [0, 0, 3, 3, 4, 9000], [0, 1, 2, 2**31, 2**31 + 1, 2**33]])
def test_values_are_found_in_their_ranges(starts):
    values = np.r_[starts[:-1], np.random.default_rng(0).integers(starts[-1], size=100), starts[-1] - 1]
    for some in (values, np.sort(values)):
        np.testing.assert_array_equal(ranges_of(starts, some), np.searchsorted(starts, some, "right") - 1)


@pytest.mark.parametrize("length", [1, 7, 40])
def test_a_shortlist_is_its_own_cell_and_the_nearest_others(length):
    squares = np.random.default_rng(0).integers(0, 12, (5, 40)).astype(np.float32)  # with many ties
    shortlists = np.empty((5, length), np.int64)
    list_shortlists(squares.copy(), 10, shortlists)
    for cell, (row, found) in enumerate(zip(squares, shortlists, strict=True), 10):
        assert found[0] == cell and len(set(found)) == length
        np.testing.assert_array_equal(np.sort(row[found[1:]]), np.sort(np.delete(row, cell))[: length - 1])
