from contextlib import ExitStack

import pytest

from eigenfold_service.client import Client
from eigenfold_service.server import serving
from service.harness import Gate, publish, stub_for


@pytest.fixture(autouse=True)
def no_ambient_token(monkeypatch):
    monkeypatch.delenv("EIGENFOLD_TOKEN", raising=False)


@pytest.fixture
def version(store):
    return publish(store)


@pytest.fixture
def start(store):
    """Starts servers on `store`, which last until the test ends."""
    defaults = {"listen": "127.0.0.1:0", "metrics": "0", "poll_seconds": 0.01}
    with ExitStack() as stack:
        yield lambda where=store, **settings: stack.enter_context(serving(where, **defaults | settings))


@pytest.fixture
def server(version, start):
    return start()


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def stub(server):
    with stub_for(server.address) as stub:
        yield stub


@pytest.fixture
def gate(monkeypatch, start):
    """Depends on `start` so that it opens before the servers drain."""
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()
