"""Inputs that change from night to night, and ways to run commands and to damage a store."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import zarr

import eigenfold
from eigenfold.cli import main
from eigenfold_core.location import locate
from eigenfold_core.store import Store
from reference import rectangle, turned

SMALL = {"n_components": 3, "n_neighbors": 12}


def sheet(n, seed=0):
    """An almost square sheet in six dimensions, whose two axes swap from sample to sample."""
    return turned(rectangle(n, (1, 1.02), seed), 6)


def nights(rows, churn=0.02, draw=sheet):
    """The rows of each following night, with that share of them replaced at random."""
    for night in itertools.count(1):
        rows, count = rows.copy(), int(churn * len(rows))
        rows[np.random.default_rng(night).choice(len(rows), count, replace=False)] = draw(count, 1000 + night)
        yield rows


def save(path, rows):
    zarr.create_array(path, data=rows, chunks=(1000, rows.shape[1]), overwrite=True)
    return path


def moved(after, before):
    """RMS distance over the RMS spread of `before`."""
    after, before = np.asarray(after, float), np.asarray(before, float)
    return np.linalg.norm(after - before) / np.linalg.norm(before - before.mean(axis=0))


def quick_versions(store, count):
    """The names of that many promoted PCA versions, oldest first."""
    return [
        eigenfold.fit(sheet(50, seed), store, method="pca", n_components=2).version for seed in range(count)
    ]


def current(store):
    return Store(store).pointer().current


def folder_of(store, version):
    return locate(store) / f"versions/{version}"


def damage(store, version, key):
    folder = folder_of(store, version)
    folder.write(key, bytes(byte ^ 1 for byte in bytes(folder.read(key))))


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command_runner(monkeypatch, capsys):
    """Runs `eigenfold ARGUMENTS` in this process, which spares each call the imports."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eigenfold", *map(str, arguments)])
        code = 0
        try:
            main()
        except SystemExit as end:
            code = end.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
