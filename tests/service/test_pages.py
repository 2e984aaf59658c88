"""The pages on serving: their commands work, and their tables say what the code does."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from pydantic import TypeAdapter

from eigenfold_service.client import Client
from eigenfold_service.settings import ServerSettings
from service.harness import PATIENCE, ROOT, ServeCommand, fetch, points, publish

SERVING, CLIENTS, DEPLOYMENT = (
    (ROOT / f"docs/{page}.md").read_text() for page in ("serving", "clients", "deployment")
)


def shell(line):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"needs {program}")
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lines(page, start):
    found = re.findall(rf"^{start}.*", page, re.MULTILINE)
    assert found
    return found


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    """What deployment.md's script makes, in a working folder."""
    shell("openssl version")
    (tmp_path / "deploy").mkdir()
    monkeypatch.chdir(tmp_path)
    shell(shlex.join(["sh", str(ROOT / "deploy/make-secrets.sh"), "deploy/secrets"]))
    return tmp_path / "deploy/secrets"


def test_the_grpcurl_commands_run(store, start):
    version, server = publish(store, width=3), start()
    *_, answer = [
        shell(line.replace("127.0.0.1:50051", server.address)) for line in lines(CLIENTS, "grpcurl ")
    ]
    np.testing.assert_allclose(json.loads(answer)["coordinates"], version.answer([0.5, 1, 2])[0], rtol=1e-5)


def test_the_commands_for_tls_and_a_token_run(store, version, secrets, tmp_path):
    shutil.copy(secrets / "server.crt", "server.pem")
    shutil.copy(secrets / "server.key", "server.key")
    shell(*lines(SERVING, "openssl "))
    (command,) = lines(SERVING, "eigenfold serve STORE --")
    flags, token = (
        command.replace("0.0.0.0:50051", "127.0.0.1:0").split()[3:],
        (tmp_path / "tokens").read_text(),
    )
    with (
        ServeCommand(store, *flags) as server,
        Client(server.ready().address, tls_ca="server.pem", token=token) as client,
    ):
        version.check(client.project(points(3)), points(3))


def test_a_deployments_caller_connects(version, start, secrets):
    server = start(
        tls_cert=secrets / "server.crt", tls_key=secrets / "server.key", token_file=secrets / "token"
    )
    (example,) = re.findall(r"^```python\n(.*?)^```", DEPLOYMENT, re.MULTILINE | re.DOTALL)
    exec(example.replace("127.0.0.1:50051", server.address), names := {})
    with names["client"] as client:
        version.check(client.project(points(3)), points(3))


@pytest.mark.parametrize("name", ServerSettings.model_fields)
def test_every_flag_is_listed_with_its_default(name):
    field, flag = ServerSettings.model_fields[name], f"`--{name.replace('_', '-')}`"
    (row,) = [row for row in lines(SERVING, r"\| `--") if flag in row.split("|")[1]]
    if field.default is not None and field.annotation is not bool:
        assert TypeAdapter(field.annotation).validate_python(row.split("|")[2].strip(" `")) == field.default


def test_the_metrics_listed_are_those_exported(server):
    exported = re.findall(r"^# TYPE (\w+)", fetch(server.metrics_address, "/metrics"), re.MULTILINE)
    assert sorted(exported) == sorted(re.findall(r"^\| `(eigenfold_\w+)`", SERVING, re.MULTILINE))
