"""The text encoder's tokenizer, in a form that a model file can store."""

import json
import math
from collections.abc import Sequence

import tokenizers
import torch
from torch import Tensor

from hdc_venice.utils.errors import InputError

PAD_TOKEN_ID = 0


class Tokenizer:
    """Convert expressions to padded token ids.

    Args:
        serialized: the JSON of a `tokenizers.Tokenizer`.
        encoder_limit: the maximum number of tokens that the text encoder accepts.
        max_length: if not 0, truncate or pad to this many tokens. As in the model that HDC's
            authors released, truncation happens after [SEP] is added, so a long expression loses
            its [SEP].
    """

    def __init__(self, serialized: str, *, encoder_limit: int, max_length: int) -> None:
        self.serialized = serialized
        self.encoder_limit = encoder_limit
        self.max_length = max_length
        try:
            self._backend = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # `tokenizers` raises no more specific type.
            raise InputError(f"the tokenizer is damaged: {error}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        settings = json.loads(serialized)["model"]
        unknown_token = settings.get("unk_token") or ""
        self._unknown_id = settings.get("unk_id", self._backend.token_to_id(unknown_token))

    def __call__(
        self, expressions: Sequence[str], pad_to_multiple_of: int = 1
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            pad_to_multiple_of: round T up to a multiple of this, unless `max_length` sets T.

        Returns:
            (B, T) token ids, and the (B, T) bool attention mask, which is False on padding.
        """
        sequences = [self._encode_expression(expression) for expression in expressions]
        if self.max_length:
            sequences = [ids[: self.max_length] for ids in sequences]
            padded_length = self.max_length
        else:
            num_blocks = math.ceil(max(map(len, sequences)) / pad_to_multiple_of)
            padded_length = min(num_blocks * pad_to_multiple_of, self.encoder_limit)
        token_ids = torch.tensor(
            [ids + [PAD_TOKEN_ID] * (padded_length - len(ids)) for ids in sequences]
        )
        lengths = torch.tensor([len(ids) for ids in sequences])
        return token_ids, torch.arange(padded_length) < lengths[:, None]

    def serialize_for_export(self) -> str:
        """Return the JSON of a `tokenizers.Tokenizer` that matches `__call__` before truncation.

        `serialized` may hold a fixed padding length and a truncation length, which this class
        ignores. The result never truncates, and pads a batch with zeros to its longest row.
        """
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.enable_padding(pad_id=PAD_TOKEN_ID)
        return backend.to_str()

    def loses_words(self, expression: str) -> bool:
        """Return whether a word is out of vocabulary, or truncation drops more than [SEP].

        Raises:
            InputError: if `expression` exceeds `encoder_limit` and is not truncated.
        """
        length_without_separator = len(self._encode_expression(expression)) - 1
        if 0 < self.max_length < length_without_separator:
            return True
        return not all(self._flag_known_tokens(expression))

    @property
    def lost_words_description(self) -> str:
        """A suffix for warnings that describes the out-of-vocabulary and truncated words."""
        description = "namely those that the text encoder does not know"
        if self.max_length:
            description += f", or that come after the first {self.max_length} tokens"
        return description

    def require_readable(self, expression: str) -> None:
        """Raise `InputError` if no word of `expression` is in the vocabulary."""
        if not any(self._flag_known_tokens(expression)):
            raise InputError(
                f"the text encoder knows no word of {expression!r:.60}. Write it in the model's "
                "language, or train with a multilingual MODEL.HDC.TEXT.ENCODER"
            )

    def _flag_known_tokens(self, expression: str) -> list[bool]:
        """Return, for each token other than punctuation, whether it is in the vocabulary."""
        encoding = self._backend.encode(expression, add_special_tokens=False)
        return [
            token_id != self._unknown_id
            for token_id, token in zip(encoding.ids, encoding.tokens, strict=True)
            if token_id == self._unknown_id or any(map(str.isalnum, token))
        ]

    def _encode_expression(self, expression: str) -> list[int]:
        token_ids = self._backend.encode(expression).ids
        if not self.max_length and len(token_ids) > self.encoder_limit:
            raise InputError(
                f"the sentence has {len(token_ids)} tokens, and the text encoder reads "
                f"{self.encoder_limit}. Shorten it"
            )
        return token_ids
