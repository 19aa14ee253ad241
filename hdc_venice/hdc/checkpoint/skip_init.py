"""Building a model without drawing the random weights that loading will replace."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_RANDOM_INITIALIZERS = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_"}


class SkipInit(TorchFunctionMode):
    """Skips weight initialization. Unlike monkeypatching, it affects only its own thread."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.normal_:
            # `trunc_normal_` calls `normal_` until all values are in range. Uninitialized memory
            # might never be, so fill the tensor with the mean.
            mean = args[1] if len(args) > 1 else kwargs.get("mean", 0)
            return args[0].fill_(mean)
        if getattr(function, "__name__", "") in _RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)
