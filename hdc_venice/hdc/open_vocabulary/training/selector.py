"""Fitting the `SourceSelector` on images that the prototypes and the dense head did not see.

The selector chooses among the object proposals' mask, the dense head's mask and no target.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.devices import precision
from hdc_venice.hdc.open_vocabulary.decoding import build_alternatives
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyNetwork
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.selector import MaskSource, SelectorLogits, SourceSelector
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    RecordsByImage,
    compute_soft_iou,
)
from hdc_venice.utils.progress import show_progress

CORRECT_IOU = 0.5
MIN_FEATURE_STD = 0.3  # Keeps rare flags from being amplified.
NUM_STEPS = 200
LR = 0.02
WEIGHT_DECAY = 1.5e-3


class SelectorSamples(NamedTuple):
    features: Tensor  # (B, F) in the order of `SelectorFeatures`
    ious: Tensor  # (B, 2) of each `MaskSource`
    no_target: Tensor  # (B, 1) 0 or 1


@torch.no_grad()
def collect_samples(
    network: OpenVocabularyNetwork, cache: EncoderOutputCache, records_by_image: RecordsByImage
) -> SelectorSamples:
    """Measure both candidate masks of each record whose expression is one noun phrase."""
    features = []
    ious = []
    no_target = []
    for image, records in show_progress(records_by_image.items(), "Measuring candidates"):
        with precision(network.base.device, cache.dtype):
            queries = ImageQueries(network, network.encode_image(cache.get_outputs(image)))
        parsed = [parse_expression(record.expression) for record in records]
        queries.prefetch_clauses(clauses[0] for clauses in parsed if len(clauses) == 1)
        targets = cache.draw_targets(records)
        for record, clauses, target in zip(records, parsed, targets, strict=True):
            if len(clauses) == 1:
                alternatives = build_alternatives(queries, *clauses)
                masks = torch.stack([alternatives.candidates[x].logits > 0 for x in MaskSource])
                features.append(alternatives.features.to_tensor().cpu())
                ious.append(compute_soft_iou(masks, target[None]))
                no_target.append([float(not record.targets)])
    return SelectorSamples(torch.stack(features), torch.stack(ious), torch.tensor(no_target))


def fit_selector(sample_sets: Iterable[SelectorSamples]) -> SourceSelector:
    samples = SelectorSamples(*map(torch.cat, zip(*sample_sets, strict=True)))
    targets = SelectorLogits(
        iou=samples.ious,
        correctness=(samples.ious >= CORRECT_IOU).float(),
        no_target=samples.no_target,
    )
    torch.manual_seed(0)
    selector = SourceSelector()
    selector.mean.copy_(samples.features.mean(0))
    selector.std.copy_(samples.features.std(0).clamp(min=MIN_FEATURE_STD))
    optimizer = torch.optim.Adam(selector.parameters(), LR, weight_decay=WEIGHT_DECAY)
    for _ in range(NUM_STEPS):
        optimizer.zero_grad()
        logits = torch.cat(selector(samples.features), 1)
        F.binary_cross_entropy_with_logits(logits, torch.cat(targets, 1)).backward()
        optimizer.step()
    return selector.eval()
