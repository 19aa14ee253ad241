"""`OpenVocabularyModel`: the `Model` of `hdc-open`, which segments any name.

Venice is the optional re-ranker that chooses among this model's candidate masks.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from hdc_venice.data.record import require_words
from hdc_venice.devices import precision
from hdc_venice.hdc.batch import CollatedBatch, Inputs
from hdc_venice.hdc.encoders.text import TextFeatures
from hdc_venice.hdc.encoders.tokenizer import Tokenizer
from hdc_venice.hdc.model import ExtraLosses, Model
from hdc_venice.hdc.open_vocabulary.decoding import (
    ClausePrediction,
    merge_predictions,
    predict_clauses,
)
from hdc_venice.hdc.open_vocabulary.network import (
    OpenImageFeatures,
    OpenVocabularyHeads,
    OpenVocabularyNetwork,
    run_encoders,
)
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.reranking.candidates import build_candidates
from hdc_venice.hdc.open_vocabulary.siglip import VisionLanguageEncoder
from hdc_venice.hdc.open_vocabulary.text_cache import TextCache
from hdc_venice.hdc.result import SampleResult
from hdc_venice.utils.errors import InputError, UnsupportedByOpenModelError
from hdc_venice.venice.candidates import Candidates

MAX_CACHED_EXPRESSIONS = 1024  # About 30 kB each.


class MultilingualTokenizer(Tokenizer):
    """The base model's tokenizer, with SigLIP 2's limits: any script, and a maximum length."""

    def __init__(self, base: Tokenizer, encoder: VisionLanguageEncoder) -> None:
        super().__init__(
            base.serialized, encoder_limit=base.encoder_limit, max_length=base.max_length
        )
        self._encoder = encoder

    def loses_words(self, expression: str) -> bool:
        return False

    def require_readable(self, expression: str) -> None:
        require_words(expression)
        token_count = len(self._encoder.tokenize_text(expression))
        if token_count > self._encoder.max_tokens:
            raise InputError(
                f"the expression {expression!r:.40} has {token_count} tokens, and this model reads "
                f"at most {self._encoder.max_tokens}. Shorten it, or split it into several"
            )


class OpenModelBase(Model):
    """The base of `hdc-open` and its fine-tuned form. It shares the network of `base`."""

    def __init__(self, base: Model, tokenizer: Tokenizer) -> None:
        super().__init__(
            network=base.network,
            criterion=base.criterion,
            tokenizer=tokenizer,
            input_size=base.input_size,
            pixel_mean=base.pixel_mean.flatten().tolist(),
            pixel_std=base.pixel_std.flatten().tolist(),
            description=base.metadata,
            is_bgr=base.is_bgr,
        )

    @property
    def categories(self) -> tuple[str, ...]:
        """Empty, as the categories of each result come from its expression."""
        return ()


class OpenVocabularyModel(OpenModelBase):
    """Segments any name. It supports only inference.

    Args:
        base: a model with an `ObjectNetwork`, such as `starter`. This model takes over its modules.
    """

    def __init__(
        self, *, base: Model, encoder: VisionLanguageEncoder, heads: OpenVocabularyHeads
    ) -> None:
        super().__init__(base, MultilingualTokenizer(base.tokenizer, encoder))
        self.encoder = encoder
        self.heads = heads
        # `forward` builds Venice's candidates only if this has a forward hook to pass them to.
        self.candidates = nn.Identity()
        self._text_cache: TextCache[TextFeatures] = TextCache(MAX_CACHED_EXPRESSIONS)
        self.eval()

    @property
    def open_network(self) -> OpenVocabularyNetwork:
        return OpenVocabularyNetwork(self, self.encoder, self.heads, self._text_cache)

    def prepare_for_inference(self, dtype: torch.dtype) -> None:
        """Prepare the encoders and the pixel decoder for `dtype`. The heads stay in float32."""
        self._prepare_image_modules(dtype, backbone_has_outliers=True)
        self.encoder.prepare_for_inference(dtype)
        self._text_cache.clear()

    def encode_image(self, pixels: Tensor) -> OpenImageFeatures:
        outputs = run_encoders(self, self.encoder, pixels.to(self.device))
        return self.open_network.encode_image(outputs)

    def forward(
        self,
        inputs: Inputs | CollatedBatch,
        positive_fractions: Tensor | None = None,
        extra_losses: ExtraLosses | None = None,
    ) -> dict[str, Tensor] | list[SampleResult]:
        if self.training:
            raise UnsupportedByOpenModelError.for_feature("training outside of `Trainer`")
        batch = inputs if isinstance(inputs, CollatedBatch) else self.collate_inputs(inputs)
        if not self.candidates._forward_hooks:
            return self._decode_batch(batch, merge_predictions)
        results, candidates = self.predict_candidates(batch)
        self.candidates(candidates)
        return results

    def predict_candidates(self, batch: CollatedBatch) -> tuple[list[SampleResult], Candidates]:
        """Return the results, and Venice's candidates, whose `objects` are their instances."""
        outputs = self._decode_batch(batch, build_candidates)
        candidates = Candidates.concatenate([output.candidates for output in outputs])
        instance_count = candidates.objects.shape[2]
        return [output.result.pad_instances(instance_count) for output in outputs], candidates

    def run_network(self, batch: CollatedBatch) -> NoReturn:
        """Raise an error, as the `Output` of the object network alone is not this model's."""
        raise UnsupportedByOpenModelError.for_feature("`run_network`")

    @torch.no_grad()
    def _decode_batch[Result](
        self,
        batch: CollatedBatch,
        build_result: Callable[[ImageQueries, Sequence[ClausePrediction]], Result],
    ) -> list[Result]:
        """Return `build_result` of the clause predictions of each expression."""
        cached_features = batch.cached_features.image_features
        results: dict[int, Result] = {}
        for pixels, sample_indices in zip(batch.images, batch.group_samples(), strict=True):
            features = cached_features or self.encode_image(pixels)
            assert isinstance(features, OpenImageFeatures)
            expressions = [batch.expressions[index] for index in sample_indices]
            with precision(self.device, torch.float32):
                queries = ImageQueries(self.open_network, features)
                predictions = predict_clauses(queries, expressions)
                for index, clause_predictions in zip(sample_indices, predictions, strict=True):
                    results[index] = build_result(queries, clause_predictions)
        return [results[index] for index in range(len(batch.expressions))]


def require_closed_vocabulary(model: nn.Module, feature: str) -> None:
    """Raise an `InputError` that names the unsupported `feature` if `model` is `hdc-open`."""
    if isinstance(model, OpenVocabularyModel):
        raise UnsupportedByOpenModelError.for_feature(feature)
