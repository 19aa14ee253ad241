"""A decoder block of your own, with its own config keys and its own loss.

hdc-venice train --import examples/boundary_decoder.py \
    --config-file examples/boundary_decoder.yaml DATASETS.TRAIN train.jsonl DATASETS.TEST test.jsonl

The block refines the finest feature map, and the loss teaches it where the targets' boundaries are.
It shows how to extend the model, and is not known to improve it.
"""

import torch.nn.functional as F
from torch import nn

from hdc_venice.modeling import (
    LOSS_REGISTRY,
    SEMANTIC_DECODER_REGISTRY,
    SemanticDecoder,
    record_features,
    register_config_key,
)

register_config_key("MODEL.BOUNDARY.CHANNELS", 32)
register_config_key("MODEL.BOUNDARY.LOSS_WEIGHT", 1.0, role="fixed")


@SEMANTIC_DECODER_REGISTRY.register()
class BoundaryDecoder(SemanticDecoder):
    """HDC's semantic decoder, with a residual convolution block before its finest level."""

    def __init__(self, *, channels, hidden_dim, **arguments):
        super().__init__(hidden_dim=hidden_dim, **arguments)
        self.block = nn.Sequential(nn.Conv2d(hidden_dim, channels, 3, padding=1), nn.GELU())
        self.to_boundary = nn.Conv2d(channels, 1, 1)
        self.to_residual = nn.Conv2d(channels, hidden_dim, 1)
        # The block starts as the identity, so it can also be added to a trained model.
        nn.init.zeros_(self.to_residual.weight)
        nn.init.zeros_(self.to_residual.bias)

    @classmethod
    def from_config(cls, cfg):
        return {"channels": cfg.MODEL.BOUNDARY.CHANNELS}

    def forward(self, queries, features):
        """`features` has a (B, H, W, C) map for each level, coarsest first."""
        *coarse_maps, fine_map = features
        hidden = self.block(fine_map.permute(0, 3, 1, 2))
        record_features(boundary_logits=self.to_boundary(hidden))
        fine_map = fine_map + self.to_residual(hidden).permute(0, 2, 3, 1)
        return super().forward(queries, [*coarse_maps, fine_map])


@LOSS_REGISTRY.register()
class BoundaryLoss(nn.Module):
    """Binary cross-entropy on the cells that hold both target and background pixels."""

    def __init__(self, *, weight):
        super().__init__()
        self.weight = weight

    @classmethod
    def from_config(cls, cfg):
        return {"weight": cfg.MODEL.BOUNDARY.LOSS_WEIGHT}

    def forward(self, output, batch, features):
        logits = features["boundary_logits"]  # (B, 1, h, w)
        gt_masks = batch.truth.masks.bool().float()[:, None]
        coverage = F.adaptive_avg_pool2d(gt_masks, logits.shape[2:])
        is_boundary = (coverage > 0) & (coverage < 1)
        loss = F.binary_cross_entropy_with_logits(logits, is_boundary.float())
        return {"loss_boundary": self.weight * loss}
