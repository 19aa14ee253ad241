"""Swapping the fast layers into a plain torch model."""

from collections.abc import Iterable

import torch
from torch import nn

from hdc_venice.acceleration.linear import FastLinear, pack_linears
from hdc_venice.acceleration.probes import ONEDNN_LINEAR_SYMBOLS, has_torch_symbols
from hdc_venice.acceleration.winograd import WinogradConv2d


def install_fast_layers(
    model: nn.Module,
    inference_dtype: torch.dtype | None = None,
    *,
    exclude: Iterable[nn.Module] = (),
) -> None:
    """Turn the plain layers of `model` into their fast subclasses, in place.

    Each `nn.Linear` becomes a `FastLinear`. Each `nn.Conv2d` that its parent lists in a
    `winograd_layer_names` attribute becomes a `WinogradConv2d`. Only a layer's class changes, so
    its parameters, hooks and state-dict keys stay, and no random number is drawn. Subclasses of
    `nn.Linear` and `nn.Conv2d` are skipped, as is a layer whose fast path needs a private torch
    symbol that this release lacks.

    Args:
        inference_dtype: if given, also pack the weights of every `FastLinear` for inference in
            this dtype, which may be `torch.int8`. Do not edit the weights afterwards.
        exclude: submodules whose layers keep their classes, such as a caller's own backbone.

    Raises:
        InputError: if `inference_dtype` is int8 and this CPU or torch release cannot run it.
    """
    excluded_modules = {module for root in exclude for module in root.modules()}
    has_onednn_linear = has_torch_symbols(*ONEDNN_LINEAR_SYMBOLS)
    for module in model.modules():
        if module in excluded_modules:
            continue
        if has_onednn_linear and type(module) is nn.Linear:
            module.__class__ = FastLinear
        for name in getattr(module, "winograd_layer_names", ()):
            convolution = module.get_submodule(name)
            if type(convolution) is nn.Conv2d:
                convolution.__class__ = WinogradConv2d
    if inference_dtype is not None:
        pack_linears(model, inference_dtype)
