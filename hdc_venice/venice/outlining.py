"""Refining the outlines of a host's objects with SAM 2, prompted by a box and a point each.

The host is the segmentation model that found the objects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hdc_venice.data.images import resize_image
from hdc_venice.venice.candidates import Candidates, compute_mask_ious
from hdc_venice.venice.objects import FoundObjects, from_objects
from hdc_venice.venice.sam import Point, run_mask_decoder

# Prompts and masks have the coordinates of SAM as published, at any size of the encoder's input.
SAM_PROMPT_SIZE = 1024
SAM_MASK_SIZE = 256
SAM_INPUT_SIZE = 512  # Takes a quarter of the time of 1024, and loses under 1 point of mIoU.
SAM_PIXEL_MEAN = (0.485, 0.456, 0.406)
SAM_PIXEL_STD = (0.229, 0.224, 0.225)
OUTLINE_NAMES = ("the host's own outline", "SAM's outline 1", "SAM's outline 2", "SAM's outline 3")
# A box prompt excludes rows and columns whose pixel count is below this fraction of the maximum.
MIN_PROFILE_FRACTION = 0.05
# The size of the box filter that smooths a mask's logits before their peak is located.
PEAK_KERNEL_SIZE = 13
BLEND_TEMPERATURE = 0.1  # The temperature of the softmax that weights SAM's three masks.
# The weight of the host's mask in the blend. It is too small to blur an edge at which SAM is
# confident.
HOST_BLEND_WEIGHT = 0.2
# The host's weight in `outline_instances`. It is higher because the mask may be background, such as
# a wall, on which SAM is less confident.
INSTANCE_BLEND_WEIGHT = 0.3
INTERIOR_MARGIN = 10  # In mask pixels. SAM removes nothing that is deeper inside an instance.


class SamPrompt(NamedTuple):
    """A prompt, with coordinates from 0 to `SAM_PROMPT_SIZE`."""

    point: Point
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2


class SamMasks(NamedTuple):
    """SAM's three masks for each of K prompts."""

    logits: Tensor  # (K, 3, SAM_MASK_SIZE, SAM_MASK_SIZE)
    predicted_ious: Tensor  # (K, 3)


class OutlinedMask(NamedTuple):
    logits: Tensor  # (SAM_MASK_SIZE, SAM_MASK_SIZE)
    instances: Tensor  # (K, SAM_MASK_SIZE, SAM_MASK_SIZE) bool


class _EncodedImage(NamedTuple):
    pixels: np.ndarray
    embeddings: list[Tensor]
    masks_by_prompt: dict[SamPrompt, SamMasks]


class Outliner:
    """Outlines objects with transformers' `Sam2Model`, and caches the results for the last image.

    Threads need no lock, because each cache entry is set by a single assignment.

    Args:
        input_size: the image size that `sam` is configured for.
    """

    def __init__(self, sam: Any, input_size: int) -> None:
        self.sam = sam.eval()
        self.input_size = input_size
        self._last_image: _EncodedImage | None = None

    def __call__(self, image: Image.Image, objects: FoundObjects) -> Candidates:
        """Return the candidates of `from_objects` with refined masks, and the `OUTLINE_NAMES`.

        All samples of `objects` must be about `image`, and have the same object masks.
        """
        is_needed = objects.chosen.scatter(1, objects.likeliest, True)
        batch_size, num_objects = is_needed.shape
        needed_indices = is_needed.any(0).nonzero()[:, 0]
        host_logits = resize_to_sam_mask(objects.masks[0, needed_indices])
        sam_masks = self.predict_masks(image, [build_prompt(logits) for logits in host_logits])
        refined_logits, host_ious = blend_masks(host_logits, sam_masks)
        variants = torch.cat([refined_logits[:, None], host_logits[:, None], sam_masks.logits], 1)
        unions = torch.stack(
            [variants[is_selected].amax(0) for is_selected in objects.chosen[:, needed_indices]]
        )
        refined_union, *outline_unions = unions.unbind(1)

        def scatter_to_objects(values: Tensor) -> Tensor:
            """(K, ...) -> (B, Q, ...). The other objects get zeros, which no candidate reads."""
            zeros = values.new_zeros(num_objects, *values.shape[1:])
            return zeros.index_copy(0, needed_indices, values).expand(batch_size, *zeros.shape)

        sam_features = scatter_to_objects(torch.cat([sam_masks.predicted_ious, host_ious], 1))
        refined_objects = objects._replace(
            answer=refined_union,
            masks=scatter_to_objects(refined_logits),
            traits=torch.cat([objects.traits, sam_features], 2),
        )
        return from_objects(refined_objects, dict(zip(OUTLINE_NAMES, outline_unions, strict=True)))

    def outline_instances(
        self, image: Image.Image, logits: Tensor, instances: Tensor
    ) -> OutlinedMask:
        """Refine the edges of a mask that may be a thing, a part or background.

        SAM often covers only a section of a wall or a road, so the mask's interior is kept. So are
        its fragments that belong to no instance, such as sky between branches.

        Args:
            logits: (H, W) the mask, with H = W.
            instances: (K, H, W) bool, its instances. K is at least 1.
        """
        host_logits = resize_to_sam_mask(torch.where(instances, logits, -logits.abs()))
        sam_masks = self.predict_masks(image, [build_prompt(x) for x in host_logits])
        refined_logits, _ = blend_masks(host_logits, sam_masks, INSTANCE_BLEND_WEIGHT)
        refined_union = refined_logits.amax(0)
        host_union = resize_to_sam_mask(logits[None]).squeeze(0)
        is_fragment = (host_union > 0) & (host_logits.amax(0) <= 0)
        is_kept = _erode_mask(host_union > 0, INTERIOR_MARGIN) | is_fragment
        return OutlinedMask(
            logits=torch.where(is_kept, refined_union.maximum(host_union), refined_union),
            instances=(refined_logits > 0) | (is_kept & (host_logits > 0)),
        )

    def predict_masks(self, image: Image.Image, prompts: Sequence[SamPrompt]) -> SamMasks:
        """Run SAM on `prompts`. Those that were already run on this image come from the cache."""
        encoded_image = self._encode_image(image)
        cached_masks = encoded_image.masks_by_prompt
        for prompt in set(prompts).difference(cached_masks):
            cached_masks[prompt] = self._decode_prompt(encoded_image.embeddings, prompt)
        return SamMasks(
            torch.cat([cached_masks[prompt].logits for prompt in prompts]),
            torch.cat([cached_masks[prompt].predicted_ious for prompt in prompts]),
        )

    def _encode_image(self, image: Image.Image) -> _EncodedImage:
        """Run SAM's image encoder, unless `image` has the pixels of the last one."""
        pixels = resize_image(image, (self.input_size, self.input_size))
        encoded_image = self._last_image
        if encoded_image is None or not np.array_equal(encoded_image.pixels, pixels):
            centered = torch.from_numpy(pixels) / 255 - torch.tensor(SAM_PIXEL_MEAN)
            inputs = (centered / torch.tensor(SAM_PIXEL_STD))[None].permute(0, 3, 1, 2)
            embeddings = self.sam.get_image_embeddings(inputs.to(self.sam.device))
            encoded_image = _EncodedImage(pixels, embeddings, {})
            self._last_image = encoded_image
        return encoded_image

    def _decode_prompt(self, image_embeddings: list[Tensor], prompt: SamPrompt) -> SamMasks:
        scale = self.input_size / SAM_PROMPT_SIZE
        points = scale * torch.tensor([prompt.point])
        boxes = None if prompt.box is None else scale * torch.tensor([prompt.box])
        outputs = run_mask_decoder(self.sam, image_embeddings, points, boxes)
        logits = resize_to_sam_mask(outputs.pred_masks.flatten(0, 2))
        return SamMasks(logits[None], outputs.iou_scores[0].float())


