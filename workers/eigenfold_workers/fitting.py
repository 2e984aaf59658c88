"""The one fit, whatever the input, the method and the machines."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import xxhash
from pydantic import BaseModel

from eigenfold_core.alignment import ANCHORS, shared_anchors
from eigenfold_core.errors import DamagedError, InputError, StoreError
from eigenfold_core.location import Folder, Location, locate
from eigenfold_core.settings import Settings
from eigenfold_core.store import MANIFEST, SCRATCH, Store, Version
from eigenfold_core.upkeep import discard_draft
from eigenfold_workers.draft import Draft
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner, log
from eigenfold_workers.execution.session import Session
from eigenfold_workers.gate import Outcome, Served, earlier_refusal, is_same_fit, offer
from eigenfold_workers.inputs import Column, Input, Source, open_column, open_input
from eigenfold_workers.inputs.labels import Labels, stage_weights
from eigenfold_workers.inputs.scan import Scan, scan
from eigenfold_workers.methods import method_for
from eigenfold_workers.methods.base import Job
from eigenfold_workers.planning import Plan, check_disks, make_plan
from eigenfold_workers.publishing import finish

_WORTH_REUSING = 0.5  # share of rows in common with the current version


class DraftName(BaseModel):
    name: str


def plan_fit(data: Any, store: Store, settings: Settings) -> Plan:
    source = _open(data, settings).source
    with Session(settings) as session:
        plan = make_plan(session, source, settings)[0]
    check_disks(plan, store.location, _scratch_for(source, store, settings))
    return plan


def run_fit(data: Any, store: Store, settings: Settings, weights: Any = None) -> Outcome:
    """`weights` are values in memory, which take the place of those that the settings name."""
    opened = _open(data, settings)
    weights = settings.weights if weights is None else weights
    weights = None if weights is None else open_column(weights, opened, "weights")
    source, scratch = opened.source, _scratch_for(opened.source, store, settings)
    source.check_apart_from(store.location, scratch)
    with Session(settings) as session:
        plan, budget = make_plan(session, source, settings)
        check_disks(plan, store.location, scratch)
        runner = session.runner(budget, scratch, store.location, source.reachability_check())
        journal, served, draft = Journal(runner.scratch), Served.by(store), None
        try:
            with journal.timed("scan"):
                labels = Labels.of(opened)
                scanned = _scan(runner, labels, weights, settings)
            journal.basis = [scanned.fingerprint, source.n_features]
            journal.task_bytes = budget.task_bytes
            previous = _usable_version(runner, served.version, scanned)
            if previous and is_same_fit(previous, scanned.fingerprint, settings):
                outcome = Outcome(previous, [], unchanged=True)
            elif refusal := earlier_refusal(store, served, scanned.fingerprint, settings):
                outcome = refusal
            else:
                name = _draft_name(journal, store, settings, may_continue=isinstance(scratch, Folder))
                draft = Draft(store.folder_of(name))
                if previous and isinstance(previous.location, Folder):  # elsewhere each read is a new copy
                    previous = replace(previous, is_trusted=True)
                job = Job(runner, journal, scanned, settings.model, draft, previous)
                fitted = method_for(settings).fit(job)
                manifest = finish(job, fitted, labels, name, served, settings)
                runner.finish()
                outcome = offer(store, store.commit(manifest), served, settings.promote)
        except InputError:
            runner.close()
            if draft:
                draft.location.clear()
            if not journal.has_stages:  # else they are kept for the corrected command
                _clean_up(scratch, store)
            raise
        _clean_up(scratch, store)
    return outcome


def _open(data: Any, settings: Settings) -> Input:
    return open_input(data, settings, settings.allow_missing_chunks, settings.weights)


def _scan(runner: Runner, labels: Labels, weights: Column | None, settings: Settings) -> Scan:
    """Names, ids and weights count in the fingerprint, so that changing them alone makes a new version."""
    needs_direction = settings.metric in ("cosine", "jaccard") and not settings.standardize
    scanned = scan(runner, labels.opened.source, needs_direction)
    table = runner.scratch.table("weights", scanned.slabs.starts) if weights else None
    digest = labels.digest + (stage_weights(weights, table) if weights and table else "")
    return replace(scanned, fingerprint=scanned.fingerprint + digest, weights=table)


def _scratch_for(source: Source, store: Store, settings: Settings) -> Location:
    """The same for the same command, so that it finds what a killed run left."""
    job = xxhash.xxh3_64_hexdigest(f"{store} {source.name or (source.n_rows, source.n_features)}".encode())
    return (locate(settings.scratch) if settings.scratch else store.location / SCRATCH) / f"fit-{job}"


def _usable_version(runner: Runner, current: Version | None, scanned: Scan) -> Version | None:
    """The current version, if it is whole and was fitted on much the same rows."""
    if current is None or current.manifest.input.features != scanned.sample.shape[1]:
        return None
    try:
        if shared_anchors(current, scanned.sample_hashes[:ANCHORS]) < _WORTH_REUSING:
            return None
        with ThreadPoolExecutor(1 if runner.budget.is_tight else runner.budget.slots) as pool:
            current.verify(pool.map)
    except DamagedError as error:
        log.warning("not reusing the current version: %s", error)
        return None
    return current


def _draft_name(journal: Journal, store: Store, settings: Settings, may_continue: bool) -> str:
    """The draft that a killed run of this command began, or else a new one.

    Only a folder's lock proves that run dead, and a version must never have two writers.
    """
    if begun := journal.recall_any("draft", DraftName):
        if may_continue and journal.recall("draft", DraftName, settings.model):
            keys = store.folder_of(begun.name).sizes()
            if keys and MANIFEST not in keys and begun.name not in store.pointer().pruned:
                return begun.name
        discard_draft(store, begun.name)
    draft = DraftName(name=store.new_name())
    journal.record("draft", settings.model, draft)
    return draft.name


def _clean_up(scratch: Location, store: Store) -> None:
    with suppress(StoreError):  # the fit's result stands; `prune` takes what is left
        scratch.clear()
        (store.location / SCRATCH).remove_if_empty()
