"""What commands print: progress on standard error, results on standard output."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pydantic_core import to_jsonable_python


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {value}")


@contextmanager
def progress() -> Iterator[None]:
    """Show the library's log: a live line per stage on a terminal, plain lines elsewhere."""
    log = logging.getLogger("eigenfold")
    with ExitStack() as stack:
        handler = _LiveStages(stack) if sys.stderr.isatty() else logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        yield


class _LiveStages(logging.Handler):
    def __init__(self, stack: ExitStack) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        super().__init__()
        stage, detail = (
            TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}")
        )
        columns = SpinnerColumn(finished_text="✓"), stage, TimeElapsedColumn(), detail
        self._display = stack.enter_context(
            Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        )
        self._lines: dict[str, Any] = {}
        self._running: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        stage = getattr(record, "stage", None)
        if stage is None and (self._running is None or record.levelno > logging.INFO):
            self._display.console.print(record.getMessage(), markup=False, highlight=False)
        elif stage is None:
            self._display.update(self._running, detail=record.getMessage())
        elif hasattr(record, "seconds"):
            self._display.update(self._lines[stage], completed=1)
            self._running = None
        else:
            if stage not in self._lines:
                self._lines[stage] = self._display.add_task(stage, total=1, detail="")
            self._running = self._lines[stage]
