"""systemd, SLURM, and what can be checked of the image without building it."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import eigenfold
from deploy.local import DEPLOY, ROWS, Machine, output_of, save

PROGRAM = "/opt/eigenfold/bin/eigenfold"
OURS = Path(sys.executable).with_name("eigenfold")


def test_systemd_accepts_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace(PROGRAM, str(OURS)))
    output_of("systemd-analyze", "--version")
    ended = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert ended.returncode == 0 and "eigenfold" not in ended.stderr, ended.stderr  # typos only warn


def test_the_units_refit_and_serve(store, tmp_path):
    def process(name):
        (command,) = re.findall(
            "^ExecStart=(.*)", (DEPLOY / f"systemd/eigenfold-{name}.service").read_text(), re.M
        )
        return name, shlex.split(command), {}, {PROGRAM: OURS, "/var/lib/eigenfold/store": store}

    save(tmp_path / "rows.zarr", ROWS)
    eigenfold.fit(tmp_path / "rows.zarr", store, method="pca", n_components=8)
    save(tmp_path / "rows.zarr", ROWS[10:])
    with Machine(tmp_path) as machine:
        machine.start(*process("serve"))
        machine.run(*process("refit"))
        machine.until(lambda: '"serving"' in machine.log("serve"))
        machine.assert_serves(store, len(ROWS) - 10, token="")


def test_the_slurm_example_refits_on_the_workers_that_it_submits(store, tmp_path):
    pytest.importorskip("dask_jobqueue")
    stand_ins = {  # a job is a local process, and its number is the process's
        "sbatch": 'cp "$1" job.sh; bash job.sh >job.log 2>&1 & echo "Submitted batch job $!"',
        "scancel": "true",  # a worker ends with its scheduler
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "refit.py").symlink_to(DEPLOY / "slurm/refit.py")
    save(tmp_path / "rows.zarr", ROWS)
    eigenfold.fit(tmp_path / "rows.zarr", store, method="pca", n_components=8)
    save(tmp_path / "rows.zarr", ROWS[10:])

    flags = ["--interface", "lo", "--jobs", "1", "--cores", "2", "--memory", "2GB"]
    script = f'PATH="{tmp_path}:$PATH" exec sh "$0" "$@"'
    with Machine(tmp_path) as machine:
        machine.run("driver", ["sh", "-c", script, str(DEPLOY / "slurm/refit.sbatch"), str(store), *flags])
    assert eigenfold.load(store).report.rows == len(ROWS) - 10
    assert re.search(r"Registered to:\s+tls://127.0.0.1", (tmp_path / "job.log").read_text())


def test_the_build_context_holds_all_that_the_image_is_made_from():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    packages = [
        path.split("/")[0] for path in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    ]
    copied = re.findall(r"^COPY (\w\S+)", (DEPLOY / "Dockerfile").read_text(), re.M)
    needed = {"pyproject.toml", project["project"]["readme"], *project["project"]["license-files"]}
    allowed = re.findall("^!(.*)", (DEPLOY.parent / ".dockerignore").read_text(), re.M)
    assert set(allowed) == {*needed, *packages, *copied}


def test_the_warm_up_reaches_every_kernel():
    """In a process of its own, as other tests have called the kernels in this one."""
    script = """
import pkgutil, runpy, sys, importlib
from eigenfold_core import kernels
runpy.run_path(sys.argv[1])
for found in pkgutil.iter_modules(kernels.__path__):
    for name, value in vars(importlib.import_module(f"{kernels.__name__}.{found.name}")).items():
        if type(getattr(value, "_cache", None)).__name__ == "_Cache":
            print(name, "reached" if value.signatures else "missed")
"""
    kernels = output_of(sys.executable, "-c", script, DEPLOY / "warm.py").splitlines()
    assert len(kernels) > 10 and [line for line in kernels if line.endswith("missed")] == []


def test_secrets_are_private_and_never_overwritten(secrets):
    token = (secrets / "token").read_text()
    assert subprocess.run([DEPLOY / "make-secrets.sh", secrets], capture_output=True).returncode != 0
    assert (secrets / "token").read_text() == token and secrets.stat().st_mode & 0o077 == 0
