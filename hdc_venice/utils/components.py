"""Connected-component labeling through OpenCV. It needs no torch, so `data` can use it too."""

from typing import Literal

import cv2
import numpy as np


def label_mask_components(mask: np.ndarray, connectivity: Literal[4, 8] = 8) -> np.ndarray:
    """(H, W) bool -> (H, W) int32: 0 on the background, and 1 to N on the N components."""
    pixels = np.ascontiguousarray(mask, np.uint8)
    _, labels = cv2.connectedComponents(pixels, connectivity=connectivity)
    return labels
