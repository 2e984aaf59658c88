"""Copies, ties, extreme scales and tiny inputs."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from scipy import sparse

import eigenfold
import reference
from eigenfold_core.errors import InputError

METHODS = ["diffusion", "laplacian", "pca"]


def embed(data, **settings):
    return np.asarray(eigenfold.fit(data, **{"n_components": 3} | settings).embedding)


def with_copies(rows, originals):
    """The rows and the given copies, shuffled, and which row each one is."""
    which = np.random.default_rng(0).permutation(np.r_[: len(rows), originals])
    return rows[which], which


@pytest.mark.parametrize(
    ("n", "originals"),
    [(900, [7] * 45), (300, range(300)), (400, list(range(5)) * 120)],
    ids=["one-row-3k-times", "every-row-twice", "60%-from-five-prototypes"],
)
def test_copies_count_in_the_walk_but_not_as_neighbours(n, originals):
    distinct = reference.s_curve(n)
    rows, which = with_copies(distinct, list(originals))
    model = eigenfold.fit(zarr.create_array({}, data=rows, chunks=(100, 3)), n_components=3)
    assert (model.report.rows, model.report.distinct_rows, model.report.n_pieces) == (len(rows), n, 1)

    first, embedding = np.unique(which, return_index=True)[1], np.asarray(model.embedding)
    np.testing.assert_array_equal(embedding, embedding[first[which]])
    indices, distances = reference.exact_neighbors(distinct, 15)
    np.testing.assert_array_equal(np.sort(model.neighbors()[0]), np.sort(first[indices[which]]))
    kernel = sparse.csr_array(reference.kernel_from(indices, distances))[which][:, which]
    reference.assert_solved(model, reference.spectrum(reference.normalised(kernel, 1), 10))
    assert reference.relative_rms(model.project(rows).coordinates, embedding) < 0.02


def test_a_few_distinct_rows_are_found_among_many_copies():
    rows = with_copies(reference.s_curve(200), [0] * 30_000)[0]
    assert eigenfold.fit(rows, n_components=2).report.distinct_rows == 200


def test_negative_zero_is_a_copy_of_zero():
    rows = np.vstack([reference.s_curve(100), [[0.0, 1, 0], [-0.0, 1, -0.0]]])
    assert eigenfold.fit(rows, n_components=2).report.distinct_rows == 101


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("rows", "metric"),
    [(np.full((500, 4), 3.3), "euclidean"), (np.outer(2.0 ** np.arange(50), [1, 2, 3, 4]), "cosine")],
    ids=["equal", "parallel"],
)
def test_identical_rows_get_a_plain_error(rows, metric, method):
    with pytest.raises(InputError, match="all rows are identical"):
        eigenfold.fit(rows, method=method, metric=metric, n_components=2)


@pytest.mark.parametrize(("n", "method"), [(300, "diffusion"), (20_000, "diffusion"), (300, "pca")])
def test_zero_rows_under_cosine_are_refused_by_number(n, method):
    rows = reference.noise(n)
    rows[[3, 150, n - 1]] = 0
    with pytest.raises(InputError, match=f"rows 3, 150, {n - 1} hold only zeros"):
        eigenfold.fit(rows, metric="cosine", method=method)


def test_cosine_ignores_the_lengths_of_rows():
    rows = reference.clusters(350)
    lengths = 10 ** np.random.default_rng(0).uniform(-20, 20, (350, 1))
    assert reference.relative_rms(embed(rows * lengths, metric="cosine"), embed(rows, metric="cosine")) < 1e-3


@pytest.fixture(scope="module")
def uneven():
    """Two blobs in 1,000 dimensions, one a hundred times as tight as the other, and one far outlier."""
    rows = reference.turned(reference.noise(1000, 4) * (1, 0.8, 0.6, 0.4), 1000).astype(float)
    rows[:500] = rows[:500] / 100 + rows[999]
    rows[999] += 1000
    return rows, embed(rows)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e6, 1e30])
def test_the_global_scale_changes_nothing(uneven, scale):
    rows, expected = uneven
    assert reference.relative_rms(embed(rows * scale), expected) < 0.01


def test_a_numeric_bandwidth_is_in_the_inputs_units():
    rows = reference.s_curve(300)
    assert reference.relative_rms(embed(rows * 1e4, bandwidth=4e3), embed(rows, bandwidth=0.4)) < 1e-3


@pytest.mark.parametrize("method", ["diffusion", "pca"])
def test_a_fill_value_posing_as_data_is_named(method):
    rows = reference.noise(500)
    rows[77, 3] = 9.97e36
    with pytest.raises(InputError, match="row 77 "):
        embed(rows, method=method)


@pytest.fixture(scope="module")
def lattice():
    rows = reference.lattice(130, 70)
    return rows, eigenfold.fit(rows, n_components=3, workers=1)


@pytest.mark.parametrize(("workers", "chunk_rows"), [(1, 37), (2, 1000), (4, 9100)])
def test_ties_fall_the_same_way_for_any_workers_and_chunks(lattice, workers, chunk_rows):
    rows, expected = lattice
    data = zarr.create_array({}, data=rows, chunks=(chunk_rows, 2))
    model = eigenfold.fit(data, n_components=3, workers=workers)
    np.testing.assert_array_equal(model.neighbors()[0], expected.neighbors()[0])
    assert reference.relative_rms(np.abs(model.embedding), np.abs(expected.embedding)) < 0.01


def test_rows_tied_at_the_kth_distance_are_treated_alike(lattice):
    """Any choice among them would break the lattice's mirror symmetry."""
    rows, model = lattice
    first = np.asarray(model.embedding)[:, 0].reshape(130, 70)
    assert reference.relative_rms(-first[::-1, ::-1], first) < 0.002
    assert reference.relative_rms(model.project(rows).coordinates, model.embedding) < 0.02


