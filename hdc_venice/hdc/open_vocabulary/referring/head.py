"""`ReferringHead`: a second opinion on which object proposal an expression refers to.

The base model's selection head knows only what its training expressions taught it. This head also
sees how well each word matches each object in SigLIP 2's space. It is trained without the scores
of the base model, which are overfitted on those expressions.

Shapes: B expressions with N words in all, Q object proposals, and D hidden channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.heads.object_selection import PAIR_FEATURE_DIM
from hdc_venice.hdc.layers import MLP, split_heads
from hdc_venice.hdc.open_vocabulary.referring.features import (
    GEOMETRY_DIM,
    WORD_EVIDENCE_DIM,
    ObjectFeatures,
)

HIDDEN_DIM = 64
RELATION_DIM = 16
NUM_HEADS = 4
APPEARANCE_DROPOUT = 0.35
WORD_DROPOUT = 0.175
MIN_GATE_SUM = 0.1


class Words(NamedTuple):
    """The tokens of one expression, or of several in sequence."""

    features: Tensor  # (N, word_dim) from the base model's text encoder
    evidence: Tensor  # (N, Q, WORD_EVIDENCE_DIM)


class RelationLayer(nn.Module):
    """Attention between objects, in which the expression selects the relations that matter."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(HIDDEN_DIM)
        self.relation = nn.Linear(PAIR_FEATURE_DIM, RELATION_DIM)
        self.query = nn.Linear(HIDDEN_DIM, RELATION_DIM * NUM_HEADS)
        self.key = nn.Linear(HIDDEN_DIM, NUM_HEADS)
        self.value = nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        self.output = nn.Linear(HIDDEN_DIM + NUM_HEADS * RELATION_DIM, HIDDEN_DIM)
        self.mlp_norm = nn.LayerNorm(HIDDEN_DIM)
        self.mlp = MLP(HIDDEN_DIM, 2 * HIDDEN_DIM, HIDDEN_DIM, activation="gelu")

    def forward(
        self, objects: Tensor, sentences: Tensor, pairs: Tensor, image_indices: Tensor
    ) -> Tensor:
        """(B, Q, D), (B, D), (I, Q, Q, PAIR_FEATURE_DIM) and (B) -> (B, Q, D)."""
        x = self.attention_norm(objects)
        relations = F.gelu(self.relation(pairs)).index_select(0, image_indices)
        queries = self.query(sentences).unflatten(1, (RELATION_DIM, NUM_HEADS))
        logits = (relations.flatten(1, 2) @ queries).unflatten(1, pairs.shape[1:3])
        weights = (logits / RELATION_DIM**0.5 + self.key(x)[:, None]).mT.softmax(3)
        values = weights.transpose(1, 2) @ split_heads(self.value(x), NUM_HEADS)
        attended = [values.transpose(1, 2).flatten(2), (weights @ relations).flatten(2)]
        objects = objects + self.output(torch.cat(attended, 2))
        return objects + self.mlp(self.mlp_norm(objects))


class ReferringHead(nn.Module):
    """Scores each object proposal for each expression.

    Args:
        vocabulary_shape: the number of frequent tokens whose SigLIP 2 embeddings are stored, and
            their dimension. So no word has to be encoded at inference.
    """

    def __init__(
        self, *, appearance_dim: int, word_dim: int, vocabulary_shape: Sequence[int]
    ) -> None:
        super().__init__()
        self.token_ids = nn.Buffer(torch.zeros(vocabulary_shape[0], dtype=torch.int64))
        self.token_embeddings = nn.Buffer(torch.zeros(*vocabulary_shape))
        self.appearance = nn.Linear(appearance_dim, HIDDEN_DIM)
        self.geometry = MLP(GEOMETRY_DIM, HIDDEN_DIM, HIDDEN_DIM, activation="gelu")
        self.object_norm = nn.LayerNorm(HIDDEN_DIM)
        self.object = nn.Linear(HIDDEN_DIM, 2 * HIDDEN_DIM)
        self.word = nn.Linear(word_dim, 2 * HIDDEN_DIM)
        self.gates = nn.Linear(2 * HIDDEN_DIM, 2)
        self.evidence = nn.Linear(WORD_EVIDENCE_DIM, HIDDEN_DIM, bias=False)
        self.sentence = nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        self.merge = nn.Linear(2 * HIDDEN_DIM, HIDDEN_DIM)
        self.relations = RelationLayer()
        self.score = nn.Sequential(nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, 1))

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """(N) -> (N, C) in SigLIP 2's space, and 0 for a token outside the vocabulary."""
        return (token_ids[:, None] == self.token_ids).float() @ self.token_embeddings

    def forward(
        self, objects: ObjectFeatures, expressions: Sequence[Words], image_indices: Tensor
    ) -> Tensor:
        """Return (B, Q) logits. Their log-sum-exp is the log odds that a target exists.

        Args:
            image_indices: (B) each expression's index into `objects`.
        """
        words = Words(*map(torch.cat, zip(*expressions, strict=True)))
        indices = [i for i, expression in enumerate(expressions) for _ in expression.features]
        expression_indices = image_indices.new_tensor(indices)

        def sum_per_expression(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(expressions), *values.shape[1:])
            return sums.index_add(0, expression_indices, values)

        appearance = F.dropout(objects.appearance, APPEARANCE_DROPOUT, self.training)
        tokens = self.object_norm(self.appearance(appearance) + self.geometry(objects.geometry))
        hidden = self.word(F.dropout(words.features, WORD_DROPOUT, self.training))
        word_bias, word_scale = hidden.chunk(2, 1)
        gates = self.gates(hidden).sigmoid()
        gates = gates * (sum_per_expression(gates) + MIN_GATE_SUM).rsqrt()[expression_indices]
        sentences = sum_per_expression(gates[:, :1] * word_bias)

        # Match each word with each object, and sum over the words.
        word_images = image_indices[expression_indices]
        object_scale, object_bias = self.object(tokens).index_select(0, word_images).chunk(2, 2)
        matches = object_scale * word_scale[:, None] + object_bias + word_bias[:, None]
        matches = (matches + self.evidence(words.evidence)).relu()
        matches = sum_per_expression(gates[:, 1:, None] * matches)

        tokens = tokens.index_select(0, image_indices)
        products = tokens * self.sentence(sentences)[:, None]
        tokens = tokens + self.merge(torch.cat([matches, products], 2))
        tokens = self.relations(tokens, sentences, objects.pairs, image_indices)
        return self.score(tokens).squeeze(2)
