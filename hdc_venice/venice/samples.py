"""Labeled samples, on which Venice is fitted: the features of candidates, and their true IoUs.

Venice re-ranks the N candidate masks of a host model, whose own prediction is the default.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdc_venice.utils.errors import InputError
from hdc_venice.utils.hashing import digest_to_key, hash_chunks, hash_file
from hdc_venice.venice.candidates import Array, Candidates, resize_and_binarize
from hdc_venice.venice.features import Features, compute_features

THUMBNAIL_SIZE = 48
CAPTION_BYTES = 120

ImageId = int | str | Path


class Samples(NamedTuple):
    """A batch of B labeled samples on the CPU, as `label` returns it and a `Cache` stores it.

    Attributes:
        values: (B, N, D + 680) float16 features of each candidate.
        no_target: (B, N) True on a candidate that means "nothing matches the expression".
        valid: (B, N) False on padding.
        default: (B) the index of the host's own prediction.
        ious: (B, N) each candidate's IoU with the ground truth.
        images: (B) int64 keys, equal for all samples of one image.
        thumbnails: (B, N + 1, bytes) bit-packed masks of each candidate, then the ground truth.
        captions: (B, `CAPTION_BYTES`) UTF-8 text, padded with zeros.
    """

    # Cache shards store the fields by name.
    values: Tensor
    no_target: Tensor
    valid: Tensor
    default: Tensor
    ious: Tensor
    images: Tensor
    thumbnails: Tensor
    captions: Tensor

    @property
    def num_samples(self) -> int:
        return len(self.default)

    @property
    def features(self) -> Features:
        return Features(self.values, self.no_target, self.valid, self.default)


@torch.no_grad()
def label(
    candidates: Candidates,
    gt_masks: Iterable[Array],
    images: Iterable[ImageId],
    *,
    no_target: Array | None = None,
    captions: Sequence[str] | None = None,
) -> Samples:
    """Compute the features of B samples' candidates, and their IoUs with the ground truth.

    Args:
        candidates: the host's candidates.
        gt_masks: B masks (H, W) of any size, which cover the same image region as the candidates.
        images: an identifier of each sample's image: an integer, a name, or a `pathlib.Path`, whose
            file content is hashed. The samples of one image are always held out together.
        no_target: (B) True where the expression refers to nothing. By default, where the mask is
            empty.
        captions: B texts for error messages and the galleries of `venice analyze`.

    Returns:
        A batch for `Cache` or `build_cache`.

    Raises:
        InputError: if the lengths differ, a feature is not finite, or a default is not valid.
    """
    device = candidates.logits.device
    image_ids = list(images)
    masks = [torch.as_tensor(mask, device=device).bool() for mask in gt_masks]
    if {mask.dim() for mask in masks} != {2} or not len(masks) == len(image_ids) == len(candidates):
        raise InputError(
            f"each of the {len(candidates)} samples needs one ground-truth mask of shape (H, W) "
            f"and one image, got {len(masks)} masks and {len(image_ids)} images"
        )
    if no_target is None:
        no_target = ~torch.stack([mask.any() for mask in masks])
    gt_no_target = torch.as_tensor(no_target, device=device).bool()
    captions = captions or [f"image {image_id}" for image_id in image_ids]
    features = compute_features(candidates)
    values = features.values.half()
    _reject_samples(
        ~values.isfinite().all((1, 2)),
        captions,
        "the host's logits, scores or embeddings contain NaN or overflow float16",
    )
    _reject_samples(
        ~(features.valid & features.is_default).any(1),
        captions,
        "the host's default is not a valid candidate",
    )
    encoded_captions = np.array([caption.encode() for caption in captions], f"S{CAPTION_BYTES}")
    return Samples(
        values=values.cpu(),
        no_target=features.no_target.cpu(),
        valid=features.valid.cpu(),
        default=features.default.cpu(),
        ious=candidates.compute_ious(masks, gt_no_target).cpu(),
        images=compute_image_keys(image_ids),
        thumbnails=_pack_thumbnails(candidates.logits, masks),
        captions=torch.from_numpy(encoded_captions[:, None].view(np.uint8)),
    )


def _reject_samples(is_invalid: Tensor, captions: Sequence[str], message: str) -> None:
    if is_invalid.any():
        raise InputError(f"{captions[int(is_invalid.nonzero()[0])]}: {message}")


def _pack_thumbnails(logits: Tensor, gt_masks: Sequence[Tensor]) -> Tensor:
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    gt_thumbnails = torch.cat(
        [resize_and_binarize(mask[None, None].float() - 0.5, size) for mask in gt_masks]
    )
    thumbnails = torch.cat([resize_and_binarize(logits, size), gt_thumbnails], 1).flatten(2)
    return torch.from_numpy(np.packbits(thumbnails.cpu().numpy(), axis=2))


def compute_image_keys(image_ids: Iterable[ImageId]) -> Tensor:
    """Return int64 keys: integers unchanged, and 63-bit hashes of names and of file contents."""
    return torch.tensor([_compute_image_key(image_id) for image_id in image_ids], device="cpu")


def _compute_image_key(image_id: ImageId) -> int:
    if isinstance(image_id, Path):
        return digest_to_key(hash_file(image_id))
    if isinstance(image_id, str):
        return digest_to_key(hash_chunks([image_id]))
    return int(image_id)
