"""The browser demo's text about a prediction, and about what decided it.

The mask is decided by the model, the no-target threshold, the user's selection, or the Venice
re-ranker, which can switch to another of the candidate masks in `Prediction.rivals`.
"""

import numpy as np

from hdc_venice.deploy.selection import UserSelection
from hdc_venice.prediction import Prediction

DEFAULT_NO_TARGET_THRESHOLD = 0.5
THRESHOLD_FLAG = "--no-target-threshold"


def explain_prediction(
    prediction: Prediction, selection: UserSelection, no_target_threshold: float | None
) -> list[str]:
    """Return the probability of no target, what decided, and any warnings.

    Args:
        prediction: the prediction after `selection` was applied to it.
        no_target_threshold: the predictor's threshold, or None if the user set none.
    """
    lines = [f"Probability of no target: {prediction.no_target_prob:.0%}."]
    if selection.x is not None:  # The user clicked the pixel at `x` and `y`.
        lines.append("You selected this object.")
    elif selection.rival is not None:
        lines.append(f'You selected the candidate "{prediction.rivals[selection.rival].name}".')
    elif selection.before_venice:
        lines.append("You selected the prediction before Venice.")
    else:
        lines += _explain_decision(prediction, no_target_threshold)
    if prediction.reached_object_limit:
        lines.append("The model cannot mark more objects at once, so some may be missing.")
    if prediction.lost_words:
        lines.append("Some words of this expression were truncated, or are unknown to the model.")
    return lines


def _explain_decision(prediction: Prediction, threshold: float | None) -> list[str]:
    # `threshold` applies to both, so `default_mask` and `prediction.mask` differ only if the Venice
    # re-ranker selected another candidate.
    default_mask = prediction.select_default().mask if prediction.rivals else prediction.mask
    lines = []
    if threshold is not None:
        is_above = prediction.no_target_prob > threshold
        outcome = "no target" if is_above else "that there is a target"
        comparison = "above" if is_above else "not above"
        lines.append(
            f"That is {comparison} {100 * threshold:g}%, so {THRESHOLD_FLAG} decided {outcome}."
        )
        if is_above:
            return lines
    if not np.array_equal(default_mask, prediction.mask):
        return [*lines, _explain_switch(prediction, default_mask)]
    if prediction.no_target:
        if threshold is None and prediction.no_target_prob > DEFAULT_NO_TARGET_THRESHOLD:
            lines.append(
                f"That is above {DEFAULT_NO_TARGET_THRESHOLD:.0%}, so the model decided no target."
            )
        else:
            lines.append("The mask is empty, because no pixel or object is probable enough.")
    elif not prediction.rivals:
        lines.append("The model chose this mask.")
    if prediction.rivals:
        lines.append("Venice did not change the model's mask.")
    return lines


def _explain_switch(prediction: Prediction, default_mask: np.ndarray) -> str:
    name = next(rival.name for rival in prediction.rivals if rival.is_chosen)
    if prediction.no_target:
        return 'The model marked something, and Venice changed that to "no target".'
    if not default_mask.any():
        return f"The model marked nothing. Venice overruled it, and chose {name}."
    default_area = default_mask.sum()
    added_fraction = (prediction.mask & ~default_mask).sum() / default_area
    removed_fraction = (default_mask & ~prediction.mask).sum() / default_area
    return (
        f"Venice replaced the model's mask with {name}. That adds {added_fraction:.0%} to its "
        f"area, and removes {removed_fraction:.0%}."
    )
