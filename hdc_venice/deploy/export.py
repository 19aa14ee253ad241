"""Exporting HDC, with or without Venice, to ONNX with standard operators only.

Venice is the re-ranker of a model's candidate masks. Of the pretrained models, `hdc-open` has an
open vocabulary, and `starter` has fixed categories.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hdc_venice.deploy.exportable_open_model import ExportableOpenModel, OpenModelOutputs
from hdc_venice.deploy.tracing_errors import reject_untraceable
from hdc_venice.hdc.batch import CollatedBatch
from hdc_venice.hdc.checkpoint.model_zoo import DEFAULT_MODEL, STARTER_MODEL
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.network import CachedFeatures
from hdc_venice.hdc.open_vocabulary.finetuning.model import reject_tuned_open_model
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.result import BatchResult
from hdc_venice.predictor import load_any_model
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, open_atomic
from hdc_venice.venice import Venice
from hdc_venice.venice.hosts import from_hdc
from hdc_venice.venice.reranking import apply_selection
from hdc_venice.weights import fingerprint

logger = logging.getLogger(__name__)

OPSET_VERSION = 20
INPUT_NAMES = ("images", "token_ids", "attention_mask")
OUTPUT_NAMES = ("logits", "no_target", "no_target_prob", "counts")
INSTANCE_OUTPUT_NAMES = ("instance_logits", "instance_scores")
EMPTY_MASK_OFFSET = 1e4  # Subtracted from the logits of unselected instances, to empty their masks.

# The shapes to trace with. `torch.export` would treat a size of 1 as a constant.
_EXAMPLE_BATCH_SIZE = 2
_EXAMPLE_TOKEN_COUNT = 5


class ExportableModel(nn.Module):
    """A model and its optional Venice, with only tensors as inputs and outputs."""

    def __init__(self, model: Model, venice: Venice | None) -> None:
        super().__init__()
        self.model = model
        self.venice = venice

    @property
    def output_names(self) -> tuple[str, ...]:
        if self.model.network.predicts_instances:
            return OUTPUT_NAMES + INSTANCE_OUTPUT_NAMES
        return OUTPUT_NAMES

    def forward(
        self, images: Tensor, token_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the tensors that `output_names` lists, with the same meaning as in `Prediction`.

        Where `no_target` is True the mask is empty, although `logits` may be positive.

        Args:
            images: (B, H, W, 3) uint8 RGB.
            token_ids, attention_mask: (B, T) int64.
        """
        max_length = self.model.tokenizer.max_length
        if max_length:  # Pad or truncate to exactly this length.
            token_ids = F.pad(token_ids, (0, max_length))[:, :max_length]
            attention_mask = F.pad(attention_mask, (0, max_length))[:, :max_length]
        batch = CollatedBatch(
            images=images.permute(0, 3, 1, 2).float(),
            token_ids=token_ids,
            attention_mask=attention_mask > 0,
            image_indices=None,
            cached_features=CachedFeatures(),
            truth=None,
        )
        output = self.model.run_network(batch)
        result = BatchResult.from_output(output)
        if self.venice is not None:
            candidates = from_hdc(output)
            selection = self.venice(candidates)
            result = result.replace_prediction(apply_selection(candidates, selection.choice))
        no_target = result.no_target | (result.logits.amax((1, 2)) <= 0)
        outputs = [result.logits, no_target, result.no_target_prob, result.counts]
        if self.model.network.predicts_instances:
            offsets = EMPTY_MASK_OFFSET * ~result.instance_chosen[..., None, None]
            outputs += [result.instance_logits - offsets, result.instance_scores]
        return tuple(outputs)


def export_model(
    weights: StrPath | None,
    venice: StrPath | Literal[False] | None,
    output_path: Path,
    expressions: Sequence[str] = (),
) -> None:
    """Write one ONNX file. Its metadata holds the categories, and the tokenizer or `expressions`.

    Args:
        weights: a model's name, file or hf:// URL. None selects `hdc-open` if there are
            `expressions`, and otherwise `starter`.
        venice: the file or the name of a Venice to include in the graph, if any.
        expressions: those to build into the graph of an open-vocabulary model. The graph of any
            other model takes them at run time.
    """
    if weights is None and not expressions:
        logger.info(f"Exporting {STARTER_MODEL}. To export {DEFAULT_MODEL}, give expressions.")
        weights = STARTER_MODEL
    elif weights is None:
        weights = DEFAULT_MODEL
    if OpenVocabularyModelFile.read_if_open_vocabulary(weights):
        model_proto = _export_open_model(weights, venice, expressions)
    else:
        model_proto = _export_tokenized_model(weights, venice, expressions)
    for node in model_proto.graph.node:
        node.ClearField("metadata_props")  # These hold stack traces, which contain local paths.
    with open_atomic(output_path) as file:
        file.write(model_proto.SerializeToString())


