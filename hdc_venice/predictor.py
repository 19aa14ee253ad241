"""`Predictor`: maps images and referring expressions to `Prediction`s.

Venice is the optional re-ranker that selects one of the model's candidate masks. The outliner
refines masks with SAM (Segment Anything), for the named models that include it.
"""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from PIL import Image
from torch import Tensor, nn

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.config.defaults import BUILTIN_BACKBONES
from hdc_venice.data.images import ImageLike, read_image
from hdc_venice.data.record import check_expression, require_words
from hdc_venice.devices import DTYPES, choose_device, precision
from hdc_venice.hdc.batch import CollatedBatch, to_input_tensor
from hdc_venice.hdc.checkpoint.loading import load_plain_model
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.model_zoo import DEFAULT_MODEL, HOST_BY_SAM_MODEL, SAM_FILE
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.hdc.checkpoint.tuned_open_model import restore_open_vocabulary
from hdc_venice.hdc.encoders.pretrained import build_sam_model
from hdc_venice.hdc.image_feature_cache import ImageFeatureCache
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.network import CachedFeatures, Output
from hdc_venice.hdc.open_vocabulary.finetuning.model import TunedOpenModel, reject_tuned_open_model
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.reranking.outlines import outline_result
from hdc_venice.hdc.pickling import register_capture_targets, strip_capture_hooks
from hdc_venice.hdc.result import BatchResult, SampleResult, replace_predictions
from hdc_venice.prediction import Prediction
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.venice.candidates import Candidates
from hdc_venice.venice.hosts import extract_hdc_objects, from_hdc
from hdc_venice.venice.model import Venice
from hdc_venice.venice.objects import FoundObjects
from hdc_venice.venice.outlining import SAM_INPUT_SIZE, Outliner
from hdc_venice.venice.reranking import Reranking, apply_selection
from hdc_venice.weights import fingerprint, resolve_weights_path

logger = logging.getLogger(__name__)

# A batch ends when it reaches any of these limits.
EXPRESSION_BATCH_SIZE = 16
IMAGE_BATCH_SIZE = 8
MAX_BATCH_PIXELS = 2**25  # Bounds the memory of the decoded images.

Request = tuple[ImageLike, str | Sequence[str]]


class _Sample(NamedTuple):
    """One expression of a request. The samples of a request share `image` and `pixels`."""

    image: Image.Image  # Upright RGB, at its original size.
    pixels: Tensor  # (3, H, W) uint8, at the model's input size
    expression: str
    lost_words: bool


