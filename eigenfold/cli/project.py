"""`eigenfold project`."""

from typing import Annotated, Any

import typer

from eigenfold.cli.flags import InputPath, Json, StorePath, VersionName, flags_of, given
from eigenfold.cli.output import print_fields, print_json, progress
from eigenfold_core.settings import RunSettings


@flags_of(RunSettings)
def project(
    store: StorePath,
    data: InputPath,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="Folder or URL of a new Zarr group.")],
    version: VersionName = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Project the rows of INPUT, and write their coordinates, novelty and status to OUTPUT."""
    settings = RunSettings.parse(given(flags))
    from eigenfold_core.location import locate
    from eigenfold_core.store import Store
    from eigenfold_workers.projecting import project_to_zarr

    with progress():
        done = project_to_zarr(Store(store).open(version), data, locate(output), settings)
    if json:
        print_json(done)
    else:
        counts = {"rows": done.rows, "novel": done.novel, "without coordinates": done.not_ok}
        print_fields({"version": done.version, **{name: f"{count:,}" for name, count in counts.items()}})
