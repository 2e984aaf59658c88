"""`eigenfold project`, `export` and `reconstruct`: from a store to a file."""

from typing import Annotated, Any

import typer

from eigenfold.cli.flags import InputPath, Json, StorePath, VersionName, flags_of, given
from eigenfold.cli.output import print_fields, print_json, progress
from eigenfold_core.settings import ProjectSettings

Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="A new .zarr, .npy, .parquet or .csv.")]


@flags_of(ProjectSettings)
def project(
    store: StorePath,
    data: InputPath,
    output: Output,
    version: VersionName = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Project the rows of INPUT, and write their coordinates, novelty and status to OUTPUT."""
    settings = ProjectSettings.parse(given(flags))
    from eigenfold_core.location import locate
    from eigenfold_core.store import Store
    from eigenfold_workers.projecting import project_to

    with progress():
        done = project_to(Store(store).open(version), data, locate(output), settings)
    if json:
        print_json(done)
        return
    counts = {"rows": done.rows, "novel": done.novel, "without coordinates": done.not_ok}
    partial = {"coverage": f"{done.coverage:.1%} of the model's features"} if done.coverage < 1 else {}
    print_fields(
        {"version": done.version, **{name: f"{count:,}" for name, count in counts.items()}} | partial
    )


def export(
    store: StorePath,
    output: Output,
    write_back: Annotated[
        bool, typer.Option("--write-back", help="OUTPUT is the fitted AnnData; add the results to it.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace results that it has already.")
    ] = False,
    version: VersionName = None,
    json: Json = False,
) -> None:
    """Write the fitted rows' coordinates, with their ids and clusters, to OUTPUT."""
    from eigenfold.api import load

    model = load(store, version, verify=False)
    keys = model.write_back(output, overwrite) if write_back else []
    if not write_back:
        model.export(output)
    if json:
        print_json({"version": model.version, "rows": model.report.rows, "keys": keys})
    else:
        print(
            f"Wrote {', '.join(keys) or f'{model.report.rows:,} rows'} of version {model.version} to {output}"
        )


def reconstruct(
    store: StorePath,
    coordinates: Annotated[str, typer.Argument(metavar="COORDINATES", help="An array or table of them.")],
    output: Output,
    version: VersionName = None,
    json: Json = False,
) -> None:
    """Write the rows that would be given the COORDINATES to OUTPUT."""
    from eigenfold_core.location import locate
    from eigenfold_core.store import Store
    from eigenfold_workers.reconstructing import reconstruct_to

    opened = Store(store).open(version)
    rows = reconstruct_to(opened, coordinates, locate(output))
    if json:
        print_json({"version": opened.name, "rows": rows})
    else:
        print(f"Wrote {rows:,} rows from version {opened.name} to {output}")
