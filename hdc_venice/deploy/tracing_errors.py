"""Reporting which part or encoder of a model cannot be exported, and why."""

import contextlib
import io
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import nn

from hdc_venice.utils.errors import InputError

_MAX_CAUSE_LENGTH = 300


@contextlib.contextmanager
def reject_untraceable(model: nn.Module) -> Iterator[None]:
    """Turn any failure to export `model` into an `InputError` that names the failing submodule."""
    try:
        # On a failure, torch prints the whole graph that it has traced so far.
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except InputError:
        raise
    except Exception as error:  # The traced code and the exporter raise many types.
        raise InputError(
            f"{_describe_location(model, error)} cannot be exported ({_describe_cause(error)}). "
            "An exported module must use only torch operators that ONNX has, and must not branch "
            "on tensor values or fix the batch size. `predict` and `serve` have no such limits"
        ) from error


def _describe_location(model: nn.Module, error: Exception) -> str:
    """Name the innermost submodule of `model` whose own code is in the traceback of `error`."""
    names_by_id = {id(module): name for name, module in model.named_modules()}
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_locals.get("self")
        if names_by_id.get(id(module)) and not _is_torch_frame(frame):
            return (
                f"{names_by_id[id(module)]}, a {type(module).__name__} "
                f"({frame.f_code.co_filename}, line {line_number}),"
            )
    return "the model"


def _is_torch_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.")


def _describe_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())[:_MAX_CAUSE_LENGTH]}"
