"""The re-ranking network (equations 7 to 9 of the Venice-H1 paper).

It has the module layout of the authors' published network. The host is the model that proposes the
candidate masks, and the default is its own prediction.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.features import (
    MEAN_COLUMN,
    SCORE_COLUMN,
    Features,
    compute_relations,
    count_relation_features,
    get_feature_columns,
)
from hdc_venice.venice.recipe import Recipe

INITIAL_FAILURE_BIAS = -0.5


class RerankerOutput(NamedTuple):
    failure_logits: Tensor  # (B) the logit that the host fails
    gains: Tensor  # (B, N) each candidate's predicted IoU minus the default's


def _build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Linear(in_channels, out_channels), nn.LayerNorm(out_channels), nn.ReLU()]


class Reranker(nn.Module):
    """A transformer over the N candidates of a sample, with a gain head and a failure head."""

    columns: Tensor  # The indices of the feature columns that it reads
    centre: Tensor  # (C) the mean of each input. The name is a state-dict key.
    spread: Tensor  # (C) the standard deviation of each input. The name is a state-dict key.

    def __init__(self, recipe: Recipe, *, num_candidates: int, embedding_size: int) -> None:
        super().__init__()
        hidden_dim = recipe.width
        dropout = recipe.dropout
        columns = get_feature_columns(recipe.features, embedding_size)
        self.uses_relations = "relations" in recipe.features
        self.num_inputs = len(columns)
        if self.uses_relations:
            self.num_inputs += count_relation_features(num_candidates)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("centre", torch.zeros(self.num_inputs))
        self.register_buffer("spread", torch.ones(self.num_inputs))
        self.query_encoder = nn.Sequential(
            *_build_block(self.num_inputs, hidden_dim),
            nn.Dropout(dropout),
            *_build_block(hidden_dim, hidden_dim),
        )
        self.gain_head = nn.Sequential(
            nn.Linear(hidden_dim, hidden_dim // 2), nn.ReLU(), nn.Linear(hidden_dim // 2, 1)
        )
        self.failure_encoder = nn.Sequential(
            *_build_block(3 * hidden_dim + 2 * num_candidates, hidden_dim),
            nn.Dropout(2 * dropout),
            *_build_block(hidden_dim, hidden_dim // 2),
            nn.Dropout(dropout),
            nn.Linear(hidden_dim // 2, hidden_dim // 4),
            nn.ReLU(),
        )
        self.failure_head = nn.Linear(hidden_dim // 4, 1)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.kaiming_uniform_(module.weight, a=0.01)
                nn.init.zeros_(module.bias)
        nn.init.constant_(self.failure_head.bias, INITIAL_FAILURE_BIAS)
        # Built after the loop above, so that it keeps torch's default initialization.
        encoder_layer = nn.TransformerEncoderLayer(
            hidden_dim,
            recipe.heads,
            dim_feedforward=4 * hidden_dim,
            dropout=dropout,
            activation="gelu",
            batch_first=True,
            norm_first=True,
        )
        self.transformer = nn.TransformerEncoder(
            encoder_layer, recipe.layers, enable_nested_tensor=False
        )

    def build_inputs(self, features: Features) -> Tensor:
        """Return the (B, N, C) inputs, which are the same for all members of one Venice."""
        inputs = features.values.index_select(2, self.columns)
        if not self.uses_relations:
            return inputs
        with torch.autocast(inputs.device.type, enabled=False):
            return torch.cat([inputs, compute_relations(features)], 2)

    def fit_standardization(self, features: Features) -> None:
        inputs = self.build_inputs(features)[features.valid]
        self.centre.copy_(inputs.mean(0))
        self.spread.copy_(inputs.std(0, correction=0) + 1e-3)

    def forward(self, features: Features, inputs: Tensor | None = None) -> RerankerOutput:
        """Predict failure and gains. Pass `inputs` if `build_inputs` has already been called."""
        if inputs is None:
            inputs = self.build_inputs(features)
        hidden = self.query_encoder((inputs - self.centre) / self.spread)
        hidden = self.transformer(hidden, src_key_padding_mask=~features.valid)
        quality = self.gain_head(hidden)[..., 0].float()

        valid = features.valid[..., None]
        is_alternative = features.is_alternative
        default_hidden = gather_candidates(hidden, features.default)
        alternative_hidden = torch.where(is_alternative[..., None], hidden, -torch.inf).amax(1)
        failure_inputs = [
            default_hidden,
            torch.where(is_alternative.any(1, keepdim=True), alternative_hidden, default_hidden),
            (hidden * valid).sum(1) / valid.sum(1),
            features.values[..., SCORE_COLUMN],
            features.values[..., MEAN_COLUMN],
        ]
        failure_logits = self.failure_head(self.failure_encoder(torch.cat(failure_inputs, 1)))[:, 0]
        gains = quality - gather_candidates(quality, features.default)[:, None]
        return RerankerOutput(failure_logits.float(), gains)