class Predictor:
    """Runs a model on images and expressions. Several threads may call one predictor at once.

    Args:
        weights: a model name, a model file, "hf://owner/repository[@revision][/file]", or an `HDC`
            instance. An instance is copied, so later changes to either do not affect the other.
        venice: the file of a Venice that was fitted for these weights, or the name of a model for
            its packaged Venice. None and False disable Venice.
        device: by default a GPU if there is one.
        dtype: float32, bfloat16, float16 or, on a CPU, int8.
        mask_threshold: a pixel is in the mask if its probability is above this.
        no_target_threshold: predict no target if `no_target_prob` is above this. If None, the
            threshold is 0.5, and Venice may override the decision.
        clean_masks: remove small components, small holes and objects with a score near 0.
    """

    def __init__(
        self,
        weights: StrPath | Model = DEFAULT_MODEL,
        venice: StrPath | Literal[False] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        mask_threshold: float = 0.5,
        no_target_threshold: float | None = None,
        clean_masks: bool = True,
    ) -> None:
        if not 0 < mask_threshold < 1:
            raise InputError(f"mask_threshold must be between 0 and 1, got {mask_threshold}")
        if no_target_threshold is not None and not 0 <= no_target_threshold <= 1:
            raise InputError(f"no_target_threshold must be from 0 to 1, got {no_target_threshold}")
        if dtype not in DTYPES.values():
            raise InputError(f"dtype must be one of torch's {format_list(DTYPES)}, got {dtype!r}")
        self.mask_threshold = mask_threshold
        self.no_target_threshold = no_target_threshold
        self.clean_masks = clean_masks
        self.device = choose_device(device)
        self.dtype = dtype
        sam_host = HOST_BY_SAM_MODEL.get(weights) if isinstance(weights, str) else None
        if isinstance(weights, Model):
            model = copy.deepcopy(weights)
        else:
            model = load_any_model(sam_host or weights)
        if venice:
            reject_tuned_open_model(model, "Venice")
        self.model = model.to(self.device).eval()
        self.model.prepare_for_inference(dtype)
        self._feature_cache = ImageFeatureCache(self.model)
        self.outliner = load_outliner(self.device, dtype) if sam_host else None
        self.reranking = Reranking(venice) if venice else None
        self._model_fingerprint = fingerprint(self.model) if venice else ""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, which hold the last image."""
        state = vars(self) | {"_feature_cache": None}
        if self.outliner is not None:
            sam = strip_capture_hooks(self.outliner.sam)
            state["outliner"] = Outliner(sam, self.outliner.input_size)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuild what copies do not carry: the packed weights and the feature cache."""
        vars(self).update(state)
        self.model.prepare_for_inference(self.dtype)
        self._feature_cache = ImageFeatureCache(self.model)
        if self.outliner is not None:
            register_capture_targets(self.outliner.sam)
            _pack_sam(self.outliner.sam, self.dtype)

    @overload
    def __call__(self, image: ImageLike, expressions: str) -> Prediction: ...
    @overload
    def __call__(
        self, image: ImageLike, expressions: list[str] | tuple[str, ...]
    ) -> list[Prediction]: ...

    def __call__(
        self, image: ImageLike, expressions: str | Sequence[str]
    ) -> Prediction | list[Prediction]:
        """Segment what the expressions refer to.

        Args:
            image: a path, a PIL image or an RGB uint8 array.

        Returns:
            A `Prediction` for a string, or a list of them for a list of strings.
        """
        predictions = list(self.stream([(image, expressions)]))
        return predictions[0] if isinstance(expressions, str) else predictions

    def stream(self, requests: Iterable[Request]) -> Iterator[Prediction]:
        """Yield a `Prediction` for each expression, in order. Reads only one batch ahead.

        Args:
            requests: pairs of an image and its expression or expressions.
        """
        for samples in self._iterate_batches(requests):
            for sample, result in zip(samples, self._predict_batch(samples), strict=True):
                yield Prediction.from_result(
                    result,
                    (sample.image.height, sample.image.width),
                    self.mask_threshold,
                    image=sample.image,
                    expression=sample.expression,
                    lost_words=sample.lost_words,
                    no_target_threshold=self.no_target_threshold,
                    clean_masks=self.clean_masks,
                )

    def build_candidates(self, requests: Iterable[Request]) -> Candidates:
        """Return Venice's candidates for every expression of `requests`, as one batch."""
        batches = []
        with torch.no_grad(), precision(self.device, self.dtype):
            for request in requests:
                _, candidates = self._predict_candidates(self._read_request(request))
                batches.append(candidates)
            return Candidates.concatenate(batches)

    def compute_identity(self) -> str:
        """Return a string that is equal only for predictors that give the same predictions.

        `predict` stores hashes of it in order to resume, so its format must not change.
        """
        metadata = self.model.metadata
        model_identity = (
            fingerprint(self.model),
            self.model.input_size,
            (metadata.settings, metadata.categories),
        )
        venice_identity = None
        if self.reranking is not None:
            venice_identity = _compute_venice_identity(self.reranking.model)
        sam_identity = None if self.outliner is None else (SAM_FILE, self.outliner.input_size)
        settings = (self.dtype, self.mask_threshold, self.no_target_threshold)
        identity = repr((model_identity, venice_identity, sam_identity, settings))
        return f"{identity} cleaned" if self.clean_masks else identity

    def validate_expression(self, expression: str) -> bool:
        """Raise `InputError` if the model cannot tokenize `expression`.

        Returns:
            Whether the expression is truncated or contains an unknown word.
        """
        require_words(check_expression(expression))
        self.model.tokenizer.require_readable(expression)
        return self.model.tokenizer.loses_words(expression)

    def _iterate_batches(self, requests: Iterable[Request]) -> Iterator[list[_Sample]]:
        batch: list[_Sample] = []
        try:
            for request in requests:
                for sample in self._read_request(request):
                    batch.append(sample)
                    if len(batch) == EXPRESSION_BATCH_SIZE:
                        yield batch
                        batch = []
                if _reaches_image_limit(batch):
                    yield batch
                    batch = []
        except InputError:
            if batch:  # The requests before an invalid one still get their predictions.
                yield batch
            raise
        if batch:
            yield batch

    def _read_request(self, request: Request) -> list[_Sample]:
        """Validate a request, and decode and resize its image."""
        if not (isinstance(request, tuple | list) and len(request) == 2):
            raise InputError(
                f"requests must be pairs of an image and its expressions, got {request!r:.40}"
            )
        image_source, expressions = request
        if isinstance(expressions, str) or not isinstance(expressions, Iterable):
            expressions = [expressions]  # `check_expression` rejects anything but a string.
        expressions = list(expressions)
        lost_words_flags = [self.validate_expression(expression) for expression in expressions]
        image = read_image(image_source)
        if image is image_source:  # The caller may modify, seek or close it before its batch runs.
            image = image.copy()
        pixels = to_input_tensor(image, self.model.input_size)
        for expression in itertools.compress(expressions, lost_words_flags):
            cause = self.model.tokenizer.lost_words_description
            logger.warning(f"Words are lost from {expression!r:.80}, {cause}.")
        return [
            _Sample(image, pixels, expression, lost_words)
            for expression, lost_words in zip(expressions, lost_words_flags, strict=True)
        ]

    def _collate_samples(self, samples: Sequence[_Sample]) -> CollatedBatch:
        """Collate `samples`. If they all have one image, take its features from the cache."""
        images = [sample.pixels for sample in samples]
        batch = self.model.collate_expressions(images, [sample.expression for sample in samples])
        # Replaying the whole network as a CUDA graph is faster than running a part of it eagerly.
        if len(batch.images) > 1 or self.model.network.graphs.enabled:
            return batch
        image_features = self._feature_cache.get_features(images[0])
        return batch._replace(cached_features=CachedFeatures(image_features=image_features))

    def _predict_batch(self, samples: Sequence[_Sample]) -> list[SampleResult]:
        # For the open-vocabulary model, SAM refines only the selected mask, at the end of this
        # method. For other models, it refines all candidates in `_extract_candidates`.
        outliner = self.outliner if isinstance(self.model, OpenVocabularyModel) else None
        with torch.no_grad(), precision(self.device, self.dtype):
            if self.reranking is None and self.outliner is outliner:
                results = self.model.predict_samples(self._collate_samples(samples))
            else:
                results = self._select_candidates(*self._predict_candidates(samples))
            if outliner is None:
                return results
            return [
                outline_result(outliner, sample.image, result, self.no_target_threshold)
                for sample, result in zip(samples, results, strict=True)
            ]

    def _predict_candidates(
        self, samples: Sequence[_Sample]
    ) -> tuple[list[SampleResult], Candidates]:
        batch = self._collate_samples(samples)
        if isinstance(self.model, OpenVocabularyModel):
            return self.model.predict_candidates(batch)
        output = self.model.run_network(batch)
        results = BatchResult.from_output(output).split_samples(self.model.categories)
        return results, self._extract_candidates(samples, output)

    def _select_candidates(
        self, results: Sequence[SampleResult], candidates: Candidates
    ) -> list[SampleResult]:
        if self.reranking is None:  # Select the default candidate, whose mask SAM refined.
            return replace_predictions(results, apply_selection(candidates, candidates.default))
        selected, verdicts = self.reranking.rerank_candidates(candidates, self._model_fingerprint)
        selected_results = replace_predictions(results, selected)
        return [
            result._replace(venice=verdict)
            for result, verdict in zip(selected_results, verdicts, strict=True)
        ]

    def _extract_candidates(self, samples: Sequence[_Sample], output: Output) -> Candidates:
        if self.outliner is None:
            return from_hdc(output)
        objects = extract_hdc_objects(output)
        candidates_per_image = []
        start = 0
        for _, group in itertools.groupby(samples, lambda sample: id(sample.image)):
            stop = start + len(list(group))
            image_objects = FoundObjects(*(field[start:stop] for field in objects))
            candidates_per_image.append(self.outliner(samples[start].image, image_objects))
            start = stop
        return Candidates.concatenate(candidates_per_image)


