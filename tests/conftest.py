import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("reference")


@pytest.fixture
def store(tmp_path):
    """The path of a store that does not exist yet."""
    return tmp_path / "store"


@pytest.fixture(scope="session")
def real_data():
    """The path of a file in the folder that EIGENFOLD_TEST_DATA names. Without it the test is skipped."""

    def find(name):
        folder = os.environ.get("EIGENFOLD_TEST_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"needs {name} in EIGENFOLD_TEST_DATA")
        return Path(folder) / name

    return find


@pytest.fixture(scope="session")
def contents():
    """Every file under a folder with its bytes and its time, to show that nothing was written."""
    return lambda folder: {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }
