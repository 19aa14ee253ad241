"""The detectron2 integration. Importing it registers the model, the hook and the datasets."""
# ruff: noqa: E402

from importlib.util import find_spec

from hdc_venice.d2.compatibility import import_detectron2

if find_spec("detectron2") is None:
    raise ModuleNotFoundError(
        "This part of hdc_venice needs detectron2, which PyPI does not carry. Get it with "
        "`conda install -c conda-forge detectron2`, or with `pip install --no-build-isolation "
        "git+https://github.com/facebookresearch/detectron2.git`",
        name="detectron2",
    )
import_detectron2()

from detectron2.utils.file_io import PathManager

from hdc_venice.d2.backbone import SwinBackbone
from hdc_venice.d2.catalog import register_dataset
from hdc_venice.d2.config import add_hdc_venice_config, config_path, load_config
from hdc_venice.d2.evaluator import ReferringEvaluator
from hdc_venice.d2.mapper import ReferringMapper
from hdc_venice.d2.meta_arch import HDC, load_model
from hdc_venice.d2.paths import PackagePathHandler
from hdc_venice.d2.postprocessor import (
    POSTPROCESSOR_REGISTRY,
    Tap,
    attach_postprocessor,
    detach_postprocessor,
)
from hdc_venice.d2.solver import build_optimizer
from hdc_venice.hdc.checkpoint.loading import save_model

PathManager.set_logging(False)  # Disable telemetry, which prints a traceback in iopath 0.1.9.
PathManager.register_handler(PackagePathHandler())

__all__ = [
    "HDC",
    "POSTPROCESSOR_REGISTRY",
    "ReferringEvaluator",
    "ReferringMapper",
    "SwinBackbone",
    "Tap",
    "add_hdc_venice_config",
    "attach_postprocessor",
    "build_optimizer",
    "config_path",
    "detach_postprocessor",
    "load_config",
    "load_model",
    "register_dataset",
    "save_model",
]
