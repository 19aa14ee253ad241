"""Selecting the proposed objects that an expression refers to. This is not in the HDC paper.

The selection uses the queries and the mask of HDC's hierarchical semantic decoder (HSD). It also
outputs features of each object for Venice, the re-ranker of candidate masks.

Shapes: I images, B expressions, Q objects, N language queries, K classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.encoders.text import Queries
from hdc_venice.hdc.heads.object_proposal import BOX_FEATURE_DIM, PRIOR_LOGIT, ObjectProposals
from hdc_venice.hdc.layers import MLP, AttentionLayer, matmul_per_image, repeat_per_expression

NUM_LAYERS = 3
NUM_MATCH_FEATURES = 3  # An object's mean mask logit, mean mask probability and class match.
# Two objects' relative position, class similarity and overlap, and the second's quality.
PAIR_FEATURE_DIM = BOX_FEATURE_DIM + 3
NUM_RANK_FEATURES = 6  # The number of outputs of `compute_soft_ranks`.
RELATION_HIDDEN_DIM = 32
MASK_LOGIT_DIVISOR = 4  # Scales HSD's mask logits down before they become a match feature.
# Two objects' relative position is tanh(BOX_OFFSET_SCALE * the difference of their box features).
BOX_OFFSET_SCALE = 4
RANK_SHARPNESS = 8  # Soft ranks compare two objects by sigmoid(RANK_SHARPNESS * their difference).
# If several targets are predicted, an object is selected if its probability is at least this
# fraction of the highest.
MIN_SCORE_RATIO = 0.5
# `merge_selected_masks` clamps the mask logits to this magnitude, so that no object dominates, and
# returns logsumexp(SMOOTH_MAX_SHARPNESS * logits) / SMOOTH_MAX_SHARPNESS.
LOGIT_CLAMP = 6.0
SMOOTH_MAX_SHARPNESS = 8.0


class ObjectSelection(NamedTuple):
    scores: Tensor  # (B, Q) the logit that each object is referred to
    multi_target_logits: Tensor  # (B) the logit that more than one is
    category_logits: Tensor  # (B, K) the logit that the expression names each category
    embedding: Tensor  # (B, C) a summary of the expression and its best matching objects
    classes: Tensor  # (B, Q) the category that best fits both each object and the expression
    object_features: Tensor  # (B, Q, D) Venice's features of each object. In training, D is 0.

    @property
    def is_selected(self) -> Tensor:
        """(B, Q) bool. The best object is always selected: no-target is predicted separately."""
        log_probabilities = F.logsigmoid(self.scores)
        is_multi_target = self.multi_target_logits[:, None] > 0
        margin = is_multi_target * math.log(MIN_SCORE_RATIO)  # 0 for a single target.
        return log_probabilities >= log_probabilities.amax(1, keepdim=True) + margin


class ObjectSelectionHead(nn.Module):
    """Objects and words attend to each other. The relative position and the similarity of two
    objects bias the attention between them, so that "left" can mean left of the other objects."""

    def __init__(
        self, *, hidden_dim: int, num_heads: int, num_classes: int, dropout: float
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.name = nn.Linear(hidden_dim, num_classes)  # Predicts the categories that a word names.
        self.evidence = nn.Linear(NUM_MATCH_FEATURES, hidden_dim)  # Embeds the match features.
        # Predicts each layer's and head's attention bias for a pair of objects.
        self.relate = MLP(PAIR_FEATURE_DIM, RELATION_HIDDEN_DIM, NUM_LAYERS * num_heads)
        self.layers = nn.ModuleList(
            AttentionLayer(hidden_dim, num_heads, dropout) for _ in range(NUM_LAYERS)
        )
        self.norm = nn.LayerNorm(hidden_dim)
        self.score = nn.Linear(hidden_dim, 1)
        self.summarize = nn.Linear(2 * hidden_dim + 2, hidden_dim)  # Computes the embedding.
        self.several = nn.Linear(hidden_dim, 1)  # Predicts the multi-target logit.

    def forward(
        self, objects: ObjectProposals, language: Queries, decoded_query: Tensor, logits: Tensor
    ) -> ObjectSelection:
        """Score each object against the expression.

        Args:
            language: HSD's input query.
            decoded_query: (B, N, C) HSD's last query.
            logits: (B, h, w) HSD's mask at stride 16.
        """
        batch_size = decoded_query.shape[0]
        num_queries = decoded_query.shape[1]
        num_objects = objects.seeds.shape[1]
        padding_bias = torch.zeros_like(language.weight) if language.bias is None else language.bias
        word_category_logits = self.name(language.embeddings) + padding_bias[..., None]
        category_logits = word_category_logits.amax(1) + 2 * PRIOR_LOGIT

        # Measure how well each object matches HSD's mask and the named categories.
        class_probabilities = objects.classes.detach().softmax(2)
        logits = logits.flatten(1)[:, None]
        mask_features = torch.cat([logits / MASK_LOGIT_DIVISOR, logits.sigmoid()], 1)
        mask_match = matmul_per_image(mask_features, objects.weights)  # (B, 2, Q)
        category_probabilities = category_logits.detach().sigmoid()[:, None]
        class_match = 2 * matmul_per_image(category_probabilities, class_probabilities)  # (B, 1, Q)
        match_features = torch.cat([mask_match, class_match], 1).mT

        # The sequence is the Q objects, then the sentence query, then the word queries.
        tokens = repeat_per_expression(objects.tokens, batch_size) + self.evidence(match_features)
        tokens = torch.cat([tokens, decoded_query + language.embeddings], 1)
        pair_bias = self._compute_pair_bias(objects, class_probabilities)
        pair_bias = F.pad(pair_bias, (0, num_queries, 0, num_queries))
        key_bias = F.pad(padding_bias, (num_objects, 0))[:, None, None]
        biases = repeat_per_expression(pair_bias, batch_size) + key_bias
        for layer, bias in zip(self.layers, biases.split(self.num_heads, 1), strict=True):
            tokens = layer(tokens, bias)
        tokens = self.norm(tokens)

        scores = self.score(tokens[:, :num_objects])[..., 0].float() + PRIOR_LOGIT
        pooled_object = (scores.softmax(1)[:, None] @ tokens[:, :num_objects])[:, 0]
        max_score = (scores / 2).detach().amax(1, keepdim=True)
        max_class_match = class_match[:, 0].detach().amax(1, keepdim=True)
        sentence_token = tokens[:, num_objects]
        embedding = self.summarize(
            torch.cat([sentence_token, pooled_object, max_score, max_class_match], 1)
        )
        multi_target_logits = self.several(embedding)[:, 0].float()
        category_logits = category_logits.float()
        joint_probabilities = (
            repeat_per_expression(class_probabilities, batch_size)
            * category_logits.detach().sigmoid()[:, None]
        )
        if self.training:
            object_features = tokens[:, :num_objects, :0]
        else:
            object_features = _compute_object_features(objects, class_probabilities, match_features)
        return ObjectSelection(
            scores=scores,
            multi_target_logits=multi_target_logits,
            category_logits=category_logits,
            embedding=embedding,
            classes=joint_probabilities.argmax(2),
            object_features=object_features,
        )

    def _compute_pair_bias(self, objects: ObjectProposals, class_probabilities: Tensor) -> Tensor:
        """Return the (I, NUM_LAYERS num_heads, Q, Q) attention bias between objects."""
        pair_features = compute_pair_features(objects, class_probabilities)
        return 2 * self.relate(pair_features).permute(0, 3, 1, 2)


def compute_pair_features(objects: ObjectProposals, class_probabilities: Tensor) -> Tensor:
    """Return the (I, Q, Q, PAIR_FEATURE_DIM) features of each pair of objects."""
    unit_masks = objects.weights.sqrt()
    quality = objects.quality.detach().sigmoid()[:, None].expand(-1, unit_masks.shape[1], -1)
    class_similarity = class_probabilities @ class_probabilities.mT
    similarities = torch.stack([class_similarity, unit_masks @ unit_masks.mT, quality], 3)
    offsets = (BOX_OFFSET_SCALE * (objects.boxes[:, None] - objects.boxes[:, :, None])).tanh()
    return torch.cat([offsets, 2 * similarities], 3)


def compute_peer_weights(objects: ObjectProposals, class_probabilities: Tensor) -> Tensor:
    """Return (I, Q, Q): how much each other object counts as another instance of the same class."""
    unit_masks = objects.weights.sqrt()
    class_similarity = class_probabilities @ class_probabilities.mT
    quality = objects.quality.sigmoid()[:, None]
    return class_similarity * (1 - unit_masks @ unit_masks.mT) * quality


def compute_soft_ranks(boxes: Tensor, peer_weights: Tensor) -> Tensor:
    """Count each object's peers with a greater, and with a smaller, center y, center x and size.

    Returns:
        (I, Q, NUM_RANK_FEATURES) the logarithms of 1 plus the counts.
    """
    geometry = boxes[..., 0::3]  # See `compute_box_features`.
    is_greater = (RANK_SHARPNESS * (geometry[:, None] - geometry[:, :, None])).sigmoid()
    counts = [(peer_weights[..., None] * x).sum(2) for x in (is_greater, 1 - is_greater)]
    return torch.cat(counts, 2).log1p()


def _compute_object_features(
    objects: ObjectProposals, class_probabilities: Tensor, match_features: Tensor
) -> Tensor:
    """Return each object's (B, Q, D) features for Venice.

    They are measurements, not learned embeddings, so a re-ranker that was fitted on one model can
    be used with another.
    """
    quality = objects.quality[..., None]
    ranks = compute_soft_ranks(objects.boxes, compute_peer_weights(objects, class_probabilities))
    confidence = class_probabilities.amax(2, keepdim=True)
    image_features = torch.cat([quality, confidence, objects.boxes, ranks, objects.colors], 2)
    batch_size = match_features.shape[0]
    return torch.cat([match_features, repeat_per_expression(image_features, batch_size)], 2)


def merge_selected_masks(objects: ObjectProposals, selection: ObjectSelection) -> Tensor:
    """Return the (B, H, W) maximum of the selected objects' mask logits.

    It is a smooth maximum (log-sum-exp), which takes only one matrix product.
    """
    logits = objects.masks.detach().float().clamp(-LOGIT_CLAMP, LOGIT_CLAMP)
    exponentials = (SMOOTH_MAX_SHARPNESS * logits).exp().flatten(2)
    with torch.autocast(exponentials.device.type, enabled=False):
        sums = matmul_per_image(selection.is_selected.float()[:, None], exponentials.mT)[:, 0]
    return (sums.log() / SMOOTH_MAX_SHARPNESS).unflatten(1, objects.masks.shape[2:])
