"""TLS, mutual TLS, tokens, and the guard against an open server."""

import ipaddress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc import StatusCode

from eigenfold_core.errors import InputError
from eigenfold_service.access import Access
from eigenfold_service.client import Client, ServiceError
from eigenfold_service.settings import ServerSettings
from eigenfold_service.v1 import embedder_pb2 as pb
from service.harness import PATIENCE, health, metric, points, refusal, stub_for

TOKEN, NEXT_TOKEN = "a" * 32, "b" * 32
ROWS = points(3)


def issue(folder, name, issuer=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder(
            issuer.subject if issuer else subject,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now + timedelta(hours=1),
        )
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(issuer.key if issuer else key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    files = {"tls_cert": folder / f"{name}.pem", "tls_key": folder / f"{name}.key"}
    files["tls_cert"].write_bytes(certificate.public_bytes(pem))
    files["tls_key"].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return SimpleNamespace(subject=subject, key=key, files=files, pem=files["tls_cert"])


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    authority, stranger = issue(folder, "authority"), issue(folder, "stranger")
    (folder / "tokens").write_text(f"{TOKEN}\n\n{NEXT_TOKEN}\n")
    return SimpleNamespace(
        authority=authority.pem,
        server=issue(folder, "server", authority).files,
        client=issue(folder, "client", authority).files,
        stranger=stranger.files,
        tokens=folder / "tokens",
    )


def failure(address, timeout=0.5, **options):
    with Client(address, timeout=timeout, **options) as client, pytest.raises(ServiceError) as caught:
        client.project(ROWS)
    return caught.value.code


NO_CONNECTION = {StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED}


def test_tls_with_a_token(version, start, pki):
    address = start(**pki.server, token_file=pki.tokens).address
    for token in (TOKEN, NEXT_TOKEN):
        with Client(address, tls_ca=pki.authority, token=token) as client:
            version.check(client.project(ROWS), ROWS)
            version.check(*client.stream([ROWS]), ROWS)
    assert failure(address, PATIENCE, tls_ca=pki.authority, token="c" * 32) == StatusCode.UNAUTHENTICATED
    assert failure(address, token=TOKEN) in NO_CONNECTION
    assert failure(address, tls_ca=pki.stranger["tls_cert"], token=TOKEN) in NO_CONNECTION


def test_mutual_tls(version, start, pki):
    address = start(**pki.server, tls_client_ca=pki.authority).address
    with Client(address, tls_ca=pki.authority, **pki.client) as client:
        version.check(client.project(ROWS), ROWS)
    assert failure(address, tls_ca=pki.authority) in NO_CONNECTION
    assert failure(address, tls_ca=pki.authority, **pki.stranger) in NO_CONNECTION


def test_a_token_from_the_environment_guards_every_method_but_health(version, start, monkeypatch):
    monkeypatch.setenv("EIGENFOLD_TOKEN", TOKEN)
    server = start()
    with stub_for(server.address) as stub:
        errors = [
            refusal(stub.Project, pb.ProjectRequest(point=ROWS[0])),
            refusal(stub.ProjectBatch, pb.ProjectBatchRequest(), metadata=[("authorization", "Bearer ")]),
            refusal(stub.GetModel, pb.GetModelRequest(), metadata=[("authorization", TOKEN)]),
            refusal(list, stub.ProjectStream(iter([]))),
        ]
        assert stub.GetModel(pb.GetModelRequest(), metadata=[("authorization", f"bearer {TOKEN}")]).n_features
    assert [error.code() for error in errors] == [StatusCode.UNAUTHENTICATED] * 4
    assert metric(server, "requests_total", code="UNAUTHENTICATED") == 4
    assert health(server.address) == "SERVING"
    with Client(server.address) as client:
        version.check(client.project(ROWS), ROWS)


def test_listening_beyond_loopback_takes_tls_and_authentication_or_a_flag(pki):
    def check(listen="0.0.0.0:50051", **settings):  # binds nothing
        return Access(ServerSettings(listen=listen, **settings))

    for settings in ({}, {"listen": "[::]:1"}, pki.server, {"token_file": pki.tokens}):
        with pytest.raises(InputError, match="--allow-insecure"):
            check(**settings)
    assert check(**pki.server, token_file=pki.tokens).tls
    assert check(**pki.server, tls_client_ca=pki.authority).tls
    assert check(allow_insecure=True).tls is check("[::1]:1").tls is None


@pytest.mark.parametrize("listen", ["0", ":0", "localhost:0"])
def test_a_bare_port_means_loopback(version, start, listen):
    server = start(listen=listen)
    assert server.address.startswith("127.0.0.1:")
    assert server.metrics_address.startswith("127.0.0.1:")


def test_a_client_sends_no_token_to_another_machine_in_the_clear():
    with pytest.raises(InputError, match="unencrypted"):
        Client("embedder.invalid:50051", token=TOKEN)


def test_mistakes_in_credentials_are_named_at_the_start(version, start, pki, tmp_path):
    def cause(**settings):
        with pytest.raises(InputError) as caught:
            start(**settings)
        return str(caught.value)

    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hunter2")
    assert "holds no token" in cause(token_file=tmp_path / "empty")
    assert "16 to 1024" in cause(token_file=tmp_path / "short")
    assert "hunter2" not in cause(token_file=tmp_path / "short")
    assert "cannot read" in cause(token_file=tmp_path / "absent")
    assert "go together" in cause(tls_cert=pki.authority)
    assert "needs TLS" in cause(tls_client_ca=pki.authority)
    assert "not a certificate and its key" in cause(tls_cert=pki.authority, tls_key=pki.client["tls_key"])
    assert "holds no certificate" in cause(**pki.server, tls_client_ca=pki.tokens)
