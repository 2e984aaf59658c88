"""Each row visits the cells near it. Where those are in another block, it goes there as a guest.

Rows leave in waves, a stripe of every block at a time, which bounds both memory and scratch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eigenfold_core.grouping import distinct, squares_between, starts_of
from eigenfold_core.kernels.candidates import list_probes, list_shortlists
from eigenfold_core.kernels.compile import read_only
from eigenfold_core.kernels.lists import merge
from eigenfold_core.kernels.tiles import TILE, workspace
from eigenfold_workers.execution.mail import Inbox, inboxes, post
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.graph.builders import Builder
from eigenfold_workers.graph.cells import Cells
from eigenfold_workers.graph.compare import Rows
from eigenfold_workers.graph.effort import Effort

GUESTS_PER_NODE = 2  # in scratch at one time
_BYTES_PER_PROBE = 64
_PROBES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Probing:
    nodes: Table
    radii: Table  # radius; active, for the rows that probe
    layout: Table  # the fields of Cells
    effort: Effort
    builder: Builder

    def run(self, runner: Runner, lists: Table, active_share: float) -> Table:
        """Better lists, in a new table. `lists` is dropped."""
        blocks, task_bytes = self.nodes.blocks, runner.budget.task_bytes
        guest_bytes = self.nodes.get(0, "rows", 0, 1).nbytes + lists.get(0, "lists", 0, 1).nbytes + 32
        per_row = active_share * (self.effort.probes * _BYTES_PER_PROBE + self.effort.blocks * guest_bytes)
        by_memory = np.diff(self.nodes.starts).max() * per_row / (0.5 * task_bytes)
        waves = math.ceil(max(by_memory, active_share * self.effort.blocks / GUESTS_PER_NODE, 1))
        batch = int(0.3 * task_bytes / (2 * guest_bytes + _BYTES_PER_PROBE * self.effort.probes))
        for wave in range(waves):
            log.info("probing %.1f cells a row, wave %d of %d", self.effort.probes, wave + 1, waves)
            guests, probes, replies, sent, hosted, merged = (
                lists.like(label) for label in ("guests", "probes", "replies", "lists", "lists", "lists")
            )
            stripe = (wave, waves)
            posted = runner.map(
                self._send, blocks, stripe=stripe, lists=lists, guests=guests, probes=probes, out=sent
            )
            lists.drop()
            arrivals = inboxes(guests, [p[0] for p in posted]), inboxes(probes, [p[1] for p in posted])
            replied = runner.map(
                self._host, blocks, *arrivals, batch=batch, lists=sent, replies=replies, out=hosted
            )
            for table in (guests, probes, sent):
                table.drop()
            runner.map(_take_replies, blocks, inboxes(replies, replied), lists=hosted, out=merged)
            replies.drop()
            hosted.drop()
            lists = merged
        return lists

    def _send(
        self, block: int, stripe: tuple[int, int], lists: Table, guests: Table, probes: Table, out: Table
    ) -> tuple[np.ndarray, np.ndarray]:
        cells = Cells.read(self.layout)
        residents = Rows.of_block(self.nodes, block, lists.for_update(block, "lists"))
        mine = cells.within(*self.nodes.span(block))
        pairs = np.concatenate(
            [np.empty((0, 2), np.int32), *self._probes(block, residents, cells, mine, stripe)]
        )
        is_home = (pairs[:, 1] >= mine.start) & (pairs[:, 1] < mine.stop)
        home, away = pairs.compress(is_home, axis=0), pairs.compress(~is_home, axis=0)
        del pairs
        home[:, 1] -= mine.start
        self.builder.search_at_home(residents, home, cells.starts[mine.start : mine.stop + 1])
        out.put(block, lists=residents.lists)

        hosts = self.nodes.block_of(cells.starts[:-1])[away[:, 1]]
        firsts, guest_of_probe = distinct(hosts * len(residents) + away[:, 0])
        leaving, guest_starts = away[firsts, 0], np.searchsorted(hosts[firsts], range(len(self.nodes.starts)))
        guests.put(block, rows=residents.values.take(leaving, axis=0), nodes=residents.nodes[leaving])
        guests.put(block, worst=residents.lists[leaving, -1])
        away[:, 0] = guest_of_probe - guest_starts[hosts]
        return guest_starts, post(probes, block, hosts, len(self.nodes.blocks), pairs=away)

    def _probes(
        self, block: int, residents: Rows, cells: Cells, mine: range, stripe: tuple[int, int]
    ) -> Iterator[np.ndarray]:
        """(row, cell) for the active rows of the stripe."""
        reach = np.float32(self.effort.reach) * self.radii.get(block, "radius")
        askers, length = np.flatnonzero(self.radii.get(block, "active")), self.effort.shortlist
        asker_starts = np.searchsorted(askers, cells.starts - self.nodes.starts[block])
        striped = np.array_split(np.array(mine), stripe[1])[stripe[0]]
        centres = read_only(cells.centres)
        work = workspace(length, centres.shape[1], rounded=True)
        for some in np.array_split(striped, 1 + len(striped) * len(centres) // (1 << 22)):
            if not len(some):
                continue
            gap_squares = squares_between(centres[some], centres)
            near = np.empty((len(some), length), np.int64)
            list_shortlists(np.maximum(gap_squares, np.float32(1e-30), out=gap_squares), some[0], near)
            gaps = 2 * np.sqrt(np.take_along_axis(gap_squares, near, 1))
            starts = asker_starts[some[0] : some[-1] + 2]
            done = int(starts[0])
            while done < starts[-1]:
                pairs = np.empty((_PROBES_AT_ONCE + TILE * length, 2), np.int32)
                done, found = list_probes(
                    residents.values, askers, starts, reach, centres, near, gaps, work, done, pairs
                )
                yield pairs[:found]

    def _host(
        self, block: int, guests: Inbox, probes: Inbox, batch: int, lists: Table, replies: Table, out: Table
    ) -> np.ndarray:
        cells = Cells.read(self.layout)
        residents = Rows.of_block(self.nodes, block, lists.for_update(block, "lists"))
        mine, width = cells.within(*self.nodes.span(block)), residents.lists.shape[1]
        answered, offers = [], []
        for senders in _batches(guests.sizes, batch):
            # A guest brings only the key it has to beat, and takes home what beats it.
            worst = guests.collect("worst", senders)
            party = Rows(
                guests.collect("rows", senders),
                guests.collect("nodes", senders),
                np.repeat(worst[:, None], width, 1),
            )
            pairs = probes.collect("pairs", senders)
            pairs[:, 0] += np.repeat(starts_of(guests.sizes[senders])[:-1], probes.sizes[senders])
            pairs[:, 1] -= mine.start
            self.builder.search_with_guests(residents, party, pairs, cells.starts[mine.start : mine.stop + 1])
            rows, ranks = np.nonzero(party.lists < worst[:, None])
            answered.append(party.nodes[rows].astype(np.uint32))
            offers.append(party.lists[rows, ranks])
        out.put(block, lists=residents.lists)
        nodes = np.concatenate(answered)
        replies.put(block, nodes=nodes, offers=np.concatenate(offers))
        return np.searchsorted(nodes, self.nodes.starts)


def _batches(sizes: np.ndarray, rows: int) -> list[list[int]]:
    """Senders in groups of about `rows` guests; one empty group if nobody came."""
    batches: list[list[int]] = [[]]
    for sender in np.flatnonzero(sizes):
        if batches[-1] and sizes[batches[-1]].sum() + sizes[sender] > rows:
            batches.append([])
        batches[-1].append(int(sender))
    return batches


def _take_replies(block: int, replies: Inbox, lists: Table, out: Table) -> None:
    improved = lists.for_update(block, "lists")
    for nodes, offers in zip(replies.parcels("nodes"), replies.parcels("offers"), strict=True):
        merge(improved, nodes.astype(np.int64) - lists.starts[block], read_only(offers.reshape(-1, 1)))
    out.put(block, lists=improved)
