"""Runs a deployment's own commands as local processes, with its paths, hosts and ports moved."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

import eigenfold
from reference import clusters
from s3_server import free_ports

DEPLOY = Path(__file__).parents[2] / "deploy"
ROWS = clusters(1500)
PATIENCE = 600
PORTS = "8786", "8788", "9090", "50051"


def output_of(tool, *arguments, **options):
    if shutil.which(tool) is None:
        pytest.skip(f"needs {tool} on PATH")
    ended = subprocess.run([tool, *arguments], capture_output=True, text=True, timeout=PATIENCE, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def save(store, rows):
    zarr.create_array(store, data=rows, overwrite=True)


class Machine(ExitStack):
    def __init__(self, folder, hosts=(), ports=None):
        super().__init__()
        self.folder, self._processes = folder, {}
        self.ports = ports or dict(zip(PORTS, map(str, free_ports(len(PORTS))), strict=True))
        self._moves = self.ports | {"0.0.0.0": "127.0.0.1"} | {f"//{host}": "//127.0.0.1" for host in hosts}

    def start(self, name, command, environment=None, mounts=None):
        """`mounts` gives the local path for each path that the command may use."""
        moves = self._moves | {inside: str(path) for inside, path in (mounts or {}).items()}
        choices = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))

        def moved(text):
            if text.startswith(("s3://", "http://")):  # the test's own
                return text
            return re.sub(rf"(?<![\w/.-])({choices})(?![\w.-])", lambda found: moves[found[0]], text)

        inherited = {name: value for name, value in os.environ.items() if name != "EIGENFOLD_TOKEN"}
        inherited["PATH"] = f"{Path(sys.executable).parent}:{inherited['PATH']}"
        inherited["DASK_TEMPORARY_DIRECTORY"] = str(self.folder)
        with (self.folder / f"{name}.log").open("w") as log:
            process = self._processes[name] = subprocess.Popen(
                list(map(moved, command)),
                env=inherited | {name: moved(value) for name, value in (environment or {}).items()},
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.callback(_end, process)
        return process

    def run(self, name, *arguments):
        assert self.start(name, *arguments).wait(PATIENCE) == 0, self.logs()
        del self._processes[name]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def logs(self):
        return "\n".join(f"--- {name}\n{self.log(name)[-3000:]}" for name in self._processes)

    def until(self, condition):
        """Waits for it, while every process that was started lives."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert all(process.poll() is None for process in self._processes.values()), self.logs()
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.1)

    def listeners(self):
        roots = [psutil.Process(process.pid) for process in self._processes.values()]
        family = [process for root in roots for process in (root, *root.children(recursive=True))]
        found = [link.laddr for p in family for link in p.net_connections("tcp") if link.status == "LISTEN"]
        return {address.ip.removeprefix("::ffff:") for address in found}

    def client(self, **options):
        return eigenfold.Client(f"127.0.0.1:{self.ports['50051']}", timeout=PATIENCE, **options)

    def assert_serves(self, store, n_rows, **options):
        """Waits for the version fitted on that many rows, and compares its answers with the store's."""
        with self.client(**options) as client:
            self.until(lambda: client.model().fitted_rows == n_rows)
            found, expected = client.project(ROWS[:50]), eigenfold.load(store).project(ROWS[:50])
        assert found.version == expected.version
        np.testing.assert_allclose(found.coordinates, expected.coordinates, atol=1e-5)


def _end(process):
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()
