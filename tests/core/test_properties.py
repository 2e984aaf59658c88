"""What must hold for any input, on examples that Hypothesis draws the same way every time."""

import numpy as np
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from eigenfold_core.arrays import StoredArray
from eigenfold_core.grouping import distinct, group_by, hash_rows
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.lists import EMPTY, empty_lists, lists_of, merge
from eigenfold_core.location import Folder
from eigenfold_core.preparation import Preparation
from eigenfold_core.result import RowStatus

seeded = settings(max_examples=50, deadline=None, derandomize=True, database=None)
matrices = array_shapes(min_dims=2, max_dims=2, max_side=9)
finite = st.floats(allow_nan=False, allow_infinity=False)


@seeded
@given(arrays(np.int64, st.integers(1, 40), elements=st.integers(0, 19)), st.integers(1, 8))
def test_a_list_keeps_the_nearest_nodes_once_each_with_ties_by_id(offered, width):
    lists, keys = empty_lists(1, width), lists_of(offered % 3, offered)
    merge(lists, np.zeros(1, np.int64), read_only(keys[None]))
    expected = np.array(sorted(set(offered), key=lambda node: (node % 3, node)))
    assert lists[0].tolist() == [*lists_of(expected % 3, expected), *[EMPTY] * width][:width]


@seeded
@given(arrays(np.int64, st.integers(0, 50), elements=st.integers(0, 6)))
def test_grouping_is_a_stable_sort(labels):
    order, starts = group_by(labels, 7)
    np.testing.assert_array_equal(order, np.argsort(labels, kind="stable"))
    np.testing.assert_array_equal(np.diff(starts), np.bincount(labels, minlength=7))
    firsts, ranks = distinct(labels)
    np.testing.assert_equal((labels[firsts], ranks), np.unique(labels, return_inverse=True))


@seeded
@given(arrays(np.float32, (20, 3), elements=st.integers(-1, 2), fill=st.nothing()))
def test_rows_hash_alike_exactly_when_they_are_equal_in_any_type(rows):
    same = hash_rows(rows)[:, None] == hash_rows(rows.astype(float))
    np.testing.assert_array_equal(same, (rows[:, None] == rows).all(axis=2))


@seeded
@given(arrays(np.float64, matrices, elements=st.floats() | finite), st.sampled_from(["euclidean", "cosine"]))
def test_any_row_is_prepared_to_finite_values_with_the_right_status(rows, metric):
    prepared, status = Preparation(metric, np.zeros(rows.shape[1]), 1.0)(rows)
    expected = np.where(~rows.any(axis=1) & (metric == "cosine"), RowStatus.ZERO_VECTOR, RowStatus.OK)
    np.testing.assert_array_equal(
        status, np.where(np.isfinite(rows).all(axis=1), expected, RowStatus.NOT_FINITE)
    )
    assert np.isfinite(prepared**2).all()
    if metric == "cosine":
        np.testing.assert_allclose(np.linalg.norm(prepared[status == 0], axis=1), 1, rtol=1e-6)


@seeded
@given(arrays(np.int16, matrices), st.integers(-(2**36), 2**36), st.integers(-200, 200))
def test_preparation_keeps_differences_exactly_at_any_offset_and_scale(integers, offset, exponent):
    rows = (integers.astype(float) + offset) * 2.0**exponent
    prepare = Preparation.choose(rows, "euclidean")
    prepared = prepare(rows)[0].astype(float)
    np.testing.assert_array_equal((prepared - prepared[0]) / prepare.scale, rows - rows[0])


@seeded
@given(
    arrays(st.sampled_from(["f4", "f8", "i4", "u1", "u8"]), array_shapes(max_dims=2, max_side=12)), st.data()
)
def test_a_stored_array_reads_back_in_any_chunks_and_through_zarr(values, data):
    folder, cuts = Folder.temporary(), st.integers(0, len(values))
    plan = StoredArray.plan(folder, values.shape, values.dtype, data.draw(st.integers(1, 13)))
    checksums = [plan.write_chunk(chunk, values[slice(*plan.span(chunk))]) for chunk in range(plan.n_chunks)]
    stored, (start, stop) = (
        StoredArray(folder, plan.finish(checksums)),
        sorted(data.draw(st.tuples(cuts, cuts))),
    )
    picked = np.array(data.draw(st.lists(st.integers(0, len(values) - 1))), np.int64)
    np.testing.assert_array_equal(stored.read(start, stop), values[start:stop])
    np.testing.assert_array_equal(stored.take(picked), values[picked])
    np.testing.assert_array_equal(zarr.open_array(folder.path, mode="r")[:], values)
