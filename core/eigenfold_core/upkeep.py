"""Looking after a store: listing versions, promoting, rolling back and pruning."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from eigenfold_core.errors import DamagedError, MissingError, StoreError
from eigenfold_core.manifest import Manifest
from eigenfold_core.store import MANIFEST, SCRATCH, Pointer, Store

State = Literal["current", "promoted", "held back", "unfinished", "damaged"]


@dataclass(frozen=True)
class Listed:
    name: str
    state: State
    manifest: Manifest | None


def list_versions(store: Store) -> list[Listed]:
    """Oldest first."""
    pointer, listed = store.pointer(), []
    for name in store.names():
        try:
            state: State = "promoted" if name in pointer.servable else "held back"
            listed.append(
                Listed(name, "current" if name == pointer.current else state, store.open(name).manifest)
            )
        except MissingError:
            listed.append(Listed(name, "unfinished", None))
        except DamagedError:
            listed.append(Listed(name, "damaged", None))
    if not listed:
        raise MissingError(f"{store} holds no versions; check the path, or run `eigenfold fit` first")
    return listed


def promote(store: Store, name: str) -> Pointer:
    """Make a version current, once all of it matches its checksums."""
    store.open(name).verify()
    return store.promote(name)


def roll_back(store: Store) -> Pointer:
    """Return to the version that was current before this one. The one left stays in the store."""

    def change(pointer: Pointer) -> Pointer:
        if len(pointer.history) < 2:
            raise StoreError(
                f"{store} has no earlier version to return to; `eigenfold versions` lists those it has"
            )
        store.open(pointer.history[-2]).verify()
        return pointer.model_copy(update={"history": pointer.history[:-1]})

    return store.update(change)


def prune(store: Store, keep: int, unfinished: bool = False) -> list[str]:
    """Delete old versions, never the current one, and return their names.

    Besides the current version, the `keep` that a rollback would reach first stay, and so do the
    `keep` newest that are newer than it. `unfinished` also deletes what killed fits left.
    """

    def change(pointer: Pointer) -> Pointer:
        finished = [version.name for version in list_versions(store) if version.state != "unfinished"]
        history = pointer.history[-1 - keep :]
        newer = [
            name for name in reversed(finished) if name > (pointer.current or "") and name not in history
        ]
        kept = {*history, *newer[:keep]}
        doomed = {*finished, *(name for name in store.names() if name in pointer.pruned)} - kept
        servable = [name for name in pointer.servable if name in kept]
        return pointer.model_copy(update={"history": history, "servable": servable, "pruned": sorted(doomed)})

    with ExitStack() as locks:
        scratch = store.location / SCRATCH
        for job in scratch.children() if unfinished else []:
            locks.enter_context((scratch / job).held())  # refuses while a fit is running
        drafts = [
            name for name in store.names() if unfinished and MANIFEST not in store.folder_of(name).children()
        ]
        # The pointer goes first, so that nobody can promote a version that is about to go.
        doomed = sorted({*(store.update(change).pruned if store.names() or not unfinished else []), *drafts})
        for name in doomed:
            store.folder_of(name).remove(MANIFEST)
            store.folder_of(name).clear()
        if unfinished:
            scratch.clear()
    return doomed
