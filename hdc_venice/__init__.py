"""Generalized referring expression segmentation: HDC and Venice-H1, as a detectron2 plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hdc_venice.utils.allocator import reuse_freed_memory
from hdc_venice.utils.errors import InputError

if TYPE_CHECKING:
    from hdc_venice.d2 import add_hdc_venice_config, attach_postprocessor, detach_postprocessor
    from hdc_venice.prediction import Prediction
    from hdc_venice.predictor import Predictor

__version__ = "0.2.0"

__all__ = [
    "InputError",
    "Prediction",
    "Predictor",
    "add_hdc_venice_config",
    "attach_postprocessor",
    "detach_postprocessor",
    "reuse_freed_memory",
]

# The submodule of each name that is imported on first use, so that --help is instant and the
# Venice-H1 re-ranker works without detectron2.
_LAZY_MODULES = {
    "Prediction": "prediction",
    "Predictor": "predictor",
    "add_hdc_venice_config": "d2",
    "attach_postprocessor": "d2",
    "detach_postprocessor": "d2",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
