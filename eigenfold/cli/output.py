"""What commands print: progress on standard error, results on standard output."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

if TYPE_CHECKING:
    from eigenfold_core.manifest import Manifest


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {value}")


def summary(manifest: "Manifest", judged: bool = True) -> dict[str, object]:
    from eigenfold.verdict import verdict_of

    report, settings, drift = manifest.report, manifest.settings, manifest.report.drift
    copies = report.rows - (report.distinct_rows or report.rows)
    fields: dict[str, object] = {
        "version": manifest.version,
        "method": settings.method,
        "rows": f"{report.rows:,} x {manifest.input.features:,}"
        + (f", {copies:,} of them copies" if copies else ""),
    }
    if report.recall is not None and report.n_pieces:
        fields["recall"] = f"{report.recall:.3f} of {report.n_neighbors} neighbours, measured on a sample"
        joined = f", joined by {_count(report.n_pieces - 1, 'weak link')}" if report.links else ""
        islands = (
            f"; {_count(report.n_islands, 'small island')} placed by projection" if report.n_islands else ""
        )
        fields["graph"] = f"{_count(report.n_pieces, 'connected piece')}{joined}{islands}"
    if report.bandwidth is not None:
        fields["bandwidth"] = f"{report.bandwidth:.4g}"
    first, last = manifest.eigenvalues[0], manifest.eigenvalues[settings.n_components - 1]
    fields["components"] = f"{settings.n_components}, eigenvalues {first:.9g} to {last:.9g}"
    how = f"{report.solver}, {report.passes} passes" if report.passes else report.solver
    if report.residuals:
        fields["residuals"] = (
            f"at most {max(report.residuals):.1e}, for an error of {max(report.errors):.2%} ({how})"
        )
    if report.cluster_sizes:
        fields["clusters"] = ", ".join(f"{size:,}" for size in report.cluster_sizes) + " rows"
    landmarks = f" with {report.landmarks:,} landmarks" if report.landmarks else ""
    fields["projection error"] = f"{report.projection_error:.2%}{landmarks}"
    if drift:
        fields["drift"] = f"{drift.after:.1%} from {drift.aligned_to} ({drift.before:.0%} unaligned)"
        advice = "compute stored coordinates again" if drift.backfill else "not needed"
        fields["back-fill"] = f"{advice}: they are up to {drift.since_backfill:.1%} off"
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in report.seconds.items())
    fields["time"] = f"{sum(report.seconds.values()):.1f} s ({stages})"
    if judged:
        verdict = verdict_of(manifest)
        fields["verdict"] = " ".join([verdict.headline, *verdict.cautions])
    return fields


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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
