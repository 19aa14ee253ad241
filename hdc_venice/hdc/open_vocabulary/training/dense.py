"""Training the `DenseMaskHead` on precomputed evidence maps.

The evidence maps compare a name with each cell of an image, directly and through prototypes. A
prototype is the mean feature of one training name's masks.
"""

import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.data import Record
from hdc_venice.devices import precision
from hdc_venice.hdc.open_vocabulary.dense_head import DenseMaskHead, DenseMasks
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    RecordsByImage,
    compute_soft_iou,
    get_name,
)
from hdc_venice.hdc.open_vocabulary.training.prototypes import FittedPrototypes
from hdc_venice.utils.progress import show_progress
from hdc_venice.utils.schedule import compute_lr_factor

PARAPHRASES = ("the {}", "a photo of a {}.", "some {} in the picture")
# The probabilities of a name as it is, with its prototype hidden, and paraphrased. Without hiding,
# the head relies on prototypes, which unseen names lack.
VARIANT_PROBABILITIES = (0.35, 0.45, 0.2)
IMAGES_PER_STEP = 2
LOSS_SCALE = 1 / 16  # A step has about 16 records.
PRESENCE_LOSS_WEIGHT = 0.5
PIXEL_LOSS_WEIGHT = 2.0
QUALITY_LOSS_WEIGHT = 0.3
MUON_LR = 8e-3
MUON_WEIGHT_DECAY = 0.02
ADAMW_LR = 6e-3
KEYS_LR = 1e-3
WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 2.0


class _TrainingImage(NamedTuple):
    path: str
    evidence: Tensor  # (3, T, NUM_EVIDENCE_CHANNELS, P) float16, for each variant
    targets: Tensor  # (T, H, W) float16


def train_dense_head(
    cache: EncoderOutputCache,
    prototypes: FittedPrototypes,
    records_by_image: RecordsByImage,
    num_steps: int,
) -> DenseMaskHead:
    rng = random.Random(0)
    images = [
        _prepare_image(cache, prototypes, records, rng.choice(PARAPHRASES))
        for records in show_progress(records_by_image.values(), "Computing evidence")
    ]
    torch.manual_seed(0)
    head = DenseMaskHead(encoder_channels=prototypes.extractor.encoder_channels)
    optimizers = _build_optimizers(head)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_lr_factor(step, num_steps, WARMUP_STEPS)
        )
        for optimizer in optimizers
    ]
    shuffled_images = _iterate_shuffled(images, rng)
    for _ in show_progress(range(num_steps), "Training the dense head"):
        for _ in range(IMAGES_PER_STEP):
            image = next(shuffled_images)
            record_indices = list(range(len(image.targets)))
            variants = rng.choices(
                range(len(VARIANT_PROBABILITIES)), VARIANT_PROBABILITIES, k=len(record_indices)
            )
            outputs = cache.get_outputs(image.path)
            with precision(cache.base.device, cache.dtype):
                guidance = head.encode_image(outputs.encoder_map, outputs.pixels)
                masks = head(guidance, image.evidence[variants, record_indices].float())
            (LOSS_SCALE * compute_dense_loss(masks, image.targets.float())).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), MAX_GRADIENT_NORM)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        head.zero_grad()
    return head.eval()


@torch.no_grad()
def _prepare_image(
    cache: EncoderOutputCache, prototypes: FittedPrototypes, records: list[Record], template: str
) -> _TrainingImage:
    path = records[0].image
    # Subtract this image's terms from the prototypes, as they contain no test image either.
    extractor = copy.deepcopy(prototypes.extractor)
    for index, contribution in prototypes.contributions.get(path, {}).items():
        extractor.prototypes[index] -= contribution
    outputs = cache.get_outputs(path)
    with precision(cache.base.device, cache.dtype):
        cells = extractor.encode_image(outputs.patches, outputs.encoder_map)
    names = [get_name(record) for record in records]
    embeddings = cache.encoder.embed_texts([*names, *names, *map(template.format, names)])
    is_hidden = prototypes.find_prototypes(names)
    none_hidden = torch.zeros_like(is_hidden)
    evidence = extractor(cells, embeddings, torch.cat([none_hidden, is_hidden, none_hidden]))
    evidence = evidence.half().unflatten(0, (len(VARIANT_PROBABILITIES), -1))
    return _TrainingImage(path, evidence, cache.draw_targets(records).half())


def _build_optimizers(head: DenseMaskHead) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, and AdamW for the other parameters."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in head.parameters():
        if parameter is not head.keys.weight:
            is_hidden_matrix = parameter.ndim == 2 and min(parameter.shape) > 2
            (matrices if is_hidden_matrix else others).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": others},
        {"params": [head.keys.weight], "lr": KEYS_LR},
    ]
    return [
        torch.optim.Muon(matrices, MUON_LR, MUON_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, ADAMW_LR, fused=True),
    ]


def _iterate_shuffled[Item](items: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    while True:
        yield from rng.sample(items, len(items))


def compute_dense_loss(masks: DenseMasks, targets: Tensor) -> Tensor:
    """Sum over the records. A record without a target trains only the presence logit."""
    is_present = targets.amax((1, 2)) > 0
    presence_loss = F.binary_cross_entropy_with_logits(
        masks.presence, is_present.float(), reduction="sum"
    )
    logits = masks.logits[is_present].float()
    targets = targets[is_present]
    iou_loss = (1 - compute_soft_iou(logits.sigmoid(), targets, smoothing=1)).sum()
    pixel_losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    quality_loss = F.binary_cross_entropy_with_logits(
        masks.quality[is_present], compute_soft_iou(logits > 0, targets), reduction="sum"
    )
    return (
        iou_loss
        + PIXEL_LOSS_WEIGHT * pixel_losses.mean((1, 2)).sum()
        + PRESENCE_LOSS_WEIGHT * presence_loss
        + QUALITY_LOSS_WEIGHT * quality_loss
    )
