"""A real S3 server on loopback: SeaweedFS, one for each test process.

Import the fixture `s3` into a test module or a conftest.py. It gives the URL of an empty prefix and
puts the endpoint and credentials into the environment, which child processes inherit.
"""

import atexit
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

HOST = "127.0.0.1"
BUCKET = "eigenfold"
_STARTUP_SECONDS = 180
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    """Ports that, on Linux, go to nobody who asks for any free one until this process ends.

    Their sockets never listen, so they refuse connections and let a server with SO_REUSEADDR bind.
    """
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((HOST, 0))
        if sys.platform == "linux":  # elsewhere they would keep the server from binding too
            atexit.register(stack.pop_all().close)
        return [holder.getsockname()[1] for holder in holders]


class S3Server:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="s3-"))
        self._key, self._secret = secrets.token_hex(8), secrets.token_hex(16)
        flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.port = ports["s3.port"]
        # SeaweedFS has no option for where these go.
        self._sockets = [Path(f"/tmp/seaweedfs-{s}-grpc-{ports[f'{s}.port.grpc']}.sock") for s in _SERVICES]
        user = {
            "name": "tests",
            "credentials": [{"accessKey": self._key, "secretKey": self._secret}],
            "actions": ["Admin"],
        }
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "dir": self.folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.peers": "none",
            "master.telemetry": "false",
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        atexit.register(self.stop)
        self._wait_until_writable()

    def environment(self, port=None):
        """Explicit credentials, so that no client goes looking for others. `port` is that of a relay."""
        return {
            "AWS_ENDPOINT": f"http://{HOST}:{port or self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self._key,
            "AWS_SECRET_ACCESS_KEY": self._secret,
            "NO_PROXY": HOST,
        }

    def stop(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def _wait_until_writable(self):
        """The first write of an administrator makes the bucket."""
        store = S3Store(
            BUCKET,
            endpoint=f"http://{HOST}:{self.port}",
            access_key_id=self._key,
            secret_access_key=self._secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + _STARTUP_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                store.put("ready", bytes(100_000))
                return
            except (BaseError, FileNotFoundError):
                time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self.folder / 'log').read_text()[-3000:]}")


@cache
def s3_server():
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    return S3Server()


@pytest.fixture
def s3(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server().environment().items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(6)}"
