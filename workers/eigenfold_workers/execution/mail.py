"""Moving rows between blocks with one stored array per sender, however many receivers there are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eigenfold_core.grouping import distinct, group_by, starts_of
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table


def post(
    mail: Table, sender: int, addresses: np.ndarray, n_addresses: int, **columns: np.ndarray
) -> np.ndarray:
    """Store the columns' rows in order of address, and return where each address starts."""
    order, starts = group_by(addresses, n_addresses)
    mail.put(sender, **{name: column.take(order, axis=0) for name, column in columns.items()})
    return starts


@dataclass(frozen=True)
class Inbox:
    """What every sender posted to a range of addresses."""

    mail: Table
    starts: np.ndarray  # (senders, addresses + 1)

    @property
    def sizes(self) -> np.ndarray:
        """Rows by sender."""
        return self.starts[:, -1] - self.starts[:, 0]

    def parcel(self, sender: int, column: str) -> np.ndarray:
        return self.mail.get(sender, column, int(self.starts[sender, 0]), int(self.starts[sender, -1]))

    def parcels(self, column: str) -> Iterator[np.ndarray]:
        for sender in np.flatnonzero(self.sizes).tolist():
            yield self.parcel(sender, column)

    def collect(
        self, column: str, senders: Sequence[int] | None = None, places: np.ndarray | None = None
    ) -> np.ndarray:
        """The parcels end to end, in order of sender; or each of those rows at its entry in `places`."""
        senders = np.flatnonzero(self.sizes).tolist() if senders is None else senders
        like, starts = self.mail.get(0, column, 0, 0), starts_of(self.sizes[list(senders)])
        collected = np.empty((starts[-1], *like.shape[1:]), like.dtype)

        def fill(turn: int) -> None:
            here = slice(*starts[turn : turn + 2])
            collected[here if places is None else places[here]] = self.parcel(senders[turn], column)

        list(self.mail.scratch.fetch_each(fill, range(len(senders))))
        return collected


def inboxes(mail: Table, posted: Sequence[np.ndarray], cuts: Sequence[int] | None = None) -> list[Inbox]:
    """An inbox for each address, or for each range between `cuts`, from what `post` returned."""
    starts = np.stack(posted)
    cuts = range(starts.shape[1]) if cuts is None else cuts
    return [Inbox(mail, starts[:, cuts[i] : cuts[i + 1] + 1]) for i in range(len(cuts) - 1)]


def gather(runner: Runner, source: Table, column: str, wanted: Table, ids: str) -> Table:
    """A table with the blocks of `wanted`, whose `column` holds source[column][wanted[ids]].

    Unlike `take`, it moves each row once even where the ids are scattered over all blocks.
    """
    requests, replies, gathered = (wanted.like(label) for label in ("requests", "replies", "gathered"))
    if column in source.joined:
        runner.map(_take, wanted.blocks, wanted=wanted, ids=ids, source=source, column=column, out=gathered)
        return gathered
    posted = runner.map(_request, wanted.blocks, wanted=wanted, ids=ids, source=source, requests=requests)
    asked = inboxes(requests, posted)
    posted = runner.map(_reply, source.blocks, asked, source=source, column=column, replies=replies)
    runner.map(
        _arrange, wanted.blocks, inboxes(replies, posted), requests=requests, column=column, out=gathered
    )
    requests.drop()
    replies.drop()
    return gathered


def _take(block: int, wanted: Table, ids: str, source: Table, column: str, out: Table) -> None:
    out.put(block, **{column: source.take(column, wanted.get(block, ids))})


def _request(block: int, wanted: Table, ids: str, source: Table, requests: Table) -> np.ndarray:
    rows = wanted.get(block, ids).astype(np.int64, copy=False)
    firsts, ranks = distinct(rows)
    requests.put(block, rows=rows[firsts], ranks=ranks)
    return np.searchsorted(rows[firsts], source.starts)


def _reply(block: int, asked: Inbox, source: Table, column: str, replies: Table) -> np.ndarray:
    rows = asked.collect("rows") - source.starts[block]
    replies.put(block, values=source.get(block, column).take(rows, axis=0))
    return starts_of(asked.sizes)


def _arrange(block: int, answered: Inbox, requests: Table, column: str, out: Table) -> None:
    out.put(block, **{column: answered.collect("values").take(requests.get(block, "ranks"), axis=0)})
