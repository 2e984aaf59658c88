"""Commands in processes of their own, and what a finished fit must look like."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import zarr

import eigenfold
from eigenfold_core.location import locate

PATIENCE = 600  # seconds; only a failing test waits that long
STAGES = ("cells", "graph", "kernel", "solve", "landmarks")  # those that a fit resumes from
SETTINGS = {"n_components": 4, "landmarks": 4000, "workers": 2}
FLAGS = ("--components", 4, "--landmarks", 4000, "--workers", 2)

# The peak that Linux reports for a process starts at its parent's, so a small parent stands between.
_MEASURE = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""


def python(*arguments, env=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | (env or {}),
        check=False,
    )


def command(*arguments):
    return python("-m", "eigenfold", *arguments)


def with_fault(fault, message, *arguments, count=1):
    return python(Path(__file__).with_name("faults.py"), fault, message, count, *arguments)


def peak_memory(*arguments, env=None):
    """The most resident bytes of a command that succeeds, as the kernel counted them."""
    done = python("-c", _MEASURE, sys.executable, "-m", "eigenfold", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def saved(rows, where, **layout):
    zarr.create_array(locate(where).zarr_store(read_only=False), data=rows, **layout)
    return str(where)


def resumed(caplog):
    return tuple(line.split(":")[0] for line in caplog.messages if line.endswith(": resumed"))


def assert_same_model(found, expected, rows):
    np.testing.assert_array_equal(np.asarray(found.embedding), np.asarray(expected.embedding))
    np.testing.assert_array_equal(*(model.project(rows[:200]).coordinates for model in (found, expected)))


def assert_tidy(store, versions=1):
    """The store holds whole versions, their promotions and nothing else."""
    keys = locate(store).sizes()
    assert {key.split("/")[0] for key in keys} == {"versions", "promotions"}
    assert not [key for key in keys if key.endswith(".partial")]
    names = {key.split("/")[1] for key in keys if key.startswith("versions/")}
    assert len([eigenfold.load(store, name) for name in names]) == versions
