"""Looking after a store: listing versions, promoting, rolling back and pruning."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from eigenfold_core.errors import DamagedError, MissingError, StoreError
from eigenfold_core.manifest import Manifest
from eigenfold_core.store import MANIFEST, SCRATCH, Pointer, Store

State = Literal["current", "promoted", "held back", "unfinished", "damaged"]
_FIT_SCRATCH = re.compile(r"fit-[0-9a-f]{16}")  # anything else in a folder called scratch may be the user's


@dataclass(frozen=True)
class Listed:
    name: str
    state: State
    manifest: Manifest | None


def list_versions(store: Store) -> list[Listed]:
    """Oldest first."""
    pointer = store.pointer()
    names = sorted({*store.names(), *pointer.servable})
    if not names:
        raise _no_versions(store)
    return [_listed(store, pointer, name) for name in names]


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
        try:
            store.open(earlier := pointer.history[-2]).verify()
        except DamagedError:
            raise DamagedError(
                f"version {earlier}, the one before, is damaged; `eigenfold promote` serves another"
            ) from None
        return pointer.model_copy(update={"history": pointer.history[:-1]})

    return store.update(change)


def prune(store: Store, keep: int, unfinished: bool = False) -> list[str]:
    """Delete old versions, never the current one, and return their names.

    Besides the current version, the `keep` that a rollback would reach first stay, and so do the
    `keep` newest that are newer than it. `unfinished` also deletes what killed fits left.
    """
    scratch = store.location / SCRATCH
    names = store.names()
    jobs = list(filter(_FIT_SCRATCH.fullmatch, scratch.children())) if unfinished else []
    if not names and not jobs:
        raise _no_versions(store)
    with ExitStack() as locks:
        for job in jobs:
            locks.enter_context((scratch / job).held())  # refuses while a fit is running

        def change(pointer: Pointer) -> Pointer:
            kept = _worth_keeping(store, pointer, keep)
            listed = [_listed(store, pointer, name) for name in names]
            doomed = [
                v.name for v in listed if v.name not in kept and (unfinished or v.state != "unfinished")
            ]
            left = kept | (set(store.names()) - set(doomed))  # some may be newer than this prune
            history, servable = ([n for n in of if n in left] for of in (pointer.history, pointer.servable))
            remaining = pointer.model_copy(update={"history": history, "servable": servable})
            return _dooming(store, remaining, doomed)

        deleted = _delete_doomed(store, store.update(change))
        for job in jobs:
            scratch.clear(job)
    scratch.remove_if_empty()
    return deleted


def discard_draft(store: Store, name: str) -> None:
    """Delete an unfinished version. Should its writer be alive after all, it cannot promote it."""

    def change(pointer: Pointer) -> Pointer:
        is_draft = name in store.names() and _listed(store, pointer, name).state == "unfinished"
        return _dooming(store, pointer, [name]) if is_draft else pointer

    _delete_doomed(store, store.update(change))


def _listed(store: Store, pointer: Pointer, name: str) -> Listed:
    state: State = "promoted" if name in pointer.servable else "held back"
    try:
        return Listed(name, "current" if name == pointer.current else state, store.open(name).manifest)
    except MissingError:
        return Listed(name, "damaged" if name in pointer.servable else "unfinished", None)
    except DamagedError:
        return Listed(name, "damaged", None)


def _worth_keeping(store: Store, pointer: Pointer, keep: int) -> set[str]:
    finished = [name for name in store.names() if _listed(store, pointer, name).state != "unfinished"]
    if pointer.current is None:  # perhaps a copy that lacks the promotions
        return set(finished)
    try:
        store.open(pointer.current).verify()
    except (DamagedError, MissingError):
        if store.pointer() != pointer:  # another prune came first, so this change will be made again
            return set()
        raise DamagedError(
            f"the current version, {pointer.current}, is damaged; roll back before deleting any other"
        ) from None
    history = pointer.history[-1 - keep :]
    others = [name for name in reversed(finished) if name not in history and name not in pointer.pruned]
    return {*history, *[name for name in others if name > pointer.current][:keep]}


def _dooming(store: Store, pointer: Pointer, names: list[str]) -> Pointer:
    """The pointer names what is about to go, and for as long as any of it is left, so nobody promotes it."""
    doomed = {*pointer.pruned, *names}
    return pointer.model_copy(update={"pruned": [name for name in store.names() if name in doomed]})


def _delete_doomed(store: Store, pointer: Pointer) -> list[str]:
    doomed = [name for name in store.names() if name in pointer.pruned]
    for name in doomed:
        store.folder_of(name).remove(MANIFEST)
        store.folder_of(name).clear()
    return doomed


def _no_versions(store: Store) -> MissingError:
    return MissingError(f"{store} holds no versions; check the path, or run `eigenfold fit` first")