def load_outliner(
    device: torch.device, dtype: torch.dtype, input_size: int = SAM_INPUT_SIZE
) -> Outliner:
    """Load SAM to refine object masks. Its weights are downloaded on first use."""
    sam = build_sam_model(str(SAM_FILE.download_directory()), input_size)
    _pack_sam(sam.to(device), dtype)
    return Outliner(sam, input_size)


def load_any_model(weights: StrPath) -> Model:
    """Load a model. Imports detectron2 only if the backbone or the class is in its registries."""
    weights = resolve_weights_path(weights, "model_final.pth")  # One request for an hf:// URL.
    if open_file := OpenVocabularyModelFile.read_if_open_vocabulary(weights):
        return open_file.build_model(OpenVocabularyModel, load_any_model(open_file.base))
    model_file = ModelFile.read(weights)
    has_builtin_backbone = model_file.cfg.MODEL.BACKBONE.NAME in BUILTIN_BACKBONES
    if has_builtin_backbone and not model_file.metadata.meta_architecture:
        return restore_open_vocabulary(load_plain_model(model_file), TunedOpenModel)
    from hdc_venice.d2 import load_model

    return load_model(model_file)


def _pack_sam(sam: nn.Module, dtype: torch.dtype) -> None:
    """Install SAM's fast inference layers for `dtype`. With int8, SAM stays in float32."""
    install_fast_layers(sam, torch.float32 if dtype == torch.int8 else dtype)


def _reaches_image_limit(samples: Sequence[_Sample]) -> bool:
    areas = {id(sample.pixels): sample.image.width * sample.image.height for sample in samples}
    return len(areas) >= IMAGE_BATCH_SIZE or sum(areas.values()) > MAX_BATCH_PIXELS


def _compute_venice_identity(venice: Venice) -> tuple[object, ...]:
    """Return what determines Venice's selection: its parameters, gate thresholds and buffers."""
    buffer_values = [buffer.tolist() for buffer in venice.buffers()]
    return fingerprint(venice), venice.gate, hash_to_hex(repr(buffer_values))
