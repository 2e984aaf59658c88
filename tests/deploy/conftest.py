import pytest

from deploy.local import DEPLOY, output_of


@pytest.fixture
def secrets(tmp_path):
    output_of("openssl", "version")
    output_of("sh", DEPLOY / "make-secrets.sh", tmp_path / "secrets", "eigenfold.test")
    return tmp_path / "secrets"
