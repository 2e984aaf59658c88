"""`eigenfold diagnose` and `eigenfold report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eigenfold.cli.flags import InputPath, Json, StorePath, VersionName, flag_name, flags_of, given
from eigenfold.cli.output import print_json, progress
from eigenfold_core.settings import DiagnoseSettings

if TYPE_CHECKING:
    from eigenfold_workers.diagnosis.findings import Trial


@flags_of(DiagnoseSettings)
def diagnose(data: InputPath, json: Json = False, **flags: Any) -> None:
    """Measure the dimension and the graph of INPUT on a sample, and suggest settings."""
    settings = DiagnoseSettings.parse(given(flags))
    from eigenfold_workers.diagnosis import examine

    with progress():
        found = examine.diagnose(data, settings)
    if json:
        print_json(found)
        return
    print("\n".join(found.verdict))
    print("Suggested:", *(f"{flag_name(name)} {value}" for name, value in found.suggested.items()))
    scales = [(s.neighbors, f"{s.radius:.3g}", f"{s.likelihood:.1f}", f"{s.ratio:.1f}") for s in found.scales]
    _print_table(("neighbours", "radius", "dimension by likelihood", "by ratio"), scales)
    _print_trials("neighbours", found.neighbor_trials)
    _print_trials("bandwidth", found.bandwidth_trials)
    if found.suspects:
        edges = [(*edge.rows, f"{edge.length:.3g}", f"{edge.detour:.3g}") for edge in found.suspects[:10]]
        _print_table(("suspect edge from row", "to row", "length", "detour"), edges)


def report(
    store: StorePath,
    output: Annotated[Path, typer.Argument(metavar="[OUTPUT]", help="The page.")] = Path(
        "eigenfold-report.html"
    ),
    color: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column of the input, or a .npy or Zarr array.")
    ] = None,
    components: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="X Y", help="By default, the first two that are no harmonics."),
    ] = None,
    version: VersionName = None,
    json: Json = False,
) -> None:
    """Write one HTML page that says whether to trust a version, and shows it."""
    from eigenfold.api import load
    from eigenfold.page import report_page
    from eigenfold.verdict import verdict_of
    from eigenfold_core.errors import InputError
    from eigenfold_core.store import Store
    from eigenfold_core.upkeep import list_versions
    from eigenfold_workers.outputs import replacing

    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a page, so {output} should end in .html; choose another name")
    model = load(store, version, verify=False)
    history = [v.manifest for v in list_versions(Store(store)) if v.manifest and v.name <= model.version]
    page, verdict = report_page(model, history, color, components), verdict_of(model.manifest)
    with replacing(output) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    if json:
        print_json({"page": output, "verdict": verdict})
    else:
        print(verdict.headline, *verdict.cautions, *verdict.notes, f"Wrote {output}", sep="\n")


def _print_trials(title: str, trials: Sequence["Trial"]) -> None:
    rows = [
        (
            f"{t.value:.3g}",
            t.pieces or "falls apart",
            t.suspect_edges,
            "" if t.change is None else f"{t.change:.0%}",
        )
        for t in trials
    ]
    _print_table((title, "pieces", "suspect edges", "change"), rows)


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(titles, *rows, strict=True)]
    print()
    for row in (titles, *rows):
        print("  ".join(str(cell).rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
