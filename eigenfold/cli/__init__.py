"""The `eigenfold` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import sys

import typer

from eigenfold.cli import demo, fit, project, serve, store, trust
from eigenfold_core.errors import ConvergenceError, EigenfoldError

app = typer.Typer(
    help="Manifold learning for data larger than memory, served in production.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo.demo, trust.diagnose, fit.fit, fit.refit, trust.report, serve.serve),
    *(project.project, project.export, project.reconstruct),
    *(store.inspect, store.versions, store.promote, store.rollback, store.prune),
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="eigenfold")
    except EigenfoldError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(fit.NOT_PROMOTED if isinstance(error, ConvergenceError) else 1)
