"""Whether a finished version may replace the current one, and its promotion if so."""

from contextlib import suppress
from dataclasses import dataclass

from eigenfold_core.errors import DamagedError, MissingError
from eigenfold_core.manifest import Report
from eigenfold_core.settings import Settings
from eigenfold_core.store import Pointer, Store, Version

_PROJECTION_ERROR_GROWTH = 1.5
_PROJECTION_ERROR_ALWAYS_FINE = 0.05


@dataclass(frozen=True)
class Outcome:
    version: Version
    held_back: list[str]  # why it is not the current version
    unchanged: bool = False  # the store already held this fit, so nothing was fitted

    @property
    def why_held_back(self) -> str:
        name, reasons = self.version.name, "; ".join(self.held_back)
        remedy = f"To serve it: eigenfold promote STORE {name}"
        return f"version {name} is stored but not served, as {reasons}. {remedy}"


@dataclass(frozen=True)
class Served:
    """What a store was serving when a fit began."""

    pointer: Pointer
    version: Version | None = None
    fault: str = ""  # why there is no version although the pointer names one

    @classmethod
    def by(cls, store: Store) -> "Served":
        pointer = store.pointer()
        try:
            return cls(pointer, store.open(pointer.current) if pointer.current else None)
        except (DamagedError, MissingError):
            return cls(pointer, fault=f"the manifest of the current version, {pointer.current}, is damaged")


def failed_checks(report: Report, current: Report, max_drift: float) -> list[str]:
    """Recall and convergence need no check here: a fit that misses them stops before this."""
    failed = []
    if report.drift and report.drift.after > max_drift:
        moved = f"{report.drift.after:.1%}"
        failed.append(f"its coordinates moved by {moved}, more than max_drift = {100 * max_drift:g}%")
    allowed = max(_PROJECTION_ERROR_GROWTH * current.projection_error, _PROJECTION_ERROR_ALWAYS_FINE)
    if not report.projection_error <= allowed:
        failed.append(
            f"its projection error rose from {current.projection_error:.1%} to {report.projection_error:.1%}"
        )
    return failed


def is_same_fit(version: Version, fingerprint: str, settings: Settings) -> bool:
    manifest = version.manifest
    is_framed_alike = not (settings.new_frame and manifest.report.drift)
    return is_framed_alike and (manifest.input.fingerprint, manifest.settings) == (
        fingerprint,
        settings.model,
    )


def earlier_refusal(store: Store, served: Served, fingerprint: str, settings: Settings) -> Outcome | None:
    """This same fit, if it was held back or rolled back. Repeating it would undo the rollback."""
    current = served.version
    if current is None or settings.promote:
        return None
    for name in reversed([name for name in store.names() if name > current.name]):
        with suppress(DamagedError, MissingError):
            version = store.open(name)
            if name in served.pointer.pruned or not is_same_fit(version, fingerprint, settings):
                continue
            if name in served.pointer.servable:
                version.verify()  # one that was rolled back for its damage is worth fitting again
                return Outcome(version, ["it was rolled back, and the input is still the same"], True)
            report = version.manifest.report
            is_comparable = report.drift and report.drift.aligned_to == current.name
            if is_comparable and (
                failed := failed_checks(report, current.manifest.report, settings.max_drift)
            ):
                return Outcome(version, failed, True)
    return None


def offer(store: Store, version: Version, served: Served, always: bool) -> Outcome:
    """Promote the version, unless it failed a check or the one it was aligned to is no longer current."""
    if version.manifest.report.held_back and not always:
        return Outcome(version, version.manifest.report.held_back)

    def check(pointer: Pointer) -> None:
        if pointer.current != served.pointer.current and not always:
            raise _OvertakenError(pointer.current)
        version.check_complete()  # somebody may have taken the draft for a killed fit's

    try:
        store.promote(version.name, only_if=check)
    except _OvertakenError as winner:
        return Outcome(version, [f"version {winner} became current while it was being fitted"])
    return Outcome(version, [])


class _OvertakenError(Exception):
    pass