def resize_to_sam_mask(logits: Tensor) -> Tensor:
    """(K, H, W) -> (K, SAM_MASK_SIZE, SAM_MASK_SIZE) float32."""
    return F.interpolate(logits[None].float(), SAM_MASK_SIZE, mode="bilinear").squeeze(0)


def _erode_mask(mask: Tensor, radius: int) -> Tensor:
    """Erode (H, W) bool `mask` by a square. The image's border is not an edge."""
    kernel = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    return torch.from_numpy(cv2.erode(mask.byte().cpu().numpy(), kernel)).to(mask)


def build_prompt(logits: Tensor) -> SamPrompt:
    """Return the peak and the bounding box of a mask, given as square (H, W) `logits`."""
    mask = logits > 0
    left, right = _find_extent(mask.sum(0))
    top, bottom = _find_extent(mask.sum(1))
    scale = SAM_PROMPT_SIZE / len(logits)
    box = (scale * left, scale * top, scale * right, scale * bottom)
    return SamPrompt(find_peak_point(logits), box)


def _find_extent(pixel_counts: Tensor) -> tuple[int, int]:
    """Return the start and the exclusive end of a mask along one axis."""
    indices = (pixel_counts >= MIN_PROFILE_FRACTION * pixel_counts.max()).nonzero()[:, 0]
    return int(indices[0]), int(indices[-1]) + 1


def find_peak_point(logits: Tensor) -> Point:
    """Return the maximum of square (H, W) `logits`, as the point of a `SamPrompt`."""
    # Smooth first, because logits are nearly constant wherever a model is confident.
    smoothed = F.avg_pool2d(logits[None], PEAK_KERNEL_SIZE, stride=1, padding=PEAK_KERNEL_SIZE // 2)
    y, x = divmod(int(smoothed.argmax()), logits.shape[1])
    scale = SAM_PROMPT_SIZE / len(logits)
    return scale * (x + 0.5), scale * (y + 0.5)


def blend_masks(
    host_logits: Tensor, sam_masks: SamMasks, host_weight: float = HOST_BLEND_WEIGHT
) -> tuple[Tensor, Tensor]:
    """Average SAM's masks, weighted by their IoU with the host's mask and their predicted IoU.

    Args:
        host_logits: (K, H, W) the host's masks, which get the weight `host_weight`.

    Returns:
        The (K, H, W) blended logits, and the (K, 3) IoUs between SAM's masks and the host's.
    """
    host_ious = compute_mask_ious(host_logits[:, None], sam_masks.logits)
    weights = ((host_ious + sam_masks.predicted_ious / 2) / BLEND_TEMPERATURE).softmax(1)
    sam_probabilities = (weights[..., None, None] * sam_masks.logits.sigmoid()).sum(1)
    probabilities = sam_probabilities.lerp(host_logits.sigmoid(), host_weight)
    return probabilities.logit(1e-4), host_ious
