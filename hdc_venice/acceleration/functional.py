"""Softmax, attention and dropout, with a fast path for the cases that are slow on a CPU."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_VECTOR_LANES = 16  # The number of float32 values in an AVX-512 register.
_MIN_NUMPY_DROPOUT_ELEMENTS = 2**19  # Smaller tensors use `F.dropout`.


def softmax_short_rows(x: Tensor) -> Tensor:
    """Compute `x.softmax(-1)`.

    On a CPU, torch is eight times slower on rows that do not fill a vector register, so those are
    padded.
    """
    length = x.shape[-1]
    if not x.is_cpu or length >= _VECTOR_LANES or torch.compiler.is_compiling():
        return x.softmax(-1)
    padded = F.pad(x.float(), (0, _VECTOR_LANES - length), value=-torch.inf)
    return padded.softmax(-1)[..., :length]


def attend_with_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.scaled_dot_product_attention` with a finite `bias`.

    If `bias` requires a gradient, torch has no fused CPU kernel, and its fallback makes several
    more passes over the scores than this function does.
    """
    if not (query.is_cpu and bias.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, bias)
    scores = torch.add(bias, query @ key.mT, alpha=query.shape[-1] ** -0.5)
    return scores.softmax(-1) @ value


def sum_with_dropout(x: Tensor, probability: float) -> Tensor:
    """Compute `F.dropout(x, probability).sum(1)`.

    On a CPU, torch takes 5 ns to draw each random value. So NumPy draws 16 bits per element
    instead, from a seed that torch draws.
    """
    if not x.is_cpu or x.numel() < _MIN_NUMPY_DROPOUT_ELEMENTS or torch.compiler.is_compiling():
        return F.dropout(x, probability).sum(1)
    seed = int(torch.randint(2**62, ()))
    random_uint64 = np.random.PCG64(seed).random_raw(x.numel() // 4 + 1)
    random_uint16 = random_uint64.view(np.uint16)[: x.numel()]
    keep_mask = torch.from_numpy(random_uint16 >= round(probability * 2**16))
    return (x * keep_mask.view(x.shape)).sum(1) / (1 - probability)
