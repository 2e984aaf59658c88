"""Libraries that only some features need."""

from importlib import import_module
from typing import Any

from eigenfold_core.errors import ResourceError


def optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ResourceError(
            f"this needs {error.name or module}; install eigenfold with its [{extra}] extra"
        ) from None
