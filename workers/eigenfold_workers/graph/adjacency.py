"""The kernel on the union of both directions' edges: exp(-d² / (s_i s_j))."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from eigenfold_core.bandwidth import VANISHING
from eigenfold_core.grouping import distinct, ranges_of, starts_of
from eigenfold_core.kernels import edges
from eigenfold_core.kernels.beam import SMALLEST_SCALE
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.lists import lists_of, nodes_in, squares_in
from eigenfold_workers.execution.mail import Inbox, inboxes, post
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.neighbors import Graph

LINK_WEIGHT = 2 * VANISHING
_LARGEST_EXPONENT = 40  # smaller kernel values become 0: subnormal floats would slow every pass


@dataclass(frozen=True)
class Adjacency:
    """One block's rows in CSR. Column c is its own row c or, past those, a ghost from another block."""

    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    ghosts: np.ndarray  # sorted node ids

    @classmethod
    def read(cls, table: Table, block: int, values: str | np.ndarray) -> "Adjacency":
        """`values` is one of the table's columns, or an array in its place."""
        indptr, columns, ghosts = (table.get(block, column) for column in ("indptr", "columns", "ghosts"))
        return cls(indptr, columns, table.get(block, values) if isinstance(values, str) else values, ghosts)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def csr(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return read_only(self.indptr), read_only(self.columns), read_only(self.values)

    def with_ghosts(self, table: Table, block: int, column: str) -> np.ndarray:
        """A value for each of the matrix's columns."""
        return np.concatenate([table.get(block, column), table.take(column, self.ghosts)])

    def nodes(self, first_node: int) -> np.ndarray:
        """The node id of each of the matrix's columns."""
        return np.concatenate([np.arange(first_node, first_node + len(self)), self.ghosts])

    def ghost_edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The position, row and ghost of each edge that leaves the block."""
        places = np.flatnonzero(self.columns >= len(self))
        return places, ranges_of(self.indptr, places), self.columns[places] - len(self)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        product = np.empty(len(self))
        edges.sum_edges(*self.csr, read_only(vector), product)
        return product

    def scale(self, left: np.ndarray, right: np.ndarray) -> None:
        """M becomes diag(left) M diag(right)."""
        edges.scale_edges(*self.csr, read_only(left), read_only(right), self.values)

    def components(self, least: float, starts: np.ndarray) -> np.ndarray:
        """The first row of each row's component, under edges of at least `least` within one range of rows."""
        roots, earlier = np.empty(len(self), np.int32), np.empty(np.diff(self.indptr).max(), np.uint32)
        edges.find_components(*self.csr, least, starts, earlier, roots)
        return roots

    def leaving(self, labels: np.ndarray, is_asked: np.ndarray) -> np.ndarray:
        """Each row's total over the edges to another label; 0 for a row that is not asked for."""
        totals = np.zeros(len(self))
        edges.sum_leaving(*self.csr, labels.astype(np.int32, copy=False), np.flatnonzero(is_asked), totals)
        return totals


def strengths_of(values: np.ndarray) -> np.ndarray:
    """Values from 0 to 1 in whole percent, rounded down, which is enough to tell tight edges by."""
    return np.multiply(values, 100, out=np.empty(len(values), np.uint8), casting="unsafe")


class EdgeRule(BaseModel):
    bandwidth: float | None = None  # in prepared units; None is adaptive
    mutual: bool = False  # an edge that only one end asks for stays in the matrix, but counts for nothing
    with_lengths: bool = False


NO_LINKS = np.empty((0, 2), np.int64), np.empty(0)


def build_adjacency(
    runner: Runner,
    nodes: Table,
    graph: Graph,
    rule: EdgeRule,
    links: tuple[np.ndarray, np.ndarray] = NO_LINKS,
) -> tuple[Table, Table]:
    """A durable table of indptr, columns, strength, ghosts, radii and any lengths, and a short-lived one.

    The second has each edge's kernel, and each node's density and root.
    `links` are pairs of nodes to be joined with LINK_WEIGHT, and their distances. A root is the first
    node of a component within the block.
    """
    table, kernel, mail = nodes.like("adjacency", durable=True), nodes.like("kernel"), nodes.like("edges")
    shared: dict[str, object] = {"graph": graph, "table": table, "mail": mail}
    posted = runner.map(_post_edges, nodes.blocks, bandwidth=rule.bandwidth, **shared)
    shared |= {"nodes": nodes, "rule": rule, "links": links, "out": kernel}
    runner.map(_join_edges, nodes.blocks, inboxes(mail, posted), **shared)
    mail.drop()
    return table, kernel


def _post_edges(block: int, graph: Graph, bandwidth: float | None, table: Table, mail: Table) -> np.ndarray:
    """Measure each row's radii, and tell other blocks of the edges that lead to them."""
    lists, k, (start, stop) = graph.lists.get(block, "lists"), graph.k, table.span(block)
    beyond = np.sqrt(squares_in(lists)[:, k - 1 :])
    inner, ties = beyond[:, 0], (beyond[:, 1:] == beyond[:, :1]).sum(axis=1)
    outer = beyond[np.arange(len(lists)), np.minimum(ties + 1, beyond.shape[1] - 1)]
    scale = np.sqrt(squares_in(lists)[:, math.ceil(k / 2) - 1])
    scale = np.maximum(scale, SMALLEST_SCALE) if bandwidth is None else np.full_like(scale, bandwidth)
    table.put(block, radii=np.column_stack([scale, inner, outer]))
    mail.put(block, degrees=k + ties, scale=scale, reach=squares_in(lists)[:, k - 1].copy())

    rows, ranks = np.divmod(
        np.flatnonzero(nodes_in(lists) - np.uint32(start) >= stop - start), lists.shape[1]
    )
    is_edge = ranks < k + ties[rows]
    rows, keys = rows[is_edge], lists[rows[is_edge], ranks[is_edge]]
    targets, reverse = nodes_in(keys), lists_of(squares_in(keys), start + rows)
    return post(mail, block, table.block_of(targets), len(table.blocks), targets=targets, keys=reverse)


def _join_edges(
    block: int,
    arrivals: Inbox,
    nodes: Table,
    graph: Graph,
    rule: EdgeRule,
    links: tuple[np.ndarray, np.ndarray],
    table: Table,
    mail: Table,
    out: Table,
) -> None:
    start, stop = table.span(block)
    indptr, columns, values = _union(block, arrivals, graph, _link_edges(*links, start, stop), mail)

    columns -= np.uint32(start)
    leaving = np.flatnonzero(columns >= stop - start)
    far = columns[leaving] + np.uint32(start)
    firsts, ranks = distinct(far)
    columns[leaving] = stop - start + ranks
    squares = Adjacency(indptr, columns, values, far[firsts].astype(np.int64))
    del leaving, far, ranks

    at_links = np.flatnonzero(np.signbit(squares.values)) if len(links[0]) else NO_LINKS[0][:, 0]
    if rule.mutual:
        reach = squares.with_ghosts(mail, block, "reach")
        shorter = np.minimum(np.repeat(reach[: len(squares)], np.diff(indptr)), reach[columns])
        squares.values[squares.values > shorter] = np.inf
    if rule.with_lengths:
        table.put(block, lengths=np.sqrt(np.abs(squares.values)))
    inverse = 1 / squares.with_ghosts(mail, block, "scale").astype(np.float64)
    squares.scale(-inverse, inverse)
    kernel = squares.values
    kernel[at_links] = math.log(LINK_WEIGHT)
    kernel[kernel < -_LARGEST_EXPONENT] = -np.inf
    matrix = Adjacency(indptr, columns, np.exp(kernel, out=kernel), squares.ghosts)
    copies = matrix.with_ghosts(nodes, block, "copies")
    roots = matrix.components(VANISHING, np.array([0, len(matrix)])).astype(np.int64)
    table.put(block, indptr=indptr, columns=columns, strength=strengths_of(kernel), ghosts=matrix.ghosts)
    out.put(block, kernel=kernel, density=matrix @ copies + copies[: len(matrix)], root=start + roots)


def _union(
    block: int, arrivals: Inbox, graph: Graph, links: tuple[np.ndarray, np.ndarray], mail: Table
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The block's rows as indptr, nodes and squares: its own edges, and those that only lead to it."""
    lists, degrees, start = graph.lists.get(block, "lists"), mail.get(block, "degrees"), mail.starts[block]
    rows, keys = arrivals.collect("targets").astype(np.int64) - start, arrivals.collect("keys")
    one_way, arrived_one_way = np.zeros(lists.shape, bool), np.empty(len(rows), bool)
    added = np.bincount(links[0], minlength=len(lists))
    edges.mark_one_way(lists, degrees, start, rows, keys, one_way, arrived_one_way, added)
    indptr = starts_of(degrees + added)
    extra = (
        np.concatenate([rows[arrived_one_way], links[0]]),
        np.concatenate([keys[arrived_one_way], links[1]]),
    )
    nodes, squares = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], np.float32)
    edges.fill_union(lists, degrees, start, one_way, *extra, indptr[:-1].copy(), nodes, squares)
    return indptr, nodes, squares


def _link_edges(
    ends: np.ndarray, distances: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and keys of the links from this block. A negative square marks a link."""
    both_ways, squares = np.concatenate([ends, ends[:, ::-1]]), np.tile(-(distances**2), 2)
    mine = (both_ways[:, 0] >= start) & (both_ways[:, 0] < stop)
    return both_ways[mine, 0] - start, lists_of(squares[mine], both_ways[mine, 1])
