import os
import subprocess
import sys
from pathlib import Path


def test_the_vector_kernels_are_right_on_a_cpu_without_extensions(tmp_path):
    """Their vectors are narrower there, and the cache starts empty."""
    tests = [Path(__file__).with_name("test_kernels.py"), "-k", "register or visit or recurrence or coded"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)},
        check=True,
    )
    assert list(tmp_path.rglob("*visit_cells*.nbc"))
