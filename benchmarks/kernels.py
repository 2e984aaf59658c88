"""The two hot kernels against what one core can do: python -m benchmarks.kernels"""

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

import eigenfold
from benchmarks import peer
from benchmarks.inputs import path_of
from benchmarks.measure import best_of, print_machine
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.distances import EUCLIDEAN
from eigenfold_core.kernels.lists import empty_lists, nodes_in, squares_in
from eigenfold_core.kernels.product import recur
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_workers.graph.compare import Rows, compare_with_all


def search(rows: np.ndarray) -> None:
    def compare() -> None:
        visitors = Rows(rows[:4096], np.arange(4096), empty_lists(4096, 16))
        hosts = Rows(rows, np.arange(len(rows)), visitors.lists[:0])
        compare_with_all(visitors, hosts, np.arange(0, len(rows) + 1, 256), EUCLIDEAN)

    square = np.ones((2048, 2048), np.float32)
    gemm = 2 * 2048**3 / best_of(5, np.matmul, square, square) / 1e9
    ours = 2 * 4096 * rows.size / best_of(3, compare) / 1e9
    print(f"search, with its lists: {ours:.0f} G operations/s, {ours / gemm:.0%} of sgemm's {gemm:.0f}")


def product(lists: np.ndarray) -> None:
    matrix = peer.kernel(nodes_in(lists)[:, :15].astype(np.int32), np.sqrt(squares_in(lists)[:, :15]))
    csr = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data.astype(np.float32)
    x, out = (aligned_empty((len(lists), 32), np.float32) for _ in range(2))
    x[:] = out[:] = 1
    arguments = *map(read_only, (*csr, x, x[:0], out)), np.ones(3, np.float32), out
    large = np.ones((2, 100_000_000), np.float32)
    bandwidth = 3 * large[0].nbytes / best_of(3, np.add, *large, large[0]) / 1e9
    seconds = best_of(5, recur, *arguments)
    least, asked = 8 * matrix.nnz + 3 * x.nbytes, 8 * matrix.nnz + 2 * x.nbytes + 128 * matrix.nnz
    print(
        f"product: {1000 * seconds:.0f} ms a pass. Each array once is {least / seconds / 1e9:.1f} GB/s, "
        f"{least / seconds / 1e9 / bandwidth:.0%} of streaming's {bandwidth:.1f}; "
        f"with a row for every edge, {asked / seconds / 1e9:.0f} GB/s"
    )


if __name__ == "__main__":
    print_machine("numba")
    model = eigenfold.fit(path_of("shifted"))
    print(f"fit: {sum(model.report.seconds.values()):.1f} s, recall {model.report.recall:.3f}")
    with threadpool_limits(1):
        search(zarr.open_array(path_of("shifted"), mode="r")[:65_536])
        product(model._version.array("graph/lists").read())
