"""Workarounds for the parts of `DefaultTrainer.__init__` that a subclass cannot override."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from detectron2.engine import defaults
from detectron2.utils import comm


@contextlib.contextmanager
def adapt_default_trainer_constructor() -> Iterator[None]:
    """Suppress three side effects of `DefaultTrainer.__init__`, until the block ends."""
    with contextlib.ExitStack() as stack:
        # Unless detectron2's logger is enabled for INFO, the constructor adds a handler that writes
        # to standard output.
        detectron2_logger = logging.getLogger("detectron2")
        if not detectron2_logger.isEnabledFor(logging.INFO):
            stack.callback(detectron2_logger.setLevel, detectron2_logger.level)
            detectron2_logger.setLevel(logging.INFO)

        # The constructor's `AMPTrainer`, which `HDCStep` replaces, builds a deprecated CUDA-only
        # `GradScaler`.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=r".*torch\.cuda\.amp\.GradScaler")

        # The constructor wraps the model in DDP with `device_ids=[local_rank]`, which fails on a
        # CPU. `HDCStep.create_ddp_model` wraps it later. With one process, nothing is wrapped.
        if comm.get_world_size() > 1:
            stack.callback(setattr, defaults, "create_ddp_model", defaults.create_ddp_model)
            defaults.create_ddp_model = lambda model, **_: model
        yield
