"""Collating a mapper's dictionaries into the tensors that the network and its criterion take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hdc_venice.data.images import resize_image
from hdc_venice.data.record import UNCATEGORIZED, Size
from hdc_venice.hdc.losses.criteria import Targets
from hdc_venice.hdc.losses.object_losses import InstanceTargets
from hdc_venice.hdc.network import CachedFeatures
from hdc_venice.utils.errors import InputError

Inputs = Sequence[dict[str, Any]]  # docs/plugging-in.md lists the keys.


class CollatedBatch(NamedTuple):
    """A batch of B expressions on I images."""

    images: Tensor  # (I, 3, H, W) uint8 RGB
    token_ids: Tensor  # (B, T)
    attention_mask: Tensor  # (B, T) bool, False on padding
    # (B) each expression's index into `images`. None if each image has B / I consecutive
    # expressions.
    image_indices: Tensor | None
    cached_features: CachedFeatures
    truth: Targets | None  # None in evaluation mode.
    expressions: Sequence[str] = ()  # (B) the raw text, for a model that parses it

    def group_samples(self) -> list[list[int]]:
        """Return the indices of each image's expressions."""
        image_indices = self.image_indices
        if image_indices is None:
            repeats = len(self.expressions) // len(self.images)
            image_indices = torch.arange(len(self.images)).repeat_interleave(repeats)
        return [
            (image_indices == index).nonzero().flatten().tolist()
            for index in range(len(self.images))
        ]


class ImageGroups(NamedTuple):
    sample_indices: list[int]  # For each of the I distinct images, a sample that has it.
    image_indices: Tensor  # (B) each sample's index among the distinct images


def to_input_tensor(image: Image.Image, size: Size, *, exact: bool = True) -> Tensor:
    """Resize `image` to a (3, H, W) uint8 RGB tensor.

    Args:
        exact: use Pillow's bilinear filter. torch's implementation of it is nearly three times as
            fast, and differs by about one gray level.
    """
    if exact:
        return torch.from_numpy(resize_image(image, size)).permute(2, 0, 1)
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, size, mode="bilinear", antialias=True)[0]


def stack_images(images: Sequence[Tensor]) -> Tensor:
    """(3, H, W) -> (I, 3, H, W). Keeps the channels-last memory layout, so this is a plain copy."""
    return torch.stack([image.movedim(0, -1) for image in images]).movedim(-1, 1)


def get_expressions(inputs: Inputs) -> list[str]:
    if not all("expression" in sample for sample in inputs):
        raise InputError(
            "HDC needs an `expression` with each image, which `DefaultPredictor` cannot pass. "
            "Use `hdc_venice.Predictor`, or `ReferringMapper` in a data loader"
        )
    return [sample["expression"] for sample in inputs]


def group_by_image(images: Sequence[Tensor]) -> ImageGroups:
    """Group B samples by the identity of their image tensors, in order of first occurrence."""
    sample_index_by_id = {id(image): index for index, image in enumerate(images)}
    image_index_by_id = {image_id: index for index, image_id in enumerate(sample_index_by_id)}
    return ImageGroups(
        sample_indices=list(sample_index_by_id.values()),
        image_indices=torch.tensor([image_index_by_id[id(image)] for image in images]),
    )


def collate_cached_features(inputs: Inputs, token_count: int) -> CachedFeatures:
    """Stack the frozen encoders' features that the loader read from its caches.

    Args:
        token_count: T, to which the token features are padded.
    """
    groups = group_by_image([sample["image"] for sample in inputs])
    maps_per_image = [inputs[index].get("image_features", ()) for index in groups.sample_indices]
    # If any image has no cached maps, `zip` yields nothing, and the encoder runs on all images.
    maps = [torch.stack(level) for level in zip(*maps_per_image, strict=False)]
    if "text_features" not in inputs[0]:
        return CachedFeatures(maps)
    # Row 0 holds the sentence embedding, and the other rows hold the token features.
    rows = pad_sequence([sample["text_features"] for sample in inputs], batch_first=True)
    sentence_features = rows[:, 0]
    token_features = rows[:, 1:]
    token_features = F.pad(token_features, (0, 0, 0, token_count - token_features.shape[1]))
    return CachedFeatures(maps, (token_features, sentence_features))


def collate_targets(
    inputs: Inputs, count_categories: Sequence[str], object_categories: Sequence[str] | None
) -> Targets:
    """Stack the targets of a training batch.

    Args:
        count_categories: the categories of the count head.
        object_categories: those of `Targets.objects`, or None to omit that field.
    """
    is_box = torch.tensor([sample.get("is_box", False) for sample in inputs])
    has_boxes = bool(is_box.any())
    objects = None
    if object_categories is not None:
        objects = _collate_instance_targets(inputs, object_categories)
        has_boxes = has_boxes or bool(objects.is_box.any())
    ignored = None
    if any("ignore" in sample for sample in inputs):
        empty_mask = torch.zeros_like(inputs[0]["mask"], dtype=torch.bool)
        ignored = torch.stack([sample.get("ignore", empty_mask) for sample in inputs])
    counts = [_count_targets(sample["categories"], count_categories) for sample in inputs]
    return Targets(
        masks=torch.stack([sample["mask"] for sample in inputs]),
        counts=torch.tensor(counts),
        no_target=torch.tensor([not sample["categories"] for sample in inputs]),
        is_box=is_box if has_boxes else None,
        objects=objects,
        ignored=ignored,
    )


def _count_targets(target_names: Sequence[str], count_categories: Sequence[str]) -> list[float]:
    if count_categories == (UNCATEGORIZED,):
        return [float(len(target_names))]
    return [float(target_names.count(category)) for category in count_categories]


def _collate_instance_targets(inputs: Inputs, categories: Sequence[str]) -> InstanceTargets:
    groups = group_by_image([sample["image"] for sample in inputs])
    objects_per_image = [inputs[index]["objects"] for index in groups.sample_indices]
    class_id_by_name = {name: class_id for class_id, name in enumerate(categories)}
    class_ids = [
        torch.tensor([class_id_by_name.get(name, 0) for name in objects.categories])
        for objects in objects_per_image
    ]
    return InstanceTargets(
        masks=pad_sequence([objects.masks for objects in objects_per_image], batch_first=True),
        is_box=pad_sequence([objects.is_box for objects in objects_per_image], batch_first=True),
        classes=pad_sequence(class_ids, batch_first=True),
        image_indices=groups.image_indices,
        is_referred=pad_sequence([sample["meant"] for sample in inputs], batch_first=True),
    )
