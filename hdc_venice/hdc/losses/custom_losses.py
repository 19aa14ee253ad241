"""Running users' losses on the network's output and on the features that its parts record.

A part is a user's module that a key of `MODEL.HDC.PARTS` puts into the model.
"""

import contextvars
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hdc_venice.utils.errors import InputError

type RecordedFeatures = dict[str, Any]

_recorded_features = contextvars.ContextVar[RecordedFeatures | None]("features", default=None)


def record_features(**features: Any) -> None:
    """In a part's `forward`, pass tensors by name to the losses of `MODEL.HDC.PARTS.LOSSES`.

    Outside a training step it does nothing. A later value replaces an earlier one of that name.
    """
    recorded_features = _recorded_features.get()
    if recorded_features is not None:
        recorded_features.update(features)


@contextmanager
def collect_features() -> Iterator[RecordedFeatures]:
    """Yield a dictionary that receives what this thread passes to `record_features`."""
    features: RecordedFeatures = {}
    token = _recorded_features.set(features)
    try:
        yield features
    finally:
        _recorded_features.reset(token)


def merge_losses(losses: dict[str, Tensor], new_losses: Any, source: str) -> dict[str, Tensor]:
    """Validate the `new_losses` that the class `source` returned, and return all losses."""
    if not isinstance(new_losses, Mapping):
        raise InputError(
            f"{source} must return a dictionary of losses, got a {type(new_losses).__name__}"
        )
    for name, loss in new_losses.items():
        if not name.startswith("loss") or name in losses:
            raise InputError(
                f'{source} returned the loss {name!r}. Its name must start with "loss", and differ '
                f"from {', '.join(losses)}"
            )
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"{source} must return a scalar tensor for {name}, got {loss!r:.60}")
    return {**losses, **new_losses}
