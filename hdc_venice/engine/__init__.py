"""Running HDC: the pipeline, the trainer, the loader, the checks before a run, and testing."""

import hdc_venice.d2  # noqa: F401  # It must come before any import of detectron2.
from hdc_venice.engine.trainer import Trainer

__all__ = ["Trainer"]
