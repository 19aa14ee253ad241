"""`TunedOpenModel`: the `Model` that finetune_open.yaml produces.

It joins a fine-tuned network with `hdc-open`, the open-vocabulary model that it started from.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.batch import CollatedBatch, Inputs
from hdc_venice.hdc.heads.object_proposal import MASK_STRIDE
from hdc_venice.hdc.model import ExtraLosses, Model
from hdc_venice.hdc.network import CachedFeatures, ImageFeatures
from hdc_venice.hdc.open_vocabulary.finetuning.decoding import ExpressionRouter
from hdc_venice.hdc.open_vocabulary.finetuning.vocabulary import TunedVocabulary
from hdc_venice.hdc.open_vocabulary.model import OpenModelBase
from hdc_venice.hdc.result import SampleResult
from hdc_venice.utils.errors import InputError


class EncodedImage:
    """An image for one model. It is encoded at first use, as most calls need only one model."""

    def __init__(self, model: Model, pixels: Tensor) -> None:
        self._model = model
        self._pixels = pixels

    @functools.cached_property
    def _resized_pixels(self) -> Tensor:
        pixels = self._pixels[None].float()
        pixels = F.interpolate(pixels, self._model.input_size, mode="bicubic", antialias=True)
        return pixels[0].round().clamp(0, 255).byte()

    @functools.cached_property
    def _features(self) -> ImageFeatures:
        return self._model.encode_image(self._resized_pixels)

    def predict_text(self, text: str) -> SampleResult:
        batch = self._model.collate_expressions([self._resized_pixels], [text])
        batch = batch._replace(cached_features=CachedFeatures(image_features=self._features))
        (result,) = self._model.predict_samples(batch)
        return result


class TunedImageFeatures(NamedTuple):
    tuned: EncodedImage
    open: EncodedImage


class TunedOpenModel(OpenModelBase):
    """Predicts the names of `vocabulary` with `tuned_model`, and all others with `open_model`.

    It supports only inference. The trainer trains `tuned_model` alone.
    """

    def __init__(
        self, *, tuned_model: Model, open_model: Model, vocabulary: TunedVocabulary
    ) -> None:
        super().__init__(tuned_model, open_model.tokenizer)
        self.tuned_model = tuned_model
        self.tuned_model.cuda_graphs = False  # It is called with cached image features.
        self.open_model = open_model
        self.vocabulary = vocabulary
        self.to(tuned_model.device).eval()

    def prepare_for_inference(self, dtype: torch.dtype) -> None:
        self.tuned_model.prepare_for_inference(dtype)
        self.open_model.prepare_for_inference(dtype)

    def encode_image(self, pixels: Tensor) -> TunedImageFeatures:
        return TunedImageFeatures(
            EncodedImage(self.tuned_model, pixels), EncodedImage(self.open_model, pixels)
        )

    def forward(
        self,
        inputs: Inputs | CollatedBatch,
        positive_fractions: Tensor | None = None,
        extra_losses: ExtraLosses | None = None,
    ) -> dict[str, Tensor] | list[SampleResult]:
        if self.training:
            raise _build_unsupported_error("training outside of `Trainer`")
        batch = inputs if isinstance(inputs, CollatedBatch) else self.collate_inputs(inputs)
        cached_features = batch.cached_features.image_features
        results: dict[int, SampleResult] = {}
        with torch.no_grad():
            for pixels, sample_indices in zip(batch.images, batch.group_samples(), strict=True):
                predict = self._build_predict_function(cached_features or self.encode_image(pixels))
                results |= {index: predict(batch.expressions[index]) for index in sample_indices}
        return [results[index] for index in range(len(batch.expressions))]

    def run_network(self, batch: CollatedBatch) -> NoReturn:
        """Raise an error, as the `Output` of one network is not this model's."""
        raise _build_unsupported_error("Venice")

    def _build_predict_function(self, features: ImageFeatures) -> Callable[[str], SampleResult]:
        assert isinstance(features, TunedImageFeatures)
        height, width = self.input_size
        router = ExpressionRouter(
            self.vocabulary,
            predict_tuned=functools.cache(features.tuned.predict_text),
            predict_open=functools.cache(features.open.predict_text),
            mask_size=(height // MASK_STRIDE, width // MASK_STRIDE),
        )
        return router.predict_expression


def reject_tuned_open_model(model: nn.Module, feature: str) -> None:
    """Raise an `InputError` that names the unsupported `feature` for a `TunedOpenModel`."""
    if isinstance(model, TunedOpenModel):
        raise _build_unsupported_error(feature)


def _build_unsupported_error(feature: str) -> InputError:
    return InputError(
        f"a fine-tuned hdc-open does not support {feature}. A model of finetune.yaml does"
    )
