"""Removing small components and small holes from a mask, at the resolution of its logits.

The ONNX recipe in docs/predicting.md repeats `clean_logits`, and a test compares the two.
"""

import numpy as np

from hdc_venice.utils.components import label_mask_components

# A component is kept if its area is above this fraction of the object's largest component.
MIN_COMPONENT_FRACTION = 0.1
# The lower fraction that applies to a component with a confident pixel, such as an occluded leg.
MIN_CONFIDENT_FRACTION = 0.02
# A hole is filled if its area is below this fraction of the mask's area.
MAX_HOLE_FRACTION = 0.01
# A pixel is confident if the magnitude of its logit is above this, a probability of 0.95.
CONFIDENT_LOGIT = 3.0


def clean_logits(logits: np.ndarray, object_masks: np.ndarray) -> np.ndarray:
    """Negate the (H, W) `logits` in small components and in small holes.

    A component is kept if it is a large part of the mask or of any one object, so a small object
    survives beside a large one. A component that no object covers, such as sky between branches,
    is also kept if it has a confident pixel. A hole with a confident pixel is never filled.

    Args:
        object_masks: (Q, H, W) bool, the objects of the mask. Q may be 0.
    """
    mask = logits > 0
    components = label_mask_components(mask, connectivity=4)
    is_confident = logits > CONFIDENT_LOGIT
    is_kept = np.isin(components, components[is_confident & ~object_masks.any(0)])
    in_confident_component = np.isin(components, components[is_confident])
    min_fractions = np.where(in_confident_component, MIN_CONFIDENT_FRACTION, MIN_COMPONENT_FRACTION)
    for region in (mask, *object_masks):
        is_kept |= select_large_components(components, region, min_fractions)

    holes = label_mask_components(~mask, connectivity=4)
    is_filled = np.bincount(holes.ravel())[holes] < MAX_HOLE_FRACTION * mask.sum()
    is_filled &= ~np.isin(holes, holes[logits < -CONFIDENT_LOGIT])
    return np.where(np.where(mask, ~is_kept, is_filled), -logits, logits)


def select_large_components(
    components: np.ndarray,
    region: np.ndarray,
    min_fraction: np.ndarray | float = MIN_COMPONENT_FRACTION,
) -> np.ndarray:
    """Return (H, W) bool: the `components` of a label map that hold a large part of `region`."""
    areas = np.bincount(components[region], minlength=components.max() + 1)
    areas[0] = 0
    return areas[components] > min_fraction * areas.max()
