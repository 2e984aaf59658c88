"""`eigenfold serve`."""

from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from eigenfold_service.settings import ServerSettings

_METAVARS = {"listen": "ADDRESS", "metrics": "ADDRESS", "max_message": "SIZE"}


def serve(store: Annotated[str, typer.Argument(help="Folder or URL of the store.")], **flags: Any) -> None:
    """Serve a store's current version over gRPC, and follow it as it changes."""
    settings = ServerSettings.parse({name: value for name, value in flags.items() if value is not None})

    from eigenfold_service import supervisor

    supervisor.serve(store, settings)


def _flag(name: str) -> Parameter:
    field = ServerSettings.model_fields[name]
    metavar = _METAVARS.get(name, "PATH" if field.annotation == Path | None else "N")
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, metavar=metavar)
    kind = bool if field.annotation is bool else str | None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, option])


serve.__signature__ = signature(serve).replace(  # type: ignore[attr-defined]
    parameters=[signature(serve).parameters["store"], *map(_flag, ServerSettings.model_fields)]
)
