"""`eigenfold fit` and `eigenfold refit`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eigenfold.cli.flags import Config, InputPath, Json, StorePath, flags_of, given
from eigenfold.cli.output import print_fields, print_json, progress, summary
from eigenfold_core.errors import EigenfoldError, InputError
from eigenfold_core.settings import GateSettings, RunSettings, Settings

if TYPE_CHECKING:
    from eigenfold_core.store import Store

NOT_PROMOTED = 3  # the exit code of a fit that ran but did not pass


@flags_of(Settings)
def fit(
    data: InputPath,
    store: StorePath,
    config: Config = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Print the memory, disk and time needed, and stop.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Embed the rows of INPUT, and store the model as a new version in STORE."""
    settings = Settings.parse(given(flags, config))
    from eigenfold_core.store import Store

    if plan:
        _print_plan(data, Store(store), settings, json)
    elif not _fit_and_print(data, Store(store), settings, json):
        raise typer.Exit(NOT_PROMOTED)


@flags_of(RunSettings, GateSettings)
def refit(
    store: StorePath,
    data: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="By default, the current version's.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Repeat at this interval, such as 24h.")
    ] = None,
    config: Config = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Fit today's rows with the current version's settings, keeping the coordinates where they are."""
    from eigenfold.api import refit_arguments
    from eigenfold_core.store import Store

    settings, interval = given(flags, config), _seconds(every) if every else None
    arguments = refit_arguments(Store(store), data, settings)
    if interval is None:
        raise typer.Exit(0 if _fit_and_print(*arguments, json) else NOT_PROMOTED)
    while True:
        started = time.monotonic()
        try:
            _fit_and_print(*refit_arguments(Store(store), data, settings), json)
        except EigenfoldError as error:  # one bad night must not end the schedule
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        time.sleep(interval - (time.monotonic() - started) % interval)


def _seconds(text: str) -> float:
    from dask.utils import parse_timedelta

    try:
        seconds = float(parse_timedelta(text))
    except (ValueError, KeyError, IndexError):
        seconds = 0
    if seconds < 1 or not text[0].isdigit():
        raise InputError(f"every cannot be {text!r}: give a time of a second or more, such as 30m or 24h")
    return seconds


def _fit_and_print(data: str, store: "Store", settings: Settings, json: bool) -> bool:
    """Returns whether the result is being served."""
    from eigenfold_workers.fitting import run_fit

    with progress():
        outcome = run_fit(data, store, settings)
    manifest = outcome.version.manifest
    if json:
        state = {"promoted": not outcome.held_back, "unchanged": outcome.unchanged}
        print_json(state | manifest.model_dump(exclude={"arrays"}))
    elif outcome.unchanged:
        print(f"The input is unchanged, so version {manifest.version} stays current.")
    else:
        print_fields(summary(manifest))
    if outcome.held_back:
        print(f"held back: {outcome.why_held_back}", file=sys.stderr)
    return not outcome.held_back


def _print_plan(data: str, store: "Store", settings: Settings, json: bool) -> None:
    from dask.utils import format_time

    from eigenfold_workers.execution.budget import readable
    from eigenfold_workers.fitting import plan_fit

    plan = plan_fit(data, store, settings)
    if json:
        print_json(plan)
        return
    print_fields(
        {
            "rows": f"{plan.rows:,} x {plan.features:,}",
            "memory": f"{readable(plan.memory_bytes)}; the least that would do is {readable(plan.least_memory_bytes)}",
            "tasks at once": plan.tasks_at_once,
            "scratch": f"up to {readable(plan.scratch_bytes)}",
            "store": f"{readable(plan.store_bytes)}"
            + (f", with {plan.landmarks:,} landmarks" if plan.landmarks else ""),
            "time": f"roughly {format_time(max(plan.seconds, 1))}",
        }
    )
