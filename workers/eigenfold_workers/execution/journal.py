"""The record of finished stages, from which a killed fit resumes.

An entry counts only while what it depends on is unchanged. That includes the code, and the names
of the tables it was made from, so redoing one stage voids all that follow it.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import xxhash
from pydantic import BaseModel
from pydantic_core import to_json

from eigenfold_core.errors import MissingError
from eigenfold_workers.execution.preflight import code_digest
from eigenfold_workers.execution.runner import log
from eigenfold_workers.execution.scratch import Scratch, Table

Outcome = TypeVar("Outcome", bound=BaseModel)
_KEY = re.compile(r"journal-(\d+)\.json")
_TABLE_NAME = re.compile(r"[a-z-]+-[0-9a-f]{12}")


class Journal:
    def __init__(self, scratch: Scratch) -> None:
        self.basis: object = None  # what every stage depends on
        self.task_bytes = 0  # the budget of each task
        self.seconds: dict[str, float] = {}
        self._scratch = scratch
        self._entries: dict[str, Any] = {}
        names = scratch.location.children()
        self._number = max((int(found[1]) for found in map(_KEY.fullmatch, names) if found), default=0)
        with suppress(MissingError, ValueError):
            self._entries = json.loads(bytes(scratch.location.read(f"journal-{self._number}.json")))
            self._forget_what_is_incomplete()
        self._drop_unshared(filter(_TABLE_NAME.fullmatch, names))

    @property
    def has_stages(self) -> bool:
        return any(entry["tables"] for entry in self._entries.values())

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        log.info("%s: started", stage, extra={"stage": stage})
        scratch, started = self._scratch, time.perf_counter()
        read, written = scratch.bytes_read, scratch.bytes_written
        yield
        seconds = time.perf_counter() - started
        self.seconds[stage] = self.seconds.get(stage, 0) + seconds
        traffic = {"read": scratch.bytes_read - read, "written": scratch.bytes_written - written}
        log.info("%s: done in %.1f s", stage, seconds, extra={"stage": stage, "seconds": seconds, **traffic})

    def stage(
        self,
        stage: str,
        kind: type[Outcome],
        depends: object,
        run: Callable[[], Outcome],
        is_intact: Callable[[Outcome], bool] = lambda _: True,
    ) -> Outcome:
        """The outcome of `run`, or that of an earlier process. `is_intact` checks what is not in scratch."""
        if (outcome := self.recall(stage, kind, depends)) is not None and is_intact(outcome):
            log.info("%s: resumed", stage)
            return outcome
        if stale := self._entries.pop(stage, None):
            self._drop_unshared(stale["tables"])
        with self.timed(stage):
            outcome = run()
            self.record(stage, depends, outcome)
        return outcome

    def recall(self, name: str, kind: type[Outcome], depends: object) -> Outcome | None:
        entry = self._entries.get(name)
        if entry is None or entry["depends"] != self._digest(depends):
            return None
        # Blocks that were cut for larger tasks would break the budget.
        return self.recall_any(name, kind) if entry["task_bytes"] <= self.task_bytes else None

    def recall_any(self, name: str, kind: type[Outcome]) -> Outcome | None:
        """The entry, whatever it depended on."""
        entry = self._entries.get(name)
        return entry and kind.model_validate(entry["outcome"], context=self._scratch)

    def record(self, name: str, depends: object, outcome: BaseModel) -> None:
        fields = outcome.model_dump(mode="json")
        stored = {table["name"]: self._stored_bytes(table["name"]) for table in _tables_in(fields)}
        entry = {"depends": self._digest(depends), "outcome": fields, "tables": stored}
        self._entries[name] = entry | {"task_bytes": self.task_bytes}
        # Under a new name, as replacing or deleting a file can mean waiting for a busy disk.
        self._number += 1
        self._scratch.location.write(f"journal-{self._number}.json", json.dumps(self._entries).encode())

    def _drop_unshared(self, tables: Iterable[str]) -> None:
        """Delete those of the tables that no entry refers to."""
        wanted = {table for entry in self._entries.values() for table in entry["tables"]}
        for table in set(tables) - wanted:
            self._scratch.drop(table)

    def _forget_what_is_incomplete(self) -> None:
        """Scratch files are not flushed, so a power cut or a cleaner may have taken some."""
        self._entries = {name: entry for name, entry in self._entries.items() if self._is_complete(entry)}

    def _is_complete(self, entry: dict[str, Any]) -> bool:
        if any(self._stored_bytes(table) != size for table, size in entry["tables"].items()):
            return False
        tables = _tables_in(entry["outcome"])
        return all(Table.model_validate(table, context=self._scratch).has_intact_files() for table in tables)

    def _stored_bytes(self, table: str) -> int:
        sizes = self._scratch.location.sizes(table)
        return sum(size for key, size in sizes.items() if not key.endswith(".partial"))

    def _digest(self, depends: object) -> str:
        return xxhash.xxh3_64_hexdigest(to_json([code_digest(), self.basis, depends]))


def _tables_in(fields: Any) -> Iterator[dict[str, Any]]:
    if isinstance(fields, dict):
        if fields.get("durable"):
            yield fields
        for value in fields.values():
            yield from _tables_in(value)
