import json
import os

import pytest

import eigenfold
from deploy.local import DEPLOY, PATIENCE, ROWS, Machine, output_of, save


@pytest.fixture
def config(tmp_path):
    (tmp_path / "data").mkdir()
    environment = {"PATH": os.environ["PATH"], "DATA": str(tmp_path / "data"), "EVERY": "2s"}
    arguments = "-f", DEPLOY / "compose.yaml", "--profile", "fit", "config", "--format", "json"
    return json.loads(output_of("docker-compose", *arguments, env=environment))


def test_only_the_server_is_published_and_only_on_loopback(config):
    ports = {(name, p["host_ip"]) for name, s in config["services"].items() for p in s.get("ports", [])}
    assert ports == {("server", "127.0.0.1")}
    assert "cluster" not in config["services"]["server"]["networks"]
    assert config["services"]["server"]["volumes"][0]["read_only"]


def test_the_services_fit_refit_and_serve(config, secrets, store, tmp_path):
    def process(name):
        service = config["services"][name]
        mounts = {
            volume["target"]: store if volume["source"] == "store" else volume["source"]
            for volume in service.get("volumes", [])
        }
        for secret in service["secrets"]:
            mounts[secret["target"]] = secrets / config["secrets"][secret["source"]]["file"].split("/")[-1]
        return name, service["command"], service.get("environment"), mounts

    def is_healthy():
        kind, *command = config["services"]["server"]["healthcheck"]["test"]
        assert kind == "CMD"
        with Machine(tmp_path, ports=machine.ports) as checking:
            return checking.start("healthcheck", command).wait(PATIENCE) == 0

    save(tmp_path / "data/rows.zarr", ROWS)
    store.mkdir()
    access = {"tls_ca": secrets / "server.crt", "token": (secrets / "token").read_text().strip()}
    with Machine(tmp_path, hosts=config["services"]) as machine:
        for name in ("scheduler", "worker", "server"):
            machine.start(*process(name))
        assert not is_healthy()
        machine.until(lambda: "Registered to" in machine.log("worker"))
        machine.run(*process("fit"))
        machine.until(is_healthy)
        machine.assert_serves(store, len(ROWS), **access)

        save(tmp_path / "data/rows.zarr", ROWS[10:])
        machine.start(*process("refit"))
        machine.assert_serves(store, len(ROWS) - 10, **access)
        assert machine.listeners() == {"127.0.0.1"}

        stranger = machine.client(tls_ca=access["tls_ca"], token="")
        with stranger, pytest.raises(eigenfold.EigenfoldError, match="token"):
            stranger.model()
