"""Checking Triton's requirements. It compiles a small C module at its first kernel launch."""

import functools
import logging
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

logger = logging.getLogger(__name__)


@functools.cache
def has_triton() -> bool:
    """Return whether Triton kernels can be launched. If not, log one warning that says why."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    requirements = {
        "Triton": find_spec("triton"),
        "a C compiler (gcc, clang or $CC)": any(map(shutil.which, compilers)),
        "Python's C headers": Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file(),
    }
    missing = [name for name, is_available in requirements.items() if not is_available]
    if missing:
        logger.warning(
            f"The fused GPU kernels need {' and '.join(missing)}, so the slower plain torch "
            "operators are used."
        )
    return not missing
