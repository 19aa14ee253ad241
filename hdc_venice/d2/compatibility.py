"""Importing detectron2 with torch 2.16 and later, which have no `torch.jit.script`."""

import importlib

import torch


def import_detectron2() -> None:
    """Import the modules of detectron2 and fvcore that call `torch.jit.script` on import.

    They script two focal losses and two box functions. If torch lacks `torch.jit.script`, an
    identity replaces it during this import only, and those four stay plain Python functions.
    """
    if hasattr(torch.jit, "script"):
        return
    torch.jit.script = lambda function: function  # type: ignore[assignment]
    try:
        importlib.import_module("detectron2.modeling")
    finally:
        del torch.jit.script
