"""The form fields with which a client replaces the model's prediction.

A rival is one of the candidate masks that the optional Venice re-ranker selects from.
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Form

from hdc_venice.prediction import Prediction
from hdc_venice.utils.errors import InputError

# The OpenAPI page fills each field with its example, and an empty field counts as absent.
_EMPTY_EXAMPLE = [""]


@dataclass(frozen=True)
class UserSelection:
    """At most one of a point, a candidate of Venice, and the prediction before Venice."""

    x: Annotated[
        float | None,
        Form(
            description="With `y`: return only the object at this pixel, even if it is not in the "
            "prediction. Counted from the left of the upright image.",
            examples=_EMPTY_EXAMPLE,
        ),
    ] = None
    y: Annotated[
        float | None,
        Form(description="Counted from the top of the upright image", examples=_EMPTY_EXAMPLE),
    ] = None
    rival: Annotated[
        int | None,
        Form(description="Return the candidate at this index of `rivals`", examples=_EMPTY_EXAMPLE),
    ] = None
    before_venice: Annotated[
        bool, Form(description="Return the model's own prediction, before Venice")
    ] = False

    def __post_init__(self) -> None:
        if (self.x is None) != (self.y is None):
            raise InputError(f"send both `x` and `y` or neither, got x={self.x}, y={self.y}")
        if sum([self.x is not None, self.rival is not None, self.before_venice]) > 1:
            raise InputError("send only one of `x` with `y`, `rival` and `before_venice`")

    @property
    def is_empty(self) -> bool:
        return self == UserSelection()

    def apply_to(self, prediction: Prediction) -> Prediction:
        if self.x is not None and self.y is not None:
            return prediction.select_object(self.x, self.y)
        if self.rival is not None:
            return prediction.select_rival(self.rival)
        return prediction.select_default() if self.before_venice else prediction
