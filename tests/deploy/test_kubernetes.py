import re
import shutil
from functools import cache

import grpc
import pytest
from dask.utils import parse_bytes

import eigenfold
from deploy.local import DEPLOY, ROWS, Machine, output_of, save
from eigenfold_core.location import locate
from s3_server import s3, s3_server  # noqa: F401
from service.harness import fetch, health

yaml = pytest.importorskip("yaml")

OVERLAYS = "base", "tls"
SECRET_FILES = {  # as docs/deployment.md creates them
    "eigenfold-dask": {"dask.crt": "dask.crt", "dask.key": "dask.key"},
    "eigenfold-server": {"tls.crt": "server.crt", "tls.key": "server.key"},
    "eigenfold-token": {"token": "token"},
}


@cache
def built(overlay):
    documents = yaml.safe_load_all(output_of("kubectl", "kustomize", DEPLOY / "kubernetes" / overlay))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def pods(overlay):
    """Each pod template, by its workload's name less the prefix."""
    specs = {
        name.removeprefix("eigenfold-"): d["spec"]
        for (kind, name), d in built(overlay).items()
        if kind in ("Deployment", "CronJob")
    }
    return {
        name: (s["jobTemplate"]["spec"] if "jobTemplate" in s else s)["template"] for name, s in specs.items()
    }


def selected(overlay, selector):
    def matches(labels):
        rules = selector.get("matchExpressions", [])
        return selector.get("matchLabels", {}).items() <= labels.items() and all(
            labels.get(rule["key"]) in rule["values"] for rule in rules
        )

    return {name for name, pod in pods(overlay).items() if matches(pod["metadata"]["labels"])}


@pytest.mark.parametrize("version", ["1.31", "1.36"])
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_resource_fits_the_schema(overlay, version):
    schemas = pytest.importorskip("kubernetes_validate")
    for document in built(overlay).values():
        schemas.validate(document, version, strict=True)
    with pytest.raises(schemas.ValidationError):
        schemas.validate(
            built(overlay)["Service", "eigenfold"] | {"spec": {"prots": []}}, version, strict=True
        )


def test_selectors_find_the_pods_they_are_meant_for():
    def spec(*key):
        return built("tls")[key]["spec"]

    dask, server = spec("NetworkPolicy", "eigenfold-dask"), spec("NetworkPolicy", "eigenfold-server")
    for selector in (dask["podSelector"], dask["ingress"][0]["from"][0]["podSelector"]):
        assert selected("tls", selector) == {"scheduler", "worker", "fit", "refit"}
    budget, service = spec("PodDisruptionBudget", "eigenfold-server"), spec("Service", "eigenfold")
    for selector in (server["podSelector"], budget["selector"], {"matchLabels": service["selector"]}):
        assert selected("tls", selector) == {"server"}
    assert selected("tls", {"matchLabels": spec("Service", "eigenfold-scheduler")["selector"]}) == {
        "scheduler"
    }
    assert "matchLabels" not in server["ingress"][0]["from"][0]["podSelector"]  # clients are not our pods


@pytest.mark.parametrize("name", ["server", "scheduler", "worker", "fit", "refit"])
def test_pods_are_unprivileged(name):
    pod = pods("tls")[name]["spec"]
    (container,) = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    assert container["resources"]["limits"]["memory"] and container["image"] != "eigenfold"


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_server_is_not_killed_for_being_flooded(overlay):
    (container,) = pods(overlay)["server"]["spec"]["containers"]
    assert container["livenessProbe"]["httpGet"]["path"] == "/metrics"


def process(overlay, name, secrets, bucket):
    """What the kubelet would start."""
    pod = pods(overlay)[name]["spec"]
    (container,), environment, mounts = pod["containers"], {}, {}
    for source in container["envFrom"]:
        if "secretRef" in source:
            environment |= s3_server().environment()
        else:
            values = built(overlay)["ConfigMap", source["configMapRef"]["name"]]["data"]
            environment |= {key: value.replace("s3://CHANGE-ME", bucket) for key, value in values.items()}
    for variable in container.get("env", []):
        if field := variable["valueFrom"].get("resourceFieldRef"):
            kind, resource = field["resource"].split(".")
            environment[variable["name"]] = str(parse_bytes(container["resources"][kind][resource]))
        else:
            assert variable["valueFrom"]["fieldRef"] == {"fieldPath": "status.podIP"}
            environment[variable["name"]] = "127.0.0.1"
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            folder = mounts[mount["mountPath"]] = secrets / overlay / name / mount["name"]
            folder.mkdir(parents=True)
            for key, file in SECRET_FILES[secret["secretName"]].items():
                shutil.copy(secrets / file, folder / key)
    command = [*container["command"], *container["args"]]
    return (
        name,
        [re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], word) for word in command],
        environment,
        mounts,
    )


def passes_probes(overlay, machine):
    (container,) = pods(overlay)["server"]["spec"]["containers"]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}

    def passes(probe):
        (kind,) = probe.keys() & {"grpc", "httpGet"}
        port = probe[kind]["port"]
        address = f"127.0.0.1:{machine.ports[str(named.get(port, port))]}"
        try:  # with neither TLS nor a token, like the kubelet
            return (
                health(address) == "SERVING" if kind == "grpc" else bool(fetch(address, probe[kind]["path"]))
            )
        except (OSError, grpc.RpcError):
            return False

    return all(passes(container[f"{when}Probe"]) for when in ("startup", "readiness", "liveness"))


@pytest.mark.slow
def test_the_pods_fit_refit_and_serve_over_tls(s3, secrets, tmp_path):  # noqa: F811
    rows = locate(f"{s3}/rows.zarr").zarr_store(read_only=False)
    save(rows, ROWS)
    with Machine(tmp_path, hosts=[name for kind, name in built("tls") if kind == "Service"]) as machine:
        for name in ("scheduler", "worker"):
            machine.start(*process("tls", name, secrets, s3))
        machine.until(lambda: "Registered to" in machine.log("worker"))
        machine.run(*process("tls", "fit", secrets, s3))
        save(rows, ROWS[10:])
        machine.run(*process("tls", "refit", secrets, s3))
        machine.start(*process("tls", "server", secrets, s3))
        machine.until(lambda: passes_probes("tls", machine))
        token = (secrets / "token").read_text().strip()
        machine.assert_serves(f"{s3}/store", len(ROWS) - 10, tls_ca=secrets / "server.crt", token=token)
        assert machine.listeners() == {"127.0.0.1"}


def test_the_grpc_probes_pass_without_the_token_that_callers_need(s3, secrets, tmp_path):  # noqa: F811
    eigenfold.fit(ROWS, f"{s3}/store", method="pca")
    with Machine(tmp_path) as machine:
        machine.start(*process("base", "server", secrets, s3))
        machine.until(lambda: passes_probes("base", machine))
        machine.assert_serves(f"{s3}/store", len(ROWS), token=(secrets / "token").read_text().strip())
        with machine.client(token="") as stranger, pytest.raises(eigenfold.EigenfoldError, match="token"):
            stranger.model()
