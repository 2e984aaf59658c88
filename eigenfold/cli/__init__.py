"""The `eigenfold` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import sys

import typer

from eigenfold.cli.serve import serve
from eigenfold_core.errors import EigenfoldError

app = typer.Typer(
    help="Manifold learning for data larger than memory, served in production.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (serve,):
    app.command()(command)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="eigenfold")
    except EigenfoldError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
