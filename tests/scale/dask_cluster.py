"""`dask scheduler` and `dask worker` as real processes on loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack

import distributed

from s3_server import HOST, free_ports
from scale.harness import PATIENCE, eventually

_LOOPBACK = ("--host", HOST, "--dashboard-address", f"{HOST}:0", "--no-dashboard")


class DaskCluster(ExitStack):
    def __init__(self, folder, env=None, protocol="tcp", scheduler_env=None):
        super().__init__()
        self.folder, self.env, self.workers = folder, env or {}, []
        (port,) = free_ports(1)
        self.address = f"{protocol}://{HOST}:{port}"
        self.scheduler = self._start(scheduler_env, "scheduler", "--protocol", protocol, "--port", port)
        try:
            client = distributed.Client(self.address, set_as_default=False, timeout=PATIENCE)
        except BaseException:
            self.close()
            raise
        self.client = self.enter_context(client)

    def scale(self, count, env=None, memory="2GB"):
        """Replace the workers that died, and wait for them."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        flags = ("--no-nanny", "--nthreads", 1, "--memory-limit", memory, "--local-directory", self.folder)
        self.workers += [
            self._start(env, "worker", self.address, *flags) for _ in range(count - len(self.workers))
        ]
        eventually(lambda: len(self.client.nthreads()) == count)

    def stop_workers(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.scale(0)

    def _start(self, env, *arguments):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK],
                cwd=self.folder,
                env=os.environ | self.env | (env or {}),
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process
