"""A prediction as the browser demo shows it.

A tile is a thumbnail that the user clicks to select another mask: one object, or one rival. Rivals
are the candidate masks that the optional Venice re-ranker selects from.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from hdc_venice.deploy.explanation import explain_prediction
from hdc_venice.deploy.selection import UserSelection
from hdc_venice.prediction import Prediction, Rival
from hdc_venice.utils.errors import InputError
from hdc_venice.visualization.overlay import MIN_OVERLAY_SIZE, to_data_uri

MAX_OBJECT_TILES = 8
DUPLICATE_IOU = 0.5  # An object gets no tile if its IoU with an earlier tile is above this.


class Tile(TypedDict):
    overlay: str
    caption: str
    selection: UserSelection  # The form fields that select it.


class Alternatives(TypedDict):
    objects: list[Tile]
    rivals: list[Tile]
    venice_switched: bool  # Whether Venice's selection differs from the model's own mask.


class DemoResponse(TypedDict):
    """The JSON that demo.js receives. Overlays are data URIs."""

    summary: str
    lines: list[str]
    overlay: str
    width: int  # The size of the upright image, which can be larger than the overlay.
    height: int
    alternatives: Alternatives | None  # None after a selection, which does not change them.


def build_demo_response(
    prediction: Prediction, selection: UserSelection, no_target_threshold: float | None
) -> DemoResponse:
    selected = selection.apply_to(prediction)
    height, width = prediction.mask.shape
    return DemoResponse(
        summary=selected.summary,
        lines=explain_prediction(selected, selection, no_target_threshold),
        overlay=_encode_overlay(selected),
        width=width,
        height=height,
        alternatives=_build_alternatives(prediction) if selection.is_empty else None,
    )


def _build_alternatives(prediction: Prediction) -> Alternatives:
    preview = prediction.build_preview(MIN_OVERLAY_SIZE)
    rival_tiles = [
        Tile(
            overlay=_encode_overlay(preview.select_rival(index)),
            caption=_format_rival_caption(rival),
            selection=UserSelection(rival=index),
        )
        for index, rival in enumerate(prediction.rivals)
    ]
    return Alternatives(
        objects=[*itertools.islice(_iterate_object_tiles(prediction, preview), MAX_OBJECT_TILES)],
        rivals=rival_tiles,
        venice_switched=bool(prediction.rivals)
        and not np.array_equal(prediction.select_default().mask, prediction.mask),
    )


def _iterate_object_tiles(prediction: Prediction, preview: Prediction) -> Iterator[Tile]:
    shown_masks: list[np.ndarray] = []
    points = zip(prediction.locate_objects(), preview.locate_objects(), strict=True)
    for (x, y), preview_point in points:
        with contextlib.suppress(InputError):  # Mask cleaning can remove the pixel at the point.
            selected = preview.select_object(*preview_point)
            if not any(_is_duplicate(selected.mask, mask) for mask in shown_masks):
                shown_masks.append(selected.mask)
                yield Tile(
                    overlay=_encode_overlay(selected),
                    caption=f"Object {len(shown_masks)}",
                    selection=UserSelection(x=x, y=y),
                )


def _is_duplicate(mask: np.ndarray, other_mask: np.ndarray) -> bool:
    return bool((mask & other_mask).sum() > DUPLICATE_IOU * (mask | other_mask).sum())


def _format_rival_caption(rival: Rival) -> str:
    gain_text = "before Venice" if rival.is_default else f"{100 * rival.gain:+.0f}"
    caption = f"{rival.name[:1].upper()}{rival.name[1:]}: {gain_text}"
    return f"{caption}, Venice's choice" if rival.is_chosen else caption


def _encode_overlay(prediction: Prediction) -> str:
    return to_data_uri(prediction.plot(captions=False))