def _export_open_model(
    weights: StrPath, venice: StrPath | Literal[False] | None, expressions: Sequence[str]
) -> Any:
    """Return the `onnx.ModelProto` that maps one image to the results of `expressions`."""
    from onnxscript.optimizer import fold_constants, remove_unused_nodes  # An optional dependency.

    if not expressions:
        raise InputError(
            f"{weights}: its graph has fixed expressions, so give at least one, as in `hdc-venice "
            'export --output sky.onnx "the sky"`. To pass expressions at run time, export starter'
        )
    if venice:
        raise InputError(f"{weights} cannot be exported with Venice. Omit --venice")
    model = load_any_model(weights)
    assert isinstance(model, OpenVocabularyModel)
    exportable = ExportableOpenModel(model, expressions)
    with prefix_errors(weights), reject_untraceable(model):
        program = export_to_onnx(
            exportable,
            (exportable.example_images,),
            input_names=INPUT_NAMES[:1],
            output_names=OpenModelOutputs._fields,
        )
    # Otherwise, onnxruntime logs a warning for each constant that it cannot fold.
    fold_constants(program.model)
    remove_unused_nodes(program.model)
    program.model.metadata_props.update(
        expressions=json.dumps(list(expressions)), categories=json.dumps(exportable.categories)
    )
    return program.model_proto


def _export_tokenized_model(
    weights: StrPath, venice: StrPath | Literal[False] | None, expressions: Sequence[str]
) -> Any:
    """Return the `onnx.ModelProto` that maps a batch of images and tokens to their results."""
    model = load_any_model(weights)
    reject_tuned_open_model(model, "export")
    if expressions:
        raise InputError(
            f"{weights}: its graph takes expressions at run time, so omit {expressions[0]!r:.40}. "
            f"Only {DEFAULT_MODEL} is exported with fixed expressions"
        )
    if model.metadata.meta_architecture and "forward" in vars(type(model)):
        logger.warning(
            f"The export does not include {model.metadata.meta_architecture}.forward. If that "
            "changes predictions, move the change to `run_network`."
        )
    venice_model = None
    if venice:
        venice_model = Venice.load(venice)
        actual_host = venice_model.host._replace(fingerprint=fingerprint(model))
        with prefix_errors(venice):
            venice_model.host.require_compatible(actual_host)
    exportable = ExportableModel(model, venice_model)
    images = torch.zeros(_EXAMPLE_BATCH_SIZE, *model.input_size, 3, dtype=torch.uint8)
    token_ids = torch.ones(_EXAMPLE_BATCH_SIZE, _EXAMPLE_TOKEN_COUNT, dtype=torch.int64)
    dynamic = torch.export.Dim.DYNAMIC
    with prefix_errors(weights), reject_untraceable(model):
        program = export_to_onnx(
            exportable,
            (images, token_ids, torch.ones_like(token_ids)),
            dynamic_shapes=({0: dynamic}, {0: dynamic, 1: dynamic}, {0: dynamic, 1: dynamic}),
            input_names=INPUT_NAMES,
            output_names=exportable.output_names,
        )
    program.model.metadata_props.update(
        tokenizer=model.tokenizer.serialize_for_export(), categories=json.dumps(model.categories)
    )
    model_proto = program.model_proto
    for value_info in model_proto.graph.input:
        _name_dynamic_axes(value_info.type.tensor_type.shape.dim, ("batch", "tokens"))
    for value_info in model_proto.graph.output:
        _name_dynamic_axes(value_info.type.tensor_type.shape.dim, ("batch",))
    return model_proto


def export_to_onnx(
    module: nn.Module,
    example_inputs: tuple[Tensor, ...],
    *,
    dynamic_shapes: tuple[Any, ...] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Any:
    """Freeze and trace `module`, and return a `torch.onnx.ONNXProgram`."""
    module.eval().requires_grad_(False)
    with _AdaptiveMaxPoolReplacement():
        traced = torch.export.export(module, example_inputs, dynamic_shapes=dynamic_shapes)
    return torch.onnx.export(
        traced,
        input_names=input_names,
        output_names=output_names,
        opset_version=OPSET_VERSION,
        verbose=False,
        optimize=False,  # It would double the export time, and runtimes optimize on loading.
    )


def _name_dynamic_axes(axes: Sequence[Any], names: Sequence[str]) -> None:
    """Rename the leading `axes` of an ONNX shape, except those with a static size."""
    for axis, name in zip(axes, names, strict=False):
        if axis.dim_param:
            axis.dim_param = name


class _AdaptiveMaxPoolReplacement(TorchFunctionMode):
    """Replaces `F.adaptive_max_pool2d`, which ONNX lacks, by `_max_pool_by_gathering`."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is F.adaptive_max_pool2d:
            return _max_pool_by_gathering(*args)
        return function(*args, **(kwargs or {}))


def _max_pool_by_gathering(x: Tensor, grid_size: int) -> Tensor:
    """(B, C, H, W) -> (B, C, grid_size, grid_size), over the cells of torch's adaptive pooling."""
    cell_indices = torch.arange(grid_size)[:, None]
    for axis in (2, 3):
        size = x.shape[axis]
        first_indices = cell_indices * size // grid_size
        last_indices = ((cell_indices + 1) * size - 1) // grid_size
        max_cell_size = size // grid_size + 2
        # A smaller cell repeats its last pixel.
        indices = (first_indices + torch.arange(max_cell_size)).minimum(last_indices)
        x = x.index_select(axis, indices.flatten()).unflatten(axis, (grid_size, -1)).amax(axis + 1)
    return x
