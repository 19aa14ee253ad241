"""Checking a pretrained encoder with one forward pass before training.

transformers has no list of the architectures that would work.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from hdc_venice.hdc.encoders.text import TextEncoder
from hdc_venice.hdc.encoders.vision import VIT_STRIDE, VisionEncoder
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.seeding import fork_torch_rng

logger = logging.getLogger(__name__)

TEXT_REQUIREMENT = (
    "MODEL.HDC.TEXT.ENCODER must give a feature for each token from token ids alone, as BERT, "
    "RoBERTa, T5, GPT-2 and the text towers of CLIP, SigLIP, BLIP and OWLv2 do"
)
VISION_REQUIREMENT = (
    "MODEL.HDC.VISION.ENCODER must be a ViT that keeps all patches and accepts any image size, "
    "such as DINOv2 and the vision towers of CLIP, SigLIP, BLIP and OWLv2, or a transformers "
    "backbone with stages at strides 4, 8, 16 and 32, such as ResNet, ConvNeXt and Swin"
)
STAGE_STRIDES = (4, 8, 16, 32)
# The text probe encodes this many tokens, with and without this much padding. Features that differ
# by more than the tolerance show that the encoder reads the padding.
_PROBE_TOKEN_COUNT = 4
_PROBE_PADDING = 2
_PADDING_TOLERANCE = 1e-2


@contextmanager
def reject_unsupported(name: str, requirement: str) -> Iterator[None]:
    """Turn any failure of the encoder `name` into an `InputError` that states `requirement`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each architecture raises its own types.
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{name}: is not a supported encoder ({type(error).__name__}: {cause}). {requirement}"
        ) from error


@contextmanager
def _run_without_side_effects(encoder: torch.nn.Module) -> Iterator[None]:
    """Use evaluation mode, and keep the random state that the other layers are initialized from."""
    with torch.no_grad(), fork_torch_rng(torch.device("cpu"), 0):
        encoder.eval()
        yield
        encoder.train()


def probe_text_encoder(encoder: TextEncoder) -> None:
    """Raise if `encoder` gives no feature for each token. Warn if it reads the padding."""
    token_ids = torch.arange(_PROBE_TOKEN_COUNT, 2 * _PROBE_TOKEN_COUNT)[None]
    padded_ids = torch.nn.functional.pad(token_ids, (0, _PROBE_PADDING))
    with _run_without_side_effects(encoder):
        words = encoder(token_ids, token_ids > 0).words
        padded_words = encoder(padded_ids, padded_ids > 0).words
    _require_shapes([words], [(1, _PROBE_TOKEN_COUNT, encoder.output_dim)])
    if not words.allclose(padded_words[:, :_PROBE_TOKEN_COUNT], atol=_PADDING_TOLERANCE):
        logger.warning(
            f"The {encoder.bert.config.model_type} text encoder reads padding, so a prediction "
            "depends on the other expressions of its batch. MODEL.HDC.TEXT.MAX_TOKENS prevents "
            "that, by padding all to one length."
        )


def probe_vision_encoder(encoder: VisionEncoder, input_size: tuple[int, int]) -> None:
    """Raise if `encoder` does not give the expected maps for an image of `input_size`."""
    height, width = input_size
    with _run_without_side_effects(encoder):
        feature_maps = encoder(torch.zeros(1, 3, height, width))
    strides = (VIT_STRIDE,) if encoder.is_plain_vit else STAGE_STRIDES
    expected_shapes = [
        (1, height // stride, width // stride, channels)
        for stride, channels in zip(strides, encoder.stage_channels, strict=True)
    ]
    _require_shapes(feature_maps, expected_shapes)


def _require_shapes(
    tensors: list[torch.Tensor], expected_shapes: Sequence[tuple[int, ...]]
) -> None:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if shapes != list(expected_shapes):
        raise ValueError(f"expected outputs of shapes {expected_shapes}, got {shapes}")
