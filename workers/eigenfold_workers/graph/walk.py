"""The random walk on the kernel, in one piece: P = D⁻¹ W with W = Q^-α K Q^-α.

A node stands for all its copies, so the walk is the one that the rows themselves would give.
"""

import numpy as np
from pydantic import BaseModel

from eigenfold_core.grouping import distinct
from eigenfold_core.manifest import Link, Piece
from eigenfold_workers.execution.mail import inboxes
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import LINK_WEIGHT, Adjacency, EdgeRule, build_adjacency
from eigenfold_workers.graph.cells import Nodes
from eigenfold_workers.graph.neighbors import Graph
from eigenfold_workers.graph.pieces import find_pieces, shortest_links

_LISTED = 100  # pieces, links and islands in a report


class Walk(BaseModel):
    """Islands have no mass and no steps."""

    table: Table  # the adjacency's columns, and steps, mass, weight; entries in block 0
    labels: Table  # piece
    total_mass: float
    leak: float  # the chance that a step leaves its cell
    island_nodes: int
    n_pieces: int
    pieces: list[Piece]
    links: list[Link]
    n_islands: int
    islands: list[Piece]


def build_walk(
    runner: Runner,
    nodes: Nodes,
    graph: Graph,
    alpha: float,
    rule: EdgeRule,
    form: int,
    n_neighbors: int | None,
) -> Walk:
    """With `n_neighbors`, which sets the size of an island, pieces are joined; without, they are left apart.

    Links' distances are in prepared units.
    """
    table, kernel = build_adjacency(runner, nodes.table, graph, rule)
    pieces = find_pieces(runner, nodes, table, kernel)
    count, links = pieces.count_linked(n_neighbors) if n_neighbors else len(pieces.sizes), []
    if n_neighbors and count > 1:
        log.info("joining %d pieces", count)
        ends, distances = shortest_links(runner, nodes.table, pieces, count, form)
        table.drop()
        kernel.drop()
        table, kernel = build_adjacency(runner, nodes.table, graph, rule, (ends, distances))
        rows = nodes.table.take("first_row", ends[:_LISTED].ravel()).reshape(-1, 2).tolist()
        links = [
            Link(rows=pair, distance=gap, weight=LINK_WEIGHT)
            for pair, gap in zip(rows, distances, strict=False)
        ]

    table.put(0, entries=pieces.entries)
    shared = {"nodes": nodes, "table": table, "values": kernel, "labels": pieces.labels}
    found = runner.map(_normalise, table.blocks, count=count, alpha=alpha, **shared)
    kernel.drop()
    mass, leaked, exported = zip(*found, strict=True)
    if not runner.scratch.is_mapped:
        for block, inbox in enumerate(inboxes(table, exported)):
            table.put(block, inbox=inbox.starts)

    def listed(part: slice) -> list[Piece]:
        pairs = zip(pieces.sizes[part][:_LISTED], pieces.first_rows[part], strict=False)
        return [Piece(size=size, first_row=row) for size, row in pairs]

    return Walk(
        table=table,
        labels=pieces.labels,
        total_mass=sum(mass),
        leak=sum(leaked) / sum(mass),
        island_nodes=pieces.sizes[count:].sum(),
        n_pieces=count,
        pieces=listed(slice(count)),
        links=links,
        n_islands=len(pieces.sizes) - count,
        islands=listed(slice(count, None)),
    )


def _normalise(
    block: int, nodes: Nodes, table: Table, values: Table, labels: Table, count: int, alpha: float
) -> tuple[float, float, np.ndarray | None]:
    kernel = Adjacency.read(table, block, values.for_update(block, "kernel"))
    own = slice(len(kernel))
    weight = (
        kernel.with_ghosts(nodes.table, block, "copies")
        * kernel.with_ghosts(values, block, "density") ** -alpha
    )
    linked = weight * (kernel.with_ghosts(labels, block, "piece") < count)
    away = kernel @ linked
    degree, is_linked = away + weight[own], linked[own] > 0
    kernel.scale(is_linked / degree, linked)
    steps, mass = kernel, linked[own] * degree
    table.put(block, steps=steps.values, mass=mass, weight=weight[own].astype(np.float32))

    cells = nodes.cells()
    mine = cells.within(*table.span(block))
    leaked = mass @ steps.leaving(np.repeat(np.array(mine), np.diff(cells.starts)[mine]), is_linked)
    exported = None if table.scratch.is_mapped else _list_exports(block, steps, table)
    return mass.sum(), leaked, exported


def _list_exports(block: int, matrix: Adjacency, table: Table) -> np.ndarray:
    """Store the rows that are other blocks' ghosts: by symmetry, those with an edge to that block."""
    _, rows, ghosts = matrix.ghost_edges()
    receivers = table.block_of(matrix.ghosts)[ghosts]
    firsts = distinct(receivers * len(matrix) + rows)[0]
    table.put(block, exports=rows[firsts])
    return np.searchsorted(receivers[firsts], range(len(table.starts)))
