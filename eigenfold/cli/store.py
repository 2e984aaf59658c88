"""Commands that look after a store: inspect, versions, promote, rollback and prune."""

from typing import Annotated

import typer

from eigenfold.cli.flags import Json, StorePath, VersionName
from eigenfold.cli.output import print_fields, print_json


def inspect(store: StorePath, version: VersionName = None, json: Json = False) -> None:
    """Check a version against its checksums, and print what its fit measured."""
    from eigenfold.summary import summary
    from eigenfold_core.store import Store

    opened = Store(store).open(version)
    opened.verify()
    manifest = opened.manifest
    if json:
        print_json(manifest.model_dump(exclude={"arrays"}))
        return
    changed = manifest.settings.model_dump(exclude_defaults=True)
    fields = summary(manifest) | {
        "input": manifest.input.source or "an array in memory",
        "settings": ", ".join(f"{name} = {value}" for name, value in changed.items()) or "the defaults",
    }
    print_fields(
        fields
        | ({"failed checks": "; ".join(manifest.report.held_back)} if manifest.report.held_back else {})
    )


def versions(store: StorePath, json: Json = False) -> None:
    """List a store's versions, oldest first."""
    from eigenfold_core.store import Store
    from eigenfold_core.upkeep import list_versions

    listed = list_versions(Store(store))
    if json:
        print_json(
            [
                {"version": v.name, "state": v.state, "report": v.manifest and v.manifest.report}
                for v in listed
            ]
        )
        return
    for version in listed:
        details = ""
        if manifest := version.manifest:
            drift = f"  drift {manifest.report.drift.after:.1%}" if manifest.report.drift else ""
            details = f"{manifest.settings.method}  {manifest.report.rows:,} rows{drift}"
        print(f"{version.name}  {version.state:<10}  {details}".rstrip())


def promote(
    store: StorePath, version: Annotated[str, typer.Argument(metavar="VERSION")], json: Json = False
) -> None:
    """Serve a version, whether or not it passed its checks."""
    from eigenfold_core import upkeep
    from eigenfold_core.store import Store

    _print_current(upkeep.promote(Store(store), version).current, json)


def rollback(store: StorePath, json: Json = False) -> None:
    """Serve the version that was current before this one."""
    from eigenfold_core import upkeep
    from eigenfold_core.store import Store

    _print_current(upkeep.roll_back(Store(store)).current, json)


def prune(
    store: StorePath,
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="Versions to keep before and after the current one.")
    ] = 3,
    unfinished: Annotated[
        bool,
        typer.Option("--unfinished", help="Also delete what killed fits left."),
    ] = False,
    json: Json = False,
) -> None:
    """Delete old versions, never the current one."""
    from eigenfold_core import upkeep
    from eigenfold_core.store import Store

    deleted = upkeep.prune(Store(store), keep, unfinished)
    if json:
        print_json({"deleted": deleted})
    else:
        print("\n".join(f"deleted {name}" for name in deleted) or "No version to delete.")


def _print_current(name: str | None, json: bool) -> None:
    if json:
        print_json({"current": name})
    else:
        print(f"{name} is current")
