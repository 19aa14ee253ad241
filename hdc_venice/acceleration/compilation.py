"""`torch.compile` for each block of a network, which fuses its casts, norms and activations.

Blocks of equal shape share one compiled graph, so this compiles much faster than a whole network.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hdc_venice.utils.errors import InputError

# The recompile limit, summed over all blocks and input shapes. torch's default is 8.
MAX_COMPILED_GRAPHS = 1024


class CompiledBlocks:
    """Compiled versions of the blocks' methods, which replace them only inside `activate`.

    Outside it, the model is unchanged, so validating, saving or copying it compiles nothing.

    Args:
        roots: the modules to search for blocks. A block inside another is compiled with that one.
        method_names: the method to compile, for each class of block.
    """

    def __init__(
        self, roots: Iterable[nn.Module], method_names: Mapping[type[nn.Module], str]
    ) -> None:
        self._method_names = method_names
        self.blocks = [block for root in roots for block in self._find_blocks(root)]
        self._run_block = torch.compile(_run_block, dynamic=False)

    @contextlib.contextmanager
    def activate(self, device: torch.device) -> Iterator[None]:
        """Use the compiled methods. Enter autocast and run the backward pass inside this block."""
        for block in self.blocks:
            name = self._method_names[type(block)]
            method = functools.partial(self._run_block, getattr(type(block), name), block)
            setattr(block, name, method)
        try:
            with (
                torch._dynamo.config.patch(
                    recompile_limit=MAX_COMPILED_GRAPHS,
                    accumulated_recompile_limit=MAX_COMPILED_GRAPHS,
                ),
                # Always disable autocast's weight cache. Recording a CUDA graph disables it, and
                # changing the setting would trigger a recompilation.
                torch.autocast(device.type, enabled=False, cache_enabled=False),
            ):
                yield
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise InputError(
                f"torch.compile failed: {error.inner_exception!s:.300}. It needs a C++ compiler, "
                "and Triton on a GPU. To train without it, set MODEL.HDC.TRAIN.COMPILE False"
            ) from error
        finally:
            for block in self.blocks:
                delattr(block, self._method_names[type(block)])

    def _find_blocks(self, module: nn.Module) -> Iterator[nn.Module]:
        if type(module) in self._method_names:
            yield module
        else:
            for child in module.children():
                yield from self._find_blocks(child)


def _run_block(method: Callable[..., Any], block: nn.Module, *arguments: Any) -> Any:
    """Call `method`, and under bfloat16 autocast return bfloat16.

    On a GPU, every norm returns float32 under autocast, which doubles the memory traffic of the
    next block. Under float16 autocast the outputs are not cast, because they could overflow.
    """
    output = method(block, *arguments)
    device_type = next(block.parameters()).device.type
    is_autocast_enabled = torch.is_autocast_enabled(device_type)
    if is_autocast_enabled and torch.get_autocast_dtype(device_type) == torch.bfloat16:
        return tree_map_only(Tensor, lambda tensor: tensor.bfloat16(), output)
    return output
