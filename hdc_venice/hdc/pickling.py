"""Pickling modules that contain transformers models.

The first time that a transformers model returns its hidden states, it registers closures as
forward hooks, and closures cannot be pickled.
"""

import copy
from collections import OrderedDict

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import output_capturing

_HOOKS_INSTALLED_FLAG = "_output_capturing_hooks_installed"


def strip_capture_hooks(module: nn.Module) -> nn.Module:
    """Return `module` without the output-capturing hooks. transformers re-registers them on use.

    `module` is not modified, as another thread may be running it. The result is made of shallow
    copies, which share its parameters.
    """
    if not any(_has_capture_state(submodule) for submodule in module.modules()):
        return module
    stripped = copy.copy(module)
    vars(stripped).pop(_HOOKS_INSTALLED_FLAG, None)
    stripped._modules = strip_child_hooks(module)
    hooks = module._forward_hooks
    # Hook handles refer to this dictionary, so replace it only if necessary.
    if any(map(_is_capture_hook, hooks.values())):
        stripped._forward_hooks = OrderedDict(
            (key, hook) for key, hook in hooks.items() if not _is_capture_hook(hook)
        )
    return stripped


def strip_child_hooks(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the `_modules` of `module`, with `strip_capture_hooks` applied to each."""
    return {
        name: None if child is None else strip_capture_hooks(child)
        for name, child in module._modules.items()
    }


def register_capture_targets(module: nn.Module) -> None:
    """Tell transformers which outputs the models in an unpickled `module` can return.

    It records that in a process-wide registry, but only in the constructor, which pickle skips.
    """
    for submodule in module.modules():
        if isinstance(submodule, PreTrainedModel):
            registry = output_capturing._CAN_RECORD_REGISTRY
            registry.setdefault(str(type(submodule)), submodule._can_record_outputs)


def _has_capture_state(module: nn.Module) -> bool:
    hooks = module._forward_hooks.values()
    return _HOOKS_INSTALLED_FLAG in vars(module) or any(map(_is_capture_hook, hooks))


def _is_capture_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == output_capturing.__name__
