"""Prompting transformers' SAM and SAM 2, and using them as hosts.

A host is a model whose candidate masks the Venice re-ranker chooses among.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hdc_venice import weights
from hdc_venice.data.images import ImageLike, read_image
from hdc_venice.devices import has_fast_bfloat16, precision
from hdc_venice.venice.candidates import Candidates
from hdc_venice.venice.hosts import from_sam

Point = tuple[float, float]  # x, y
ImageEmbeddings = Tensor | list[Tensor]  # SAM has one feature map. SAM 2 has one for each level.


def run_mask_decoder(
    model: Any, image_embeddings: ImageEmbeddings, points: Tensor, boxes: Tensor | None = None
) -> Any:
    """Run a `SamModel` or `Sam2Model` on K prompts for one encoded image.

    Args:
        points: (K, 2) x and y of a foreground point for each prompt, in pixels of SAM's input.
        boxes: (K, 4) x1, y1, x2 and y2 of a box for each prompt, in the same units.

    Returns:
        The model's output, with (1, K, 3, h, w) `pred_masks` and (1, K, 3) `iou_scores`.
    """
    return model(
        image_embeddings=image_embeddings,
        input_points=points[None, :, None].to(model.device),
        input_boxes=None if boxes is None else boxes[None].to(model.device),
    )


class Sam:
    """SAM or SAM 2 as a host: each point prompt is a sample, and its three masks are candidates.

    Unlike `hosts.from_sam`, it removes SAM's padding, and gives each candidate an embedding: its
    mask token, followed by the mean image features under its mask.

    Args:
        model: a `SamModel` or `Sam2Model` from transformers. It is put into evaluation mode.
        processor: the matching `SamProcessor` or `Sam2Processor`.
        mixed_precision: whether to compute in bfloat16 on a device that has fast support for it.
    """

    def __init__(self, model: Any, processor: Any, *, mixed_precision: bool = False) -> None:
        self.model = model.eval()
        self.processor = processor
        self.mixed_precision = mixed_precision

    @property
    def fingerprint(self) -> str:
        """A hash of the model's weights, for the `host` argument of `Cache` and `build_cache`."""
        return weights.fingerprint(self.model)

    @torch.no_grad()
    def on(self, image: ImageLike) -> Callable[[Sequence[Point]], Candidates]:
        """Encode `image` once, and return a function that prompts SAM on it.

        Args:
            image: a Pillow image, an RGB uint8 array, or a path, which is read upright.

        Returns:
            A function from B points (x, y), in pixels of the image, to `Candidates` with three
            masks for each point. The masks span the whole image.
        """
        if not isinstance(image, Image.Image):
            image = read_image(image)
        inputs = self.processor(images=image, return_tensors="pt").to(self.model.device)
        with self._select_precision():
            image_embeddings = self.model.get_image_embeddings(inputs.pixel_values)
        is_multilevel = isinstance(image_embeddings, list)
        coarsest_features = image_embeddings[-1] if is_multilevel else image_embeddings
        input_size = inputs.pixel_values.shape[-1]
        if "reshaped_input_sizes" in inputs:  # SAM pads the resized image to a square.
            height, width = inputs["reshaped_input_sizes"][0].tolist()
        else:  # SAM 2 stretches it.
            height = width = input_size
        point_scale = torch.tensor([width / image.width, height / image.height])

        @torch.no_grad()
        def predict_candidates(points: Sequence[Point]) -> Candidates:
            with self._select_precision():
                input_points = torch.tensor(points) * point_scale
                outputs, mask_tokens = self._decode_with_tokens(image_embeddings, input_points)
                logits = outputs.pred_masks
                pooled_features = _pool_masked_features(coarsest_features[0], logits[0])
                mask_height = round(height * logits.shape[-1] / input_size)
                mask_width = round(width * logits.shape[-1] / input_size)
                outputs.pred_masks = logits[..., :mask_height, :mask_width]
                return from_sam(outputs, torch.cat([mask_tokens, pooled_features], 2))

        return predict_candidates

    def _select_precision(self) -> contextlib.AbstractContextManager:
        if self.mixed_precision and has_fast_bfloat16(self.model.device):
            return precision(self.model.device, torch.bfloat16)
        return contextlib.nullcontext()

    def _decode_with_tokens(
        self, image_embeddings: ImageEmbeddings, points: Tensor
    ) -> tuple[Any, Tensor]:
        """Run the mask decoder. Also return its (B, 3, C) mask tokens, which its output omits."""
        mask_tokens: list[Tensor] = []
        # Head 0 belongs to the single-mask output, which is not used.
        hooks = [
            head.register_forward_pre_hook(lambda _, inputs: mask_tokens.append(inputs[0][0]))
            for head in self.model.mask_decoder.output_hypernetworks_mlps[1:]
        ]
        try:
            outputs = run_mask_decoder(self.model, image_embeddings, points)
        finally:
            for hook in hooks:
                hook.remove()
        return outputs, torch.stack(mask_tokens, 1)


def _pool_masked_features(features: Tensor, logits: Tensor) -> Tensor:
    """Average (C, h, w) `features` under each mask of (B, N, H, W) `logits`. Returns (B, N, C)."""
    coverage = F.adaptive_avg_pool2d(logits.sigmoid(), (features.shape[1], features.shape[2]))
    return F.normalize(coverage.flatten(2), p=1, dim=2) @ features.flatten(1).T
