"""From token ids to word features, and from those to the language query.

Shapes: B expressions, T tokens, N = T + 1 queries, C channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hdc_venice.hdc.layers import cache_constant, check_hidden_states
from hdc_venice.utils.errors import InputError

# The sum of `Queries.weight` over an expression, whatever its length, unless `QueryBuilder` has
# `fixed_length`. It is about the number of tokens in a short expression.
TOTAL_QUERY_WEIGHT = 8
DEFAULT_MAX_TOKENS = 512  # For an encoder, such as T5, whose config has no limit.
PADDING_PENALTY = 1e4  # Subtracted from the attention scores of padding tokens.
ROTARY_BASE = 10000.0  # The base of the rotary position encoding's frequencies.


class TextFeatures(NamedTuple):
    words: Tensor  # (B, T, C)
    sentence: Tensor  # (B, C)
    attention_mask: Tensor  # (B, T) bool, False on padding


class TextEncoder(nn.Module):
    """BERT, or another encoder from transformers. The attribute `bert` holds either.

    Args:
        num_trained_layers: how many layers are trained, from the first. The others are frozen.
        trains_word_embeddings: whether the word embeddings are trained.
        hidden_states: the indices of the hidden states to concatenate, where 0 is the embeddings.
            By default, only the last is used.
    """

    def __init__(
        self,
        bert: PreTrainedModel,
        *,
        num_trained_layers: int,
        trains_word_embeddings: bool,
        dropout: float,
        hidden_states: Sequence[int] = (),
    ) -> None:
        super().__init__()
        check_hidden_states(hidden_states, bert.config)
        self.is_bert = bert.config.model_type == "bert"
        self.hidden_states = tuple(hidden_states)
        self.uses_pooler = _uses_pooler(bert, hidden_states)
        if self.uses_pooler and bert.pooler is None:
            raise InputError(
                f"{bert.name_or_path}: lacks the weights of BERT's pooler, which gives the "
                "sentence feature. To use the mean of the word features instead, set "
                "MODEL.HDC.TEXT.HIDDEN_STATES '[-1]'"
            )
        drop_unused_pooler(bert, hidden_states)
        self.bert = bert.requires_grad_(False).train()
        self.output_dim: int = bert.config.hidden_size * max(1, len(hidden_states))
        self.is_frozen = not (num_trained_layers or trains_word_embeddings or dropout)
        layer_lists = (module for module in bert.modules() if isinstance(module, nn.ModuleList))
        next(layer_lists)[:num_trained_layers].requires_grad_(True)
        bert.get_input_embeddings().requires_grad_(trains_word_embeddings)
        for module in bert.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
        self.train()

    def train(self, mode: bool = True) -> "TextEncoder":
        return super().train(mode and not self.is_frozen)

    def forward(
        self, token_ids: Tensor, attention_mask: Tensor, cached_features: Sequence[Tensor] = ()
    ) -> TextFeatures:
        """
        Args:
            token_ids: (B, T).
            attention_mask: (B, T) bool, False on padding.
            cached_features: `words` and `sentence` of an earlier call. The encoder is then skipped.
        """
        if cached_features:
            words, sentence = cached_features
            return TextFeatures(words.float(), sentence.float(), attention_mask)
        if self.is_bert:
            # Pass a 4D additive mask. transformers reads the values of a 2D mask, which
            # synchronizes the GPU.
            encoder_mask = -PADDING_PENALTY * ~attention_mask[:, None, None]
        else:
            encoder_mask = attention_mask.long()
        output = self.bert(
            token_ids, attention_mask=encoder_mask, output_hidden_states=bool(self.hidden_states)
        )
        if self.uses_pooler:
            return TextFeatures(output.last_hidden_state, output.pooler_output, attention_mask)
        if self.hidden_states:
            states = [output.hidden_states[index] for index in self.hidden_states]
        else:
            states = [output.last_hidden_state]
        words = torch.cat([F.layer_norm(state, state.shape[2:]) for state in states], 2)
        sentence = (words * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return TextFeatures(words, sentence, attention_mask)

    @property
    def max_tokens(self) -> int:
        """The maximum number of tokens. RoBERTa's positions start after its `padding_idx`."""
        embeddings = getattr(self.bert, "embeddings", None)
        padding_index = getattr(embeddings, "padding_idx", None)
        first_position = 0 if padding_index is None else padding_index + 1
        num_positions = getattr(self.bert.config, "max_position_embeddings", -1)
        return num_positions - first_position if num_positions > 0 else DEFAULT_MAX_TOKENS


def _uses_pooler(model: PreTrainedModel, hidden_states: Sequence[int]) -> bool:
    """Return whether the sentence feature is BERT's pooled output, as in the HDC paper.

    It is otherwise the mean of the word features, as other models' poolers are seldom trained.
    """
    return model.config.model_type == "bert" and not hidden_states


def drop_unused_pooler(model: PreTrainedModel, hidden_states: Sequence[int]) -> None:
    """Remove the pooler's weights, unless they give the sentence feature."""
    if not _uses_pooler(model, hidden_states):
        model.pooler = nn.Identity()  # Some models call it without checking for None.


class Queries(NamedTuple):
    """The language query: the sentence feature followed by one embedding per token."""

    embeddings: Tensor  # (B, N, C)
    bias: Tensor | None  # (B, N) added to attention scores: 0, or very negative on padding
    weight: Tensor  # (B, N) each embedding's weight in a sum over N


class QueryBuilder(nn.Module):
    """Prepend the sentence feature to the words, and apply a rotary position encoding.

    This is section 3.1 of the HDC paper. With `fixed_length`, padding becomes further copies of the
    sentence feature, as in the model that its authors released. Otherwise padding has no effect,
    and sums over queries do not grow with the length.
    """

    def __init__(self, *, text_dim: int, hidden_dim: int, fixed_length: bool) -> None:
        super().__init__()
        self.project = nn.Linear(text_dim, hidden_dim)
        self.fixed_length = fixed_length

    def forward(self, text: TextFeatures) -> Queries:
        sentence = text.sentence[:, None].to(text.words.dtype)
        words = torch.where(text.attention_mask[..., None], text.words, sentence)
        embeddings = self.project(_apply_rotary_encoding(torch.cat([sentence, words], 1)))
        is_valid = torch.cat([text.attention_mask[:, :1], text.attention_mask], 1).float()
        if self.fixed_length:
            return Queries(embeddings, bias=None, weight=torch.ones_like(is_valid))
        bias = (is_valid - 1) * PADDING_PENALTY
        weight = TOTAL_QUERY_WEIGHT * is_valid / is_valid.sum(1, keepdim=True)
        return Queries(embeddings, bias, weight)


@cache_constant
def _get_rotary_table(length: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = ROTARY_BASE ** (-torch.arange(0, channels, 2, device=device) / channels)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return angles.cos(), angles.sin()


def _apply_rotary_encoding(x: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels of (B, N, C) by an angle proportional to the index."""
    cos, sin = _get_rotary_table(x.shape[1], x.shape[2], x.device)
    even = x[..., 0::2]
    odd = x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2)
