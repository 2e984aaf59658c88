import pytest

from refit.helpers import command_runner
from s3_server import s3  # noqa: F401


@pytest.fixture
def cli(monkeypatch, capsys):
    return command_runner(monkeypatch, capsys)


@pytest.fixture(params=["folder", "s3"])
def anywhere(request, monkeypatch):
    """A store that does not exist yet, in a folder and on S3."""
    monkeypatch.setenv("EIGENFOLD_LEASE_SECONDS", "5")
    return str(request.getfixturevalue("s3" if request.param == "s3" else "store"))
