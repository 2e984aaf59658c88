"""Past memory, on a cluster, and in a re-fit: python -m benchmarks.scale [PART ...]"""

import argparse
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import zarr

import eigenfold
from benchmarks import accuracy
from benchmarks.inputs import DATA, held_out, path_of
from benchmarks.measure import in_own_process, print_header, print_machine, print_row
from eigenfold_core.manifest import Report


class Stages(logging.Handler):
    """Each stage's seconds, its bytes read from and written to scratch, and the bytes that the disk read."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: dict[str, np.ndarray] = {}
        self._from_disk = 0
        logging.getLogger("eigenfold").addHandler(self)
        logging.getLogger("eigenfold").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "stage"):
            before, self._from_disk = self._from_disk, psutil.Process().io_counters().read_bytes
        if hasattr(record, "seconds"):
            measured = record.seconds, record.read, record.written, self._from_disk - before
            self.totals[record.stage] = self.totals.get(record.stage, 0) + np.array(measured)


def run_fit(source: str, store: str, settings: dict[str, str]) -> dict[str, list[float]]:
    eigenfold.fit(zarr.open_array(source, mode="r")[:20_000])
    stages = Stages()
    eigenfold.fit(source, store, **settings)
    return {stage: totals.tolist() for stage, totals in stages.totals.items()}


def fit_within(name: str, memory: str | None, folder: Path) -> float:
    """Returns the seconds for each row."""
    run = in_own_process(run_fit, path_of(name), folder / name, {"memory": memory})
    model = eigenfold.load(folder / name, verify=False)
    report, seconds = model.report, sum(totals[0] for totals in run.result.values())
    stored = sum(model._version.location.sizes().values())
    print(
        f"\n{name} in {memory or 'ample memory'}: {seconds:.1f} s, "
        f"{1e6 * seconds / report.rows:.1f} µs a row, "
        f"peak {run.peak_bytes / 1e9:.2f} GB, recall {report.recall:.3f}, {report.passes} passes, "
        f"error {max(report.errors):.2%}, {report.landmarks:,} landmarks, projection error "
        f"{report.projection_error:.1%}, store {stored / report.rows:.0f} bytes a row"
    )
    print_header(("stage", "seconds", "scratch read, GB", "scratch written, GB", "read from the disk, GB"))
    for stage, (took, *moved) in run.result.items():
        print_row(stage, f"{took:.1f}", *(f"{size / 1e9:.1f}" for size in moved))
    shutil.rmtree(folder / name)
    return seconds / report.rows


def large(folder: Path) -> None:
    """The small fit runs before and after, as the machine's speed drifts."""
    before = fit_within("turned-1m", None, folder)
    each = fit_within("turned-10m", "2GB", folder)
    after = fit_within("turned-1m", None, folder)
    print(f"\ntime a row, over the small fit's before and after: {each / before:.2f}x, {each / after:.2f}x")


def huge(folder: Path) -> None:
    fit_within("turned-26gb", "8GB", folder)


def run_out_of_core(source: str, folder: str, settings: dict[str, int]) -> tuple[float, float]:
    from pynndescent.out_of_core import build_knn_graph

    rows = zarr.open_array(source, mode="r")
    build_knn_graph(rows[:30_000], n_neighbors=16, **settings | {"memory_budget_rows": 10_000})
    started = time.perf_counter()
    distances = build_knn_graph(rows, n_neighbors=16, work_dir=folder, **settings)[1]
    return time.perf_counter() - started, accuracy.recall(rows, distances[:, 1:])


def graph(folder: Path) -> None:
    source, settings = path_of("turned-1m"), {"memory_budget_rows": 500_000, "spill": 2}
    run = in_own_process(run_out_of_core, source, folder / "peer", settings)
    seconds, theirs = run.result
    print(f"out_of_core {settings}: {seconds:.1f} s, recall {theirs:.4f}, peak {run.peak_bytes / 1e9:.2f} GB")
    for recall in (0.98, theirs):
        store = folder / f"recall-{recall}"
        run = in_own_process(run_fit, source, store, {"memory": "2GB", "recall": recall})
        seconds = sum(run.result[stage][0] for stage in ("scan", "cells", "graph"))
        ours = accuracy.recall(
            zarr.open_array(source, mode="r"), np.asarray(eigenfold.load(store).neighbors()[1])
        )
        print(f"eigenfold: {seconds:.1f} s, recall {ours:.4f}, the fit's peak {run.peak_bytes / 1e9:.2f} GB")


def workers(folder: Path) -> None:
    from distributed import Client, LocalCluster

    print_header(("workers of one thread", "seconds", "CPU seconds", "tasks", "passes"))
    source = path_of("shifted")
    for count in (1, 2):
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "4GB"}
        with (
            LocalCluster(n_workers=count, threads_per_worker=1, **local) as cluster,
            Client(cluster) as client,
        ):
            eigenfold.fit(zarr.open_array(source, mode="r")[:40_000])
            processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]

            def used(client: Client = client, processes: list[psutil.Process] = processes) -> np.ndarray:
                tasks = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
                return np.array([time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in processes), tasks])

            before = used()
            passes = eigenfold.fit(source, folder / f"workers-{count}").report.passes
            seconds, cpu, tasks = used() - before
        print_row(count, f"{seconds:.1f}", f"{cpu:.1f}", int(tasks), passes)


def refit(folder: Path) -> None:
    _time_refits(folder, "shifted", 7)


def refit_others(folder: Path) -> None:
    for name in ("turned-1m", "roll"):
        print(f"\n{name}")
        _time_refits(folder / name, name, 3)


def _time_refits(folder: Path, source: str, repeats: int) -> None:
    rows = zarr.open_array(path_of(source), mode="r")[:]
    tonight = np.vstack([rows[20_000:], held_out(source)])
    eigenfold.fit(rows[:20_000], folder / "warm-up")
    eigenfold.refit(folder / "warm-up", rows[400:20_400])
    runs: dict[str, list[tuple[float, Report]]] = {"cold": [], "re-fit": []}
    for _ in range(repeats):
        eigenfold.fit(rows[:990_000], folder / "re-fit")
        for name, found in runs.items():
            started = time.perf_counter()
            report = (
                eigenfold.fit(tonight, folder / name)
                if name == "cold"
                else eigenfold.refit(folder / name, tonight)
            ).report
            found.append((time.perf_counter() - started, report))
        for name in runs:
            shutil.rmtree(folder / name)
    stages = list(runs["cold"][0][1].seconds)
    print_header(("", "all", *stages, "recall", "passes"))
    for name, found in runs.items():
        for whole, report in found:
            seconds = (whole, *(report.seconds[stage] for stage in stages))
            print_row(name, *(f"{s:.2f}" for s in seconds), f"{report.recall:.3f}", report.passes)
    for part, pick in {"all": lambda run: run[0], "graph": lambda run: run[1].seconds["graph"]}.items():
        cold, warm = (np.median(list(map(pick, found))) for found in runs.values())
        print(f"\n{part}, medians: {cold:.2f} s cold, {warm:.2f} s re-fit, {cold / warm:.2f}x")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, graph, workers, refit, refit_others, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1], help=", ".join(parts))
    print_machine("dask", "pynndescent")
    DATA.mkdir(parents=True, exist_ok=True)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            parts[part](Path(scratch))
