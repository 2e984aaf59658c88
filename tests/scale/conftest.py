import logging

import pytest

import eigenfold
from reference import rectangle, turned
from s3_server import s3  # noqa: F401

pytest.register_assert_rewrite("scale.harness")
from scale.harness import SETTINGS, saved  # noqa: E402


@pytest.fixture(scope="session")
def rows():
    """Enough for four blocks and an approximate search. No two eigenvalues are close."""
    return turned(rectangle(18_000, (1.7, 1.3, 1)), 12)


@pytest.fixture(scope="session")
def data(rows, tmp_path_factory):
    return saved(rows, tmp_path_factory.mktemp("input") / "rows.zarr", chunks=(1000, 12))


@pytest.fixture(scope="session")
def undisturbed_store(data, tmp_path_factory):
    """The store of a fit on one machine, in which nothing went wrong."""
    eigenfold.fit(data, path := tmp_path_factory.mktemp("undisturbed"), **SETTINGS)
    return path


@pytest.fixture(scope="session")
def undisturbed(undisturbed_store):
    return eigenfold.load(undisturbed_store)


@pytest.fixture
def caplog(caplog):
    caplog.set_level(logging.INFO, "eigenfold")
    return caplog
