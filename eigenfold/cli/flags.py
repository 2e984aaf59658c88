"""Command-line flags made from a settings class, so that each setting is defined once."""

import tomllib
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from eigenfold_core.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="Folder or URL of the store.")]
InputPath = Annotated[
    str, typer.Argument(metavar="INPUT", help="Zarr (path or URL), AnnData, .npy, Parquet or CSV.")
]
VersionName = Annotated[
    str | None, typer.Option("--version", metavar="NAME", help="By default, the current one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Settings by keyword; flags override them.")
]

_METAVARS = {
    **dict.fromkeys(("listen", "metrics", "scheduler"), "ADDRESS"),
    **dict.fromkeys(("memory", "max_message"), "SIZE"),
    **dict.fromkeys(("method", "metric", "knn", "solver", "edges"), "NAME"),
    **dict.fromkeys(("id_column", "skip_columns", "weights"), "COLUMN"),
    "scratch": "PATH",
}


def flags_of(*sections: type[BaseModel]) -> Callable[[Command], Command]:
    """Put a flag for each field in place of the command's `**flags`. The settings class validates them."""

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        fields = [_flag(*field) for section in sections for field in section.model_fields.items()]
        command.__signature__ = signature(command).replace(parameters=[*own, *fields])  # type: ignore[attr-defined]
        return command

    return decorate


def given(flags: dict[str, Any], config: Path | None = None) -> dict[str, Any]:
    """The flags that were passed, over the settings in a TOML file."""
    passed = {name: value for name, value in flags.items() if value not in (None, False)}
    if config is None:
        return passed
    try:
        return tomllib.loads(config.read_text(encoding="utf-8-sig")) | passed
    except OSError as error:
        raise InputError(f"cannot read {config}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{config} is not TOML in UTF-8: {error}") from None


def flag_name(setting: str) -> str:
    return "--" + setting.removeprefix("n_").replace("_", "-")


def _flag(name: str, field: FieldInfo) -> Parameter:
    spelling = flag_name(name)
    if field.annotation is bool:
        annotation: Any = Annotated[bool, typer.Option(spelling, help=field.description)]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=annotation)
    metavar = _METAVARS.get(name, "PATH" if field.annotation == Path | None else "N")
    text = field.description if field.default is None else f"{field.description}  [default: {field.default}]"
    annotation = Annotated[str | None, typer.Option(spelling, help=text, metavar=metavar)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
