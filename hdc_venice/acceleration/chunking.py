"""Splitting a batch into chunks, to limit memory use and memory traffic on a CPU."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

# A chunk has at most this many elements of `like`, but at least one sample.
_MAX_CHUNK_ELEMENTS = 2**21


def apply_in_chunks[Result](function: Callable[..., Result], *batches: Any, like: Tensor) -> Result:
    """Compute `function(*batches)`, a few samples at a time during inference on a CPU.

    A CPU gains no speed from larger batches, and peak memory then does not grow with the batch.

    Args:
        function: must treat each sample independently, and return nested (B, ...) tensors.
        batches: nested (B, ...) tensors.
        like: (B, ...) the tensor whose device and size per sample determine the chunk size.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not like.is_cpu:
        return function(*batches)
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // like[0].numel())
    outputs = []
    for start in range(0, len(like), chunk_size):
        chunk = tree_map(operator.itemgetter(slice(start, start + chunk_size)), batches)
        outputs.append(function(*chunk))
    if len(outputs) == 1:
        return outputs[0]
    return tree_map(lambda *tensors: torch.cat(tensors), *outputs)
