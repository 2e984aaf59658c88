"""Choosing the preparation that a model freezes: standardising, the shift and scale, and a PCA in front."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from eigenfold_core.errors import InputError
from eigenfold_core.preparation import Preparation
from eigenfold_core.settings import SpaceSettings
from eigenfold_workers.execution.journal import Journal
from eigenfold_workers.execution.runner import Runner
from eigenfold_workers.execution.scratch import Table
from eigenfold_workers.inputs.scan import Scan
from eigenfold_workers.principal import column_moments, principal_axes

SPACE = {"metric", "standardize", "pca", "seed"}  # the settings that decide the prepared rows
_FRONT_TOLERANCE = 0.1  # the last axes are noise, and no distance depends on how they mix
_CONSTANT = 1e-13  # a deviation this small, relative to the mean, is rounding


class Stored(BaseModel):
    table: Table
    names: list[str]


def prepared_width(n_rows: int, n_features: int, settings: SpaceSettings) -> int:
    encoded = n_features * (2 if settings.metric == "periodic" else 1)
    if settings.pca and settings.pca > (most := min(encoded, n_rows - 1)):
        raise InputError(f"{n_rows} rows of {n_features} features allow pca of at most {most}; ask for fewer")
    return settings.pca or encoded


def choose_preparation(runner: Runner, journal: Journal, scan: Scan, settings: SpaceSettings) -> Preparation:
    if not (settings.standardize or settings.pca):
        return Preparation.choose(scan.sample, settings.metric)

    def measure() -> Stored:
        standard = _standard(runner, scan) if settings.standardize else None
        prepare = Preparation.choose(scan.sample, settings.metric, standard)
        if settings.pca:
            found = principal_axes(runner, scan.slabs, prepare, settings.pca, _FRONT_TOLERANCE, settings.seed)
            prepare = replace(found.centred, front=found.axes)
        table = runner.scratch.table("preparation", durable=True)
        table.put(0, **prepare.arrays())
        return Stored(table=table, names=list(prepare.arrays()))

    stored = journal.stage("prepare", Stored, settings.model_dump(include=SPACE), measure)
    return Preparation.stored(
        {name: np.array(stored.table.get(0, name)) for name in stored.names}, settings.metric
    )


def _standard(runner: Runner, scan: Scan) -> np.ndarray:
    """A constant feature keeps its units, so that a query which differs in it counts as novel."""
    mean, variance = column_moments(runner, scan.slabs, None)
    deviation = np.sqrt(variance)
    return np.stack([mean, 1 / np.where(deviation > _CONSTANT * np.abs(mean), deviation, 1)])
