"""The fraction of a host's padded batch that each image covers.

The host is the model whose masks the Venice re-ranker selects from.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor


def compute_unpadded_fractions(
    inputs: object, padded_images: Tensor | None, masks: Tensor
) -> list[tuple[float, float]] | None:
    """Return the fractions of the padded height and width that each image covers.

    Args:
        inputs: the host's input, normally a list of dictionaries with an `image` each.
        padded_images: the backbone's input, if it was captured.
        masks: (B, N, H, W) masks that span the padded images.

    Returns:
        None if `inputs` has another format.
    """
    if not isinstance(inputs, Sequence) or not all(
        isinstance(sample, Mapping) and "image" in sample for sample in inputs
    ):
        return None
    image_sizes = [sample["image"].shape[-2:] for sample in inputs]
    if padded_images is None:
        # Assume the smallest power-of-two stride at which the masks span every image.
        mask_height, mask_width = masks.shape[-2:]
        min_stride = max(
            max(height / mask_height, width / mask_width) for height, width in image_sizes
        )
        stride = 2 ** math.ceil(math.log2(min_stride))
        padded_height = mask_height * stride
        padded_width = mask_width * stride
    else:
        padded_height, padded_width = padded_images.shape[-2:]
    return [(height / padded_height, width / padded_width) for height, width in image_sizes]
