"""Saving a model to a model file, and loading it from one."""

import logging
from collections.abc import Callable

from fvcore.common.config import CfgNode
from torch import Tensor

from hdc_venice.config.parts import PART_SLOTS, get_custom_parts
from hdc_venice.hdc.build import build_model_arguments
from hdc_venice.hdc.checkpoint.model_file import TEXT_PREFIX, VISION_PREFIX, ModelFile
from hdc_venice.hdc.checkpoint.skip_init import SkipInit
from hdc_venice.hdc.encoders.pretrained import rename_to_current_keys
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.open_vocabulary.finetuning.model import TunedOpenModel
from hdc_venice.hdc.open_vocabulary.model import require_closed_vocabulary
from hdc_venice.utils.errors import InputError, format_list, prefix_errors
from hdc_venice.utils.files import StrPath
from hdc_venice.weights import load_strictly

logger = logging.getLogger(__name__)


def save_model(model: Model, path: StrPath) -> None:
    """Write the one file that `Predictor` needs."""
    require_closed_vocabulary(model, "`save_model`")
    if isinstance(model, TunedOpenModel):
        model = model.tuned_model  # Its metadata suffices to restore the open-vocabulary heads.
    ModelFile("", model.state_dict(), model.metadata).write(path)


def load_plain_model(file: ModelFile) -> Model:
    """Load a model that has a built-in backbone, without detectron2."""
    return build_and_load(lambda: Model(**build_model_arguments(file.cfg, stored=file)), file)


def build_and_load[AnyModel: Model](build: Callable[[], AnyModel], file: ModelFile) -> AnyModel:
    """Call `build` and load all weights of `file`. The model is on the CPU, in evaluation mode."""
    with prefix_errors(file.path):
        with SkipInit():
            model = build()
        load_strictly(model, _read_state_dict(file, model))
    return model.eval()


def load_initial_weights(file: ModelFile, model: Model, cfg: CfgNode) -> None:
    """Load the weights of `file` into `model`, which was built from `cfg`, for fine-tuning.

    If the categories differ, the layers that depend on them keep their random initialization. So
    do an instance head that the file lacks, and the new layers of a custom part or subclass.
    """
    weights = _adapt_to_custom_classes(_read_state_dict(file, model), file, model, cfg)
    new_layer_prefixes = model.network.get_new_layer_prefixes(
        has_new_categories=model.metadata.categories != file.metadata.categories,
        had_instance_head=bool(file.cfg.MODEL.HDC.INSTANCES),
    )
    prefixes = tuple(f"network.{prefix}" for prefix in new_layer_prefixes)
    if prefixes:
        weights |= {
            key: value for key, value in model.state_dict().items() if key.startswith(prefixes)
        }
        logger.info(
            f"{file.path} has other categories or no such head, so these layers start afresh: "
            + ", ".join(f"{prefix}*" for prefix in prefixes)
        )
    try:
        load_strictly(model, weights)
    except InputError as error:
        # A differing config key explains more than a list of weights.
        file.require_same_architecture(cfg)
        raise InputError(f"{file.path}: {error}") from error


def _adapt_to_custom_classes(
    weights: dict[str, Tensor], file: ModelFile, model: Model, cfg: CfgNode
) -> dict[str, Tensor]:
    """Return `weights`, with the layers that `model` has where its classes differ from the file's.

    A replaced part keeps each stored weight whose key and shape fit. Another subclass of `HDC`
    may add and remove weights, but not reshape them.
    """
    parts = get_custom_parts(cfg)
    stored_parts = get_custom_parts(file.cfg)
    has_new_categories = model.metadata.categories != file.metadata.categories
    part_prefixes = tuple(
        PART_SLOTS[slot].state_prefix
        for slot in parts | stored_parts
        if has_new_categories or parts.get(slot) != stored_parts.get(slot)
    )
    is_other_class = model.metadata.meta_architecture != file.metadata.meta_architecture
    prefixes = ("",) if is_other_class else part_prefixes
    model_state = model.state_dict()
    new_weights = {
        key: value
        for key, value in model_state.items()
        if (key.startswith(prefixes) and key not in weights)
        or (key.startswith(part_prefixes) and weights[key].shape != value.shape)
    }
    unused_keys = [key for key in weights if key.startswith(prefixes) and key not in model_state]
    if new_weights:
        logger.info(f"{file.path} lacks {format_list(new_weights)}, so these start afresh.")
    if unused_keys:
        logger.info(f"The model does not use {format_list(unused_keys)} of {file.path}.")
    return {key: value for key, value in weights.items() if key not in unused_keys} | new_weights


def _read_state_dict(file: ModelFile, model: Model) -> dict[str, Tensor]:
    """Return the weights of `file`, with the encoder keys of the installed transformers version."""
    weights = file.load_all_weights()
    for prefix in (TEXT_PREFIX, VISION_PREFIX):
        stored_keys = [key for key in weights if key.startswith(prefix)]
        model_keys = {key for key in model.state_dict() if key.startswith(prefix)}
        if model_keys.issuperset(stored_keys) or model_keys.issubset(stored_keys):
            continue  # No key was renamed.
        encoder_state = {key.removeprefix(prefix): weights.pop(key) for key in stored_keys}
        encoder = model.get_submodule(prefix.removesuffix("."))
        for key, value in rename_to_current_keys(encoder, encoder_state).items():
            if prefix + key in model_keys:
                weights[prefix + key] = value
    return weights
