"""`eigenfold fit` and `eigenfold refit`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eigenfold.arguments import fit_settings, plan_settings, refit_arguments
from eigenfold.cli.flags import Config, InputPath, Json, StorePath, flags_of, given
from eigenfold.cli.output import print_fields, print_json, progress
from eigenfold_core.errors import EigenfoldError, InputError
from eigenfold_core.settings import GateSettings, RunSettings, Settings

if TYPE_CHECKING:
    from eigenfold_core.store import Store

NOT_PROMOTED = 3  # the exit code of a fit that ran but did not pass
_YEAR = 365 * 24 * 3600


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
    from eigenfold_core.store import Store

    if plan:
        _print_plan(data, Store(store), plan_settings(given(flags, config)), json)
        return
    with progress():
        settings = fit_settings(data, given(flags, config))
    if not _fit_and_print(data, Store(store), settings, json):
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
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="After each re-fit, run `prune --keep N`.")
    ] = None,
    config: Config = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Fit today's rows with the current version's settings, keeping the coordinates where they are."""
    from eigenfold_core.store import Store
    from eigenfold_core.upkeep import prune

    settings, interval = given(flags, config), None if every is None else _seconds(every)

    def once() -> bool:
        is_served = _fit_and_print(*refit_arguments(Store(store), data, settings), json)
        for name in [] if keep is None else prune(Store(store), keep):
            print(f"deleted {name}", file=sys.stderr)
        return is_served

    if interval is None:
        raise typer.Exit(0 if once() else NOT_PROMOTED)
    refit_arguments(Store(store), data, settings)  # a wrong command is not worth repeating
    while True:
        started = time.monotonic()
        try:
            once()
        except EigenfoldError as error:  # one bad night must not end the schedule
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        time.sleep(interval - (time.monotonic() - started) % interval)


def _seconds(text: str) -> float:
    from dask.utils import parse_timedelta

    try:
        seconds = float(parse_timedelta(text))
    except (ValueError, KeyError, IndexError, OverflowError):
        seconds = 0
    if not (1 <= seconds <= _YEAR and text[0].isdigit() and text[-1].isalpha()):
        raise InputError(f"every cannot be {text!r}: give from 1s to 365d with its unit, such as 30m or 24h")
    return seconds


def _fit_and_print(data: str, store: "Store", settings: Settings, json: bool) -> bool:
    """Returns whether the result is being served."""
    from eigenfold.summary import summary
    from eigenfold_workers.fitting import run_fit

    with progress():
        outcome = run_fit(data, store, settings)
    manifest = outcome.version.manifest
    if json:
        state = {"promoted": not outcome.held_back, "unchanged": outcome.unchanged}
        print_json(state | {"held_back": outcome.held_back} | manifest.model_dump(exclude={"arrays"}))
    elif outcome.unchanged:
        print(f"The input is unchanged, so version {manifest.version} was not fitted again.")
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
    least = readable(plan.least_memory_bytes)
    print_fields(
        {
            "rows": f"{plan.rows:,} x {plan.features:,}",
            "memory": f"{readable(plan.memory_bytes)}; the least that would do is {least}",
            "tasks at once": plan.tasks_at_once,
            "scratch": f"up to {readable(plan.scratch_bytes)}",
            "store": f"{readable(plan.store_bytes)}"
            + (f", with {plan.landmarks:,} landmarks" if plan.landmarks else ""),
            "time": f"roughly {format_time(max(plan.seconds, 1))}",
        }
    )