def test_a_seed_repeats_the_result_in_a_fresh_process(tmp_path):
    rows = reference.rectangle(9000, (1, 1.02))
    np.save(tmp_path / "rows.npy", rows)
    script = "import eigenfold, numpy; eigenfold.fit(numpy.load('rows.npy'), 'store', n_components=3)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(eigenfold.load(tmp_path / "store").embedding, embed(rows))


@pytest.mark.parametrize("method", ["diffusion", "pca"])
def test_shuffled_rows_keep_their_coordinates_and_signs(method):
    rows, order = reference.rectangle(3000, (1, 1.02, 0.1)), np.random.default_rng(0).permutation(3000)
    assert reference.relative_rms(embed(rows[order], method=method), embed(rows, method=method)[order]) < 1e-3


@pytest.mark.parametrize("n", [0, 1, 2, 15])
def test_too_few_rows_are_refused_before_anything_is_written(store, n):
    with pytest.raises(InputError, match=f"{n} rows? (are|is) too few"):
        eigenfold.fit(reference.noise(n), store, n_components=1)
    assert not store.exists()


def test_as_many_components_as_rows_are_refused_with_the_allowed_range():
    with pytest.raises(InputError, match="n_components of at most 29"):
        eigenfold.fit(reference.noise(30), n_components=30)


@pytest.mark.parametrize(
    ("n", "features", "k", "n_components"),
    [(3, 2, 2, 2), (16, 15, 15, 15), (16, 16, 15, 2), (17, 5, 15, 2), (18, 5, 15, 2), (40, 1, 15, 2)],
)
def test_the_smallest_inputs_are_solved_and_projected(n, features, k, n_components):
    rows = reference.noise(n, features)
    model = eigenfold.fit(rows, n_neighbors=k, n_components=n_components)
    reference.assert_solved(model, reference.spectrum_of(model, reference.exact_neighbors(rows, k)))
    assert reference.relative_rms(model.project(rows).coordinates, model.embedding) < 0.02
