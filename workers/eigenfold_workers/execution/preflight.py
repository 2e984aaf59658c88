"""Checks that run on each worker before a job starts. Each returns what is wrong, or None."""

import hashlib
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path

import eigenfold_core
import eigenfold_workers
from eigenfold_core.errors import EigenfoldError
from eigenfold_core.location import Location

OTHER_CODE = "has another version of eigenfold; install the same one everywhere"


@cache
def code_digest() -> str:
    """Taken once, since a process goes on running its old code after an upgrade on disk."""
    folders = (Path(package.__path__[0]) for package in (eigenfold_core, eigenfold_workers))
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def importer() -> Callable[[str], str | None]:
    """A nested function travels by value, so it runs even where eigenfold is not installed."""

    def problem_importing(expected: str) -> str | None:
        import importlib

        try:
            for module in ("fitting", "projecting", "inputs.zarr_source", "execution.cluster"):
                importlib.import_module(f"eigenfold_workers.{module}")
            found = importlib.import_module("eigenfold_workers.execution.preflight").code_digest()
        except ImportError as error:
            return f"cannot import {error.name}; install eigenfold on the scheduler and on every worker"
        return None if found == expected else OTHER_CODE

    return problem_importing


def problem_in(check_input: Callable[[], object]) -> str | None:
    try:
        check_input()
    except EigenfoldError as error:
        return f"cannot read the input: {error}"
    return None


def problem_sharing(location: Location, token: str) -> str | None:
    try:
        location.read(f"{token}/driver")
        location.write(f"{token}/{secrets.token_hex(6)}", b"")
    except EigenfoldError as error:
        return f"does not share {location} ({error}); use a shared file system or an object store"
    return None
