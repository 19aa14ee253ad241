"""Connected components of mask tensors: through OpenCV, and in plain torch for export."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.utils.components import label_mask_components


def connected_components(masks: Tensor) -> Tensor:
    """Label the 8-connected components of a batch of masks.

    Args:
        masks: (B, H, W) bool.

    Returns:
        (B, H, W) int64: 0 on the background, and a label from 1 to H W on each component. Labels
        need not be consecutive.
    """
    if torch.compiler.is_exporting():
        return connected_components_reference(masks)
    labels = [label_mask_components(mask) for mask in masks.cpu().byte().numpy()]
    return torch.from_numpy(np.stack(labels)).to(masks.device, torch.int64)


def connected_components_reference(masks: Tensor) -> Tensor:
    """Compute `connected_components` with a fixed number of standard operators, by union-find.

    In each round, every set merges into its neighbor with the highest label, so two rounds at
    least halve the number of sets. Pointer jumping then points each pixel at the root of its set.
    """
    _, height, width = masks.shape
    num_bits = (height * width).bit_length()
    # Index 0 stands for the background, and index i + 1 for pixel i.
    is_foreground = F.pad(masks.flatten(1).long(), (1, 0))
    parents = is_foreground * torch.arange(height * width + 1, device=masks.device)
    for _ in range(2 * num_bits):
        labels = parents[:, 1:]
        label_maps = labels.reshape(-1, 1, height, width).float()
        neighbor_labels = F.max_pool2d(label_maps, 3, stride=1, padding=1).flatten(1)
        parents = parents.scatter_reduce(1, labels, neighbor_labels.long() * (labels > 0), "amax")
        for _ in range(num_bits):
            parents = parents.gather(1, parents)
    return parents[:, 1:].reshape(-1, height, width)
