"""Traps: small, tight groups of nodes that the walk seldom leaves, such as the variants of one odd image.

Each carries an eigenvector of its own. One that lies across cells or blocks is in no aggregate of those,
and the filter alone would need hundreds of passes to find it. So traps are sought in the whole graph,
as components under tight edges. The least node number spreads through each for a few rounds, which is
enough for a small one; what it fails to unite has too much outflow to count.

One tight edge to the rest hides a trap from that. So where there are any, random vectors are smoothed
too: they fade elsewhere but level out on a trap, and an edge counts as tight if they agree at its ends.
"""

from typing import NamedTuple

import numpy as np

from eigenfold_core.grouping import distinct
from eigenfold_core.kernels.edges import compare_ends
from eigenfold_core.kernels.product import LANES, add_noise
from eigenfold_core.kernels.tiles import aligned_empty
from eigenfold_workers.execution.mail import Inbox, inboxes
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.adjacency import Adjacency, strengths_of
from eigenfold_workers.solve.chebyshev import filtered, lowest_damped
from eigenfold_workers.solve.operator import Operator

TRAP = 0.03  # the chance of leaving in one step, below which a group is a trap
_DEEP = 0.1  # of that chance
_TIGHT = (35, 25)  # kernel values, in percent: the first breaks a few traps up, and the second misses many
_ALIKE = 90
_LIGHT, _HEAVY = 6, 16  # degrees of the smoothing: shallow traps fade under the second, with all else
_SMOOTHINGS = 2
_ROUNDS = 4
_KEPT = (512, 1536)  # the fewest and the most traps that one search may keep
_NODES_EACH, _BYTES_EACH = 4096, 700_000  # for a trap; the coarse problem's factors take the memory
_SIZES = 1 << 31  # a trap is known by its label times this, plus its size


class _Rule(NamedTuple):
    chance: float
    largest: int
    most: int


def find_traps(
    runner: Runner, operator: Operator, nodes: Table, top: float, chance: float, largest: int, wanted: int
) -> tuple[Table | None, int]:
    """Each node's `trap`, from 0 or else -1, and their number.

    The walk leaves each with less than this `chance`, and none has over `largest` nodes. `wanted` is the
    number of eigenvectors.
    """
    table, known = None, np.empty(0, np.int64)
    most = int(np.clip(min(nodes.size // _NODES_EACH, runner.budget.lone_task_bytes // _BYTES_EACH), *_KEPT))
    rule = _Rule(chance, largest, most)

    def add(strengths: Table, tight: int) -> int:
        """Returns how many are deep. A trap that has grown counts again, for its fringe."""
        nonlocal table, known
        labels, found, chances = _traps_under(runner, operator, strengths, tight, rule)
        if len(grown := np.setdiff1d(found, known)):
            earlier, table, names = table, labels.like("traps"), grown // _SIZES
            runner.map(
                _mark, labels.blocks, labels=labels, found=names, first=len(known), earlier=earlier, out=table
            )
            known = np.concatenate([known, grown])
            if earlier:
                earlier.drop()
        labels.drop()
        return int(np.sum(chances < _DEEP * chance))

    deep = add(operator.table, _TIGHT[0])
    if len(known):  # most data has none
        deep = max(deep, add(operator.table, _TIGHT[1]))
        for degree in [_LIGHT] * (deep < wanted) + [_HEAVY] * (deep > 0):
            agreement = _agreement(runner, operator, nodes, top, degree)
            add(agreement, _ALIKE)
            agreement.drop()
    return table, len(known)


def _agreement(runner: Runner, operator: Operator, nodes: Table, top: float, degree: int) -> Table:
    """The column `strength`: how alike smoothed random vectors are at the ends of each edge."""
    vectors, out = nodes.like("x"), nodes.like("agreement")
    runner.map(_draw_noise, nodes.blocks, operator=operator, nodes=nodes, out=vectors)
    for _ in range(_SMOOTHINGS):
        vectors = filtered(runner, operator, vectors, degree, lowest_damped(degree, top), top)
    runner.map(_compare_ends, nodes.blocks, operator=operator, vectors=vectors, out=out)
    vectors.drop()
    return out


def _draw_noise(block: int, operator: Operator, nodes: Table, out: Table) -> None:
    hashes = nodes.get(block, "hashes")
    x = aligned_empty((len(hashes), LANES), np.float32)
    x[:] = 0
    add_noise(~hashes, np.ones(LANES, np.float32), x)
    operator.share(out, block, x=x)


def _compare_ends(block: int, operator: Operator, vectors: Table, out: Table) -> None:
    (indptr, columns, steps), x = operator.matrix(block).csr, vectors.get(block, "x")
    alike = np.empty_like(steps)
    compare_ends(indptr, columns, np.vstack([x, operator.ghosts(vectors, block, "x", x)]), alike)
    out.put(block, strength=strengths_of(np.maximum(alike, 0, out=alike)))


def _mark(
    block: int, labels: Table, found: np.ndarray, first: int, earlier: Table | None, out: Table
) -> None:
    own = labels.get(block, "label")
    places, before = (
        np.searchsorted(found, own),
        earlier.get(block, "trap") if earlier else np.full(len(own), -1),
    )
    out.put(
        block, trap=np.where((before < 0) & (found.take(places, mode="clip") == own), first + places, before)
    )


def _traps_under(
    runner: Runner, operator: Operator, strengths: Table, tight: int, rule: _Rule
) -> tuple[Table, np.ndarray, np.ndarray]:
    """Each node's `label`, and the deepest traps with their chances of leaving."""
    blocks = operator.table.blocks
    parts = labels = operator.table.like("parts")
    runner.map(_split, blocks, operator=operator, strengths=strengths, tight=tight, out=parts)
    for _ in range(_ROUNDS if len(blocks) > 1 else 0):
        earlier, labels = labels, labels.like("labels")
        runner.map(_spread, blocks, parts=parts, labels=earlier, out=labels)
        if earlier is not parts:
            earlier.drop()
    if labels is not parts:
        parts.drop()
    mail = labels.like("flows")
    posted = runner.map(
        _post_flows, blocks, operator=operator, labels=labels, largest=rule.largest, mail=mail
    )
    found = runner.map(_deepest, inboxes(mail, posted), rule=rule)
    mail.drop()
    names, chances = map(np.concatenate, zip(*found, strict=True))
    best = np.argsort(chances, kind="stable")[: rule.most]
    return labels, names[best], chances[best]


def _split(block: int, operator: Operator, strengths: Table, tight: int, out: Table) -> None:
    """The components within the block, and the tight edges from them to other blocks."""
    kernel = Adjacency.read(operator.table, block, strengths.get(block, "strength"))
    roots, (places, rows, ghosts) = (
        kernel.components(tight, np.array([0, len(kernel)])),
        kernel.ghost_edges(),
    )
    is_tight = kernel.values[places] >= tight
    out.put(block, root=roots, label=roots.astype(np.int64) + out.starts[block], ghosts=kernel.ghosts)
    out.put(block, inside=roots[rows[is_tight]], outside=ghosts[is_tight])


def _spread(block: int, parts: Table, labels: Table, out: Table) -> None:
    least, theirs = np.array(labels.get(block, "label")), labels.take("label", parts.get(block, "ghosts"))
    np.minimum.at(least, parts.get(block, "inside"), theirs[parts.get(block, "outside")])
    out.put(block, label=least[parts.get(block, "root")])


def _post_flows(block: int, operator: Operator, labels: Table, largest: int, mail: Table) -> np.ndarray:
    """Send each label's size, mass and outflow here to the block of the node that it names."""
    steps, own, mass = operator.matrix(block), labels.get(block, "label"), operator.mass(block)
    everywhere = steps.with_ghosts(labels, block, "label").astype(np.uint32).view(np.int32)
    firsts, ranks = distinct(own)
    sizes = np.bincount(ranks)
    outflows = mass * steps.leaving(everywhere, (sizes <= largest)[ranks])  # a larger group is no trap
    totals = [sizes, np.bincount(ranks, mass), np.bincount(ranks, outflows)]
    mail.put(block, label=own[firsts], totals=np.column_stack(totals))
    return np.searchsorted(own[firsts], labels.starts)


def _deepest(arrived: Inbox, rule: _Rule) -> tuple[np.ndarray, np.ndarray]:
    labels = arrived.collect("label")
    firsts, ranks = distinct(labels)
    sizes, masses, outflows = (np.bincount(ranks, column) for column in arrived.collect("totals").T)
    traps = np.flatnonzero((sizes <= rule.largest) & (outflows < rule.chance * masses))
    chances = outflows[traps] / masses[traps]
    best = np.argsort(chances, kind="stable")[: rule.most]
    return labels[firsts[traps[best]]] * _SIZES + sizes[traps[best]].astype(np.int64), chances[best]
