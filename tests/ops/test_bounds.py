import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_cpu_kernels_stay_in_bounds(tmp_path):
    """Compile with numba's bounds checks, on one thread, where a failed check raises."""
    environment = {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    test_selection = (
        "tests/ops/test_deform.py",
        "tests/ops/test_signature.py",
        "-k",
        "random or extreme or nan",
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--basetemp",
        tmp_path / "inner",
        *test_selection,
    ]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:]
