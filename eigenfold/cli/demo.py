"""`eigenfold demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to write.")] = Path(
        "eigenfold-demo"
    ),
    rows: Annotated[int, typer.Option(min=2000, max=10_000_000, metavar="N", help="Rows to fit.")] = 100_000,
) -> None:
    """Write a data set, fit it, serve it on loopback, project new points and draw the result."""
    from eigenfold.demo import run

    run(folder, rows)
