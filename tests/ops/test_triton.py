import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("mode", ["interpret", pytest.param("compile", marks=pytest.mark.slow)])
def test_triton_kernels_pass_checks_without_gpu(mode, tmp_path):
    """The kernels match the references in Triton's interpreter, and compile for sm_80 and sm_90."""
    environment = {
        "TRITON_INTERPRET": str(int(mode == "interpret")),
        "TRITON_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.ops.triton_checks", mode]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
