"""detectron2's augmentations, applied only in ways that keep the expressions valid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.data import transforms as T
from torch import Tensor

from hdc_venice.data.transforms.flips import mirror_expression

# How often `augment_samples` samples an augmentation before it gives up.
MAX_ATTEMPTS = 10
_MAX_TILT = 0.5  # The tangent of the largest rotation after which "left" and "top" still hold.

Samples = list[dict[str, Any]]


def augment_samples(samples: Samples, augmentations: Sequence[T.Augmentation]) -> Samples:
    """Apply the same random augmentation to all mapped samples of one image.

    It is sampled again if it crops a target, rotates the image too far, or flips it when an
    expression cannot be mirrored. After `MAX_ATTEMPTS`, the samples are returned unchanged.
    """
    image = samples[0]["image"]
    height, width = image.shape[1:]
    pipeline = T.AugmentationList([*augmentations, _ResizeIfNeeded(height, width)])
    for _ in range(MAX_ATTEMPTS):
        aug_input = T.AugInput(image.permute(1, 2, 0).numpy())
        transforms = pipeline(aug_input)
        is_upright, is_mirrored = _measure_orientation(transforms)
        expressions = [sample["expression"] for sample in samples]
        if is_mirrored:
            expressions = [mirror_expression(expression) for expression in expressions]
        if is_upright and None not in expressions and _are_targets_inside(samples, transforms):
            return _apply_transforms(samples, transforms, aug_input.image, expressions)
    return samples


class _ResizeIfNeeded(T.Augmentation):
    """Restores the model's input size after the other augmentations."""

    def __init__(self, height: int, width: int) -> None:
        self.size = (height, width)

    def get_transform(self, image: np.ndarray) -> T.Transform:
        if image.shape[:2] == self.size:
            return T.NoOpTransform()
        return T.ResizeTransform(*image.shape[:2], *self.size)


def _measure_orientation(transforms: T.Transform) -> tuple[bool, bool]:
    """Return whether the transformed image is upright, and whether it is mirrored."""
    origin, unit_x, unit_y = transforms.apply_coords(np.array([[0.0, 0], [1, 0], [0, 1]]))
    x_axis_dx, _ = unit_x - origin
    y_axis_dx, y_axis_dy = unit_y - origin
    return abs(y_axis_dx) < _MAX_TILT * y_axis_dy, x_axis_dx <= 0


def _are_targets_inside(samples: Samples, transforms: T.Transform) -> bool:
    """Return whether every target stays entirely inside the transformed image."""
    height, width = samples[0]["image"].shape[1:]
    union = np.any([sample["mask"].numpy() for sample in samples], axis=0)
    # A mask can be smaller than the image, so scale its indices to image coordinates.
    ys = np.flatnonzero(union.any(axis=1)) * height / len(union)
    xs = np.flatnonzero(union.any(axis=0)) * height / len(union)
    if not len(ys):
        return True
    corners = transforms.apply_box([[xs[0], ys[0], xs[-1], ys[-1]]]).reshape(2, 2)
    return bool((corners >= 0).all() and (corners <= (width, height)).all())


def _apply_transforms(
    samples: Samples, transforms: T.TransformList, image: np.ndarray, expressions: Sequence[str]
) -> Samples:
    """Return copies of `samples` with the transformed (H, W, 3) `image`, masks and expressions."""
    transform_types = [
        type(transform)
        for transform in transforms.transforms
        if not isinstance(transform, T.NoOpTransform)
    ]
    if not transform_types:
        return samples
    is_flip_only = transform_types == [T.HFlipTransform]

    def transform_mask(mask: Tensor) -> Tensor:
        if is_flip_only:
            return mask.flip(-1)
        upsampled = F.interpolate(mask[None, None].float(), image.shape[:2])[0, 0].numpy()
        transformed = torch.from_numpy(transforms.apply_segmentation(upsampled).copy())
        mode = "area" if mask.is_floating_point() else "nearest-exact"
        return F.interpolate(transformed[None, None], mask.shape, mode=mode)[0, 0].to(mask.dtype)

    first_sample = samples[0]
    shared_fields: dict[str, Any] = {"image": torch.from_numpy(image.copy()).permute(2, 0, 1)}
    if is_flip_only and "image_features" in first_sample:
        shared_fields["image_features"] = [x.flip(1) for x in first_sample["image_features"]]
    objects = first_sample.get("objects")
    if objects is not None:
        object_masks = torch.stack([transform_mask(mask) for mask in objects.masks])
        shared_fields["objects"] = objects._replace(masks=object_masks)

    augmented_samples = []
    for sample, expression in zip(samples, expressions, strict=True):
        augmented = dict(sample, expression=expression)
        augmented.pop("image_features", None)  # Cached features describe the original image.
        augmented |= shared_fields
        for key in ("mask", "ignore"):
            if key in sample:
                augmented[key] = transform_mask(sample[key])
        augmented_samples.append(augmented)
    return augmented_samples
