"""Rewriting the rows once as nodes: distinct rows in cell order, near cells together.

A sample gives the centres of regions. Each row is mailed to its region, and each region is cut into
cells by k-means. Blocks are runs of whole regions, so the nodes' order does not depend on them.
"""

import itertools
import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from eigenfold_core import grouping
from eigenfold_core.grouping import distinct, group_by, nearest_centre, starts_of
from eigenfold_core.preparation import Preparation
from eigenfold_workers.execution.mail import Inbox, inboxes
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.ordering import bisection_order, chain_order
from eigenfold_workers.graph.previous import PreviousGraph
from eigenfold_workers.inputs.scan import Scan, Slabs

MAX_REGIONS = 4096
_CELL_ROWS = 256
_CENTRES_VALUES = 1 << 25  # all cells' centres together; past this, cells grow
_FEW_ROWS = 16  # of the sample
_SMALLEST_BLOCK = 4096  # below this, a second task costs more than it saves


@dataclass(frozen=True)
class Cells:
    regions: np.ndarray  # (regions, features) centres
    region_starts: np.ndarray  # each region's first cell
    centres: np.ndarray  # (cells, features)
    starts: np.ndarray  # each cell's first node

    @classmethod
    def read(cls, layout: Table) -> "Cells":
        return cls(*(layout.get(0, field.name) for field in fields(cls)))

    def write(self, layout: Table) -> None:
        layout.put(0, **vars(self))

    def within(self, start: int, stop: int) -> range:
        """The cells of the nodes `start` to `stop`."""
        return range(*np.searchsorted(self.starts, [start, stop]))


class Nodes(BaseModel):
    table: Table  # rows, hashes, copies (or their weight), first_row; origin, with a previous graph
    of_rows: Table  # node, for each input row
    layout: Table  # the fields of Cells
    renumbered: Table | None  # node, for each node of the previous graph
    n_features: int
    n_kept: int = 0  # nodes that the previous graph had too

    def __len__(self) -> int:
        return self.table.size

    def cells(self) -> Cells:
        return Cells.read(self.layout)


def region_count(n_rows: int, n_features: int) -> int:
    """Each row is compared with all regions, so past a few million rows they grow in size as in number."""
    rows_each = min(max(8192, 5 * math.isqrt(n_rows)), 2_000_000 // n_features)
    return min(max(n_rows // rows_each, min(n_rows // 1024, 32), 1), MAX_REGIONS)


def cell_rows(n_rows: int, n_features: int) -> int:
    usual = min(max(math.isqrt(n_rows), 32), _CELL_ROWS)
    return max(usual, n_rows // min(1 << 18, _CENTRES_VALUES // n_features))


def build_nodes(
    runner: Runner, scan: Scan, prepare: Preparation, seed: int, row_cost: int, previous: PreviousGraph | None
) -> Nodes:
    """`row_cost` is what later tasks will hold per node, in bytes; it sets the size of the blocks."""
    scratch, slabs = runner.scratch, scan.slabs
    n_features = prepare.width
    layout = scratch.table("layout", durable=True)
    regions = _kept_regions(previous, scan, prepare) if previous else _choose_regions(scan, prepare, seed)
    layout.put(0, regions=regions)

    mail = scratch.table("rows")
    posted = runner.map(
        _post_rows,
        slabs.numbers,
        slabs=slabs,
        weights=scan.weights,
        prepare=prepare,
        seed=seed,
        layout=layout,
        mail=mail,
    )
    cuts = _cut_into_blocks(runner, np.diff(sum(posted)), row_cost)
    table, replies = scratch.table("nodes"), scratch.table("replies")
    built = runner.map(
        _build_block,
        range(len(cuts) - 1),
        inboxes(mail, posted, cuts),
        cuts[:-1],
        cell_rows=cell_rows(scan.n_distinct, n_features),
        previous=previous,
        table=table,
        replies=replies,
    )
    table = table.sized([block.cell_sizes.sum() for block in built])
    layout.put(
        0,
        region_starts=starts_of(np.concatenate([block.region_sizes for block in built])),
        centres=np.concatenate([block.centres for block in built]),
        starts=starts_of(np.concatenate([block.cell_sizes for block in built])),
    )

    of_rows = scratch.table("nodes-of-rows", slabs.starts, durable=True)
    answers = inboxes(replies, [block.replied for block in built])
    runner.map(_number_rows, slabs.numbers, answers, mail=mail, nodes=table, of_rows=of_rows)
    mail.drop()
    replies.drop()
    table = runner.made_durable(table, join="rows")
    renumbered = previous.renumber(runner, table, cuts) if previous else None
    log.info("%d distinct rows in %d blocks", table.size, len(table.blocks))
    counts = {"n_features": n_features, "n_kept": sum(block.n_kept for block in built)}
    return Nodes(table=table, of_rows=of_rows, layout=layout, renumbered=renumbered, **counts)


def _choose_regions(scan: Scan, prepare: Preparation, seed: int) -> np.ndarray:
    count = min(region_count(scan.n_distinct, prepare.width), math.ceil(len(scan.sample) / 8))
    sample = prepare(scan.sample[np.argsort(grouping.scramble(scan.sample_hashes, seed))])[0]
    centres = grouping.k_means(sample, count)
    centres, sizes = grouping.means_by_label(sample, nearest_centre(sample, centres))
    return centres[bisection_order(centres, sizes)]


def _kept_regions(previous: PreviousGraph, scan: Scan, prepare: Preparation) -> np.ndarray:
    """A centre of few rows could give away one that was erased, so those are taken from today's rows."""
    centres, sample = np.array(previous.array("regions")), prepare(scan.sample)[0]
    labels = nearest_centre(sample, centres)
    sizes = np.bincount(labels, minlength=len(centres))
    is_renewed = sizes[labels] <= min(_FEW_ROWS, sizes.mean() / 4)
    centres[sizes == 0] = sample[np.arange(np.sum(sizes == 0)) % len(sample)]
    means, _ = grouping.means_by_label(sample[is_renewed], labels[is_renewed])
    centres[np.unique(labels[is_renewed])] = means
    return centres


def _post_rows(
    slab: int,
    slabs: Slabs,
    weights: Table | None,
    prepare: Preparation,
    seed: int,
    layout: Table,
    mail: Table,
) -> np.ndarray:
    """Send each distinct row of the slab to its region."""
    rows, regions = slabs.prepared(slab, prepare), layout.get(0, "regions")
    hashes = grouping.scramble(grouping.hash_rows(rows), seed)
    picked, ranks = distinct(hashes)
    order, starts = group_by(nearest_centre(rows, regions)[picked], len(regions))
    places = _inverse(order)[ranks]
    first_row = np.empty(len(order), np.int64)
    first_row[places[::-1]] = np.arange(*slabs.starts[slab : slab + 2])[::-1]  # the last write wins
    sent = picked[order]
    copies = np.bincount(places, weights.get(slab, "weight") if weights else None)
    mail.put(slab, rows=rows.take(sent, axis=0), hashes=hashes[sent], copies=copies)
    mail.put(slab, first_row=first_row, places=places)
    return starts


def _cut_into_blocks(runner: Runner, region_sizes: np.ndarray, row_cost: int) -> list[int]:
    """The regions at which blocks start: as few blocks as memory allows, and the same for every slot."""
    budget, ends = runner.budget, starts_of(region_sizes)
    most = budget.rows_within(row_cost)
    if region_sizes.max() > most:
        what = f"a region of {region_sizes.max():,} rows"
        raise budget.refusal(what, int(region_sizes.max()) * row_cost * budget.threads, "use fewer workers")
    count = max(math.ceil(ends[-1] / most), min(budget.slots, ends[-1] // _SMALLEST_BLOCK))
    while True:
        if count > budget.slots:
            count = math.ceil(count / budget.slots) * budget.slots
        targets = np.linspace(0, ends[-1], count + 1)[1:-1]
        inner = np.searchsorted((ends[:-1] + ends[1:]) / 2, targets)
        inner = inner[np.unique(ends[inner], return_index=True)[1]]
        cuts = [0, *inner[(ends[inner] > 0) & (ends[inner] < ends[-1])].tolist(), len(region_sizes)]
        if np.diff(ends[cuts]).max() <= most:
            return cuts
        count += 1 + count // 16


class _Built(NamedTuple):
    region_sizes: np.ndarray  # in cells
    cell_sizes: np.ndarray
    centres: np.ndarray
    replied: np.ndarray
    n_kept: int


def _build_block(
    block: int,
    inbox: Inbox,
    first_region: int,
    cell_rows: int,
    previous: PreviousGraph | None,
    table: Table,
    replies: Table,
) -> _Built:
    hashes, n_regions = inbox.collect("hashes"), inbox.starts.shape[1] - 1
    regions = np.repeat(np.tile(np.arange(n_regions), len(inbox.starts)), np.diff(inbox.starts).ravel())
    by_region, region_starts = group_by(regions, n_regions)
    known = previous.regions(first_region, first_region + n_regions) if previous else None

    # Each region's rows are put in cell order where they lie, as fresh memory is slow to get.
    rows, nodes = inbox.collect("rows", places=_inverse(by_region)), np.empty(len(hashes), np.int64)
    count, centres, cell_sizes, origins = 0, [], [], []
    for region, (start, stop) in enumerate(itertools.pairwise(region_starts)):
        members = by_region[start:stop]
        picked, ranks = distinct(hashes[members])  # in order of hash, which is a random order
        shuffled = rows.take(start + picked, axis=0)
        origin, labels = known.match(region, hashes[members[picked]], shuffled) if known else (None, None)
        if labels is None:
            labels = _cut_into_cells(shuffled, cell_rows)
        order = group_by(labels, labels.max(initial=0) + 1)[0]
        shuffled.take(order, axis=0, out=rows[count : count + len(order)], mode="clip")
        nodes[members] = count + _inverse(order)[ranks]
        count += len(order)
        means, sizes = grouping.means_by_label(shuffled, labels)
        centres.append(means)
        cell_sizes.append(sizes)
        if origin is not None:
            origins.append(origin[order])

    node_hashes, first_row = np.empty(count, np.uint64), np.empty(count, np.int64)
    node_hashes[nodes] = hashes
    first_row[nodes[::-1]] = inbox.collect("first_row")[::-1]
    copies = np.bincount(nodes, inbox.collect("copies"))
    table.put(block, rows=rows[:count], hashes=node_hashes, copies=copies, first_row=first_row)
    if known:
        table.put(block, origin=np.concatenate(origins))
    replies.put(block, nodes=nodes)
    region_sizes = np.array([len(sizes) for sizes in cell_sizes])
    n_kept = sum(int(np.count_nonzero(origin >= 0)) for origin in origins)
    return _Built(
        region_sizes, np.concatenate(cell_sizes), np.concatenate(centres), starts_of(inbox.sizes), n_kept
    )


def _cut_into_cells(shuffled: np.ndarray, cell_rows: int) -> np.ndarray:
    count = round(len(shuffled) / cell_rows)
    if count <= 1:
        return np.zeros(len(shuffled), np.int64)
    centres = grouping.k_means(shuffled[: 64 * count], count)
    return nearest_centre(shuffled, centres[chain_order(centres)])


def _number_rows(slab: int, answers: Inbox, mail: Table, nodes: Table, of_rows: Table) -> None:
    posted = answers.collect("nodes") + np.repeat(nodes.starts[:-1], answers.sizes)
    of_rows.put(slab, node=posted[mail.get(slab, "places")].astype(np.uint32))


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse
