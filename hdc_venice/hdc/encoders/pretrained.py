"""Pretrained encoders, from the Hugging Face hub, a directory or an original Swin file."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoBackbone,
    AutoConfig,
    AutoModel,
    AutoModelForTextEncoding,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, cached_file
from transformers.utils.logging import set_tqdm_hook

from hdc_venice.hdc.encoders.compatibility import (
    TEXT_REQUIREMENT,
    VISION_REQUIREMENT,
    reject_unsupported,
)
from hdc_venice.hdc.encoders.swin import STAGE_NAMES, Swin
from hdc_venice.hdc.encoders.towers import (
    find_model_class,
    find_tower_config_class,
    load_tower_from_parent,
    read_config,
)
from hdc_venice.hdc.encoders.vision import is_plain_vit
from hdc_venice.utils.errors import InputError, format_list, prefix_errors
from hdc_venice.weights import load_strictly, read_tensors, rename_key

SAM_FEATURE_STRIDES = (4, 8, 16)
# transformers patches `torch.nn.init` while it builds. Concurrent builds would leave it patched.
_BUILD_LOCK = threading.Lock()
# Regex rules that rename state-dict keys: from transformers' Swin to the original release, and from
# that to this package's `Swin`.
HUB_SWIN_TO_ORIGINAL = (
    (r"^swin\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", "patch_embed."),
    (r"^encoder\.", ""),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.self", "attn"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)
ORIGINAL_SWIN_TO_HDC = (
    (r"patch_embed\.proj", "embed"),
    (r"patch_embed\.norm", "embed_norm"),
    (r"layers\.(\d)\.blocks", r"stages.\1"),
    (r"layers\.(\d)\.downsample", r"merges.\1"),
    (r"\.attn\.proj\.", ".attention.project."),
    (r"\.attn\.relative_position_bias_table", ".attention.position_bias"),
    (r"\.attn\.qkv", ".attention.qkv"),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.1"),
)
# Unused Swin keys: tables that follow from the window size, and the classifier with its norm.
_UNUSED_KEY_SUFFIXES = ("relative_position_index", "attn_mask")
_UNUSED_KEY_PREFIXES = ("head.", "classifier.", "norm.", "layernorm.")


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    """Turn a failure to read the model `name` into an `InputError` that names it."""
    with prefix_errors(name):
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            if Path(name).is_dir():
                raise InputError(f"transformers cannot load this directory: {cause}") from error
            raise InputError(
                f"not a model directory, and could not be downloaded from the hub: {cause}"
            ) from error


def read_text_config_and_tokenizer(name: str) -> tuple[str, str]:
    """Return a text encoder's config and its tokenizer, each as JSON."""
    with reject_unsupported(name, TEXT_REQUIREMENT), _translate_load_errors(name):
        config = read_config(name)
        config = getattr(config, "text_config", None) or config
        if not hasattr(config, "vocab_size"):
            raise InputError(f"is a {config.model_type} model, but {TEXT_REQUIREMENT}")
        # `AutoTokenizer` gives SigLIP a SentencePiece tokenizer, which a model file cannot store.
        is_siglip = config.model_type == "siglip_text_model"
        tokenizer_class = PreTrainedTokenizerFast if is_siglip else AutoTokenizer
        tokenizer = tokenizer_class.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError("has no vocabulary: vocab.txt or tokenizer.json is missing")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("has no tokenizer.json. Choose an encoder with a fast tokenizer")
    return config.to_json_string(), tokenizer.backend_tokenizer.to_str()


def build_text_model(config_json: str, name: str = "") -> PreTrainedModel:
    """Build a text encoder, with the pretrained weights of `name` if that is given."""
    config = _parse_config(config_json)
    is_text_encoder = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    auto_class = AutoModelForTextEncoding if is_text_encoder else AutoModel
    model = _build_model(auto_class, config, name, optional_keys=("pooler.",))
    return model.get_encoder() if model.config.is_encoder_decoder else model


def read_vision_config(name: str) -> str:
    """Return a vision encoder's config as JSON, with its `image_mean` and `image_std`."""
    with _translate_load_errors(name):
        config = read_config(name)
        config = getattr(config, "vision_config", config)
        is_supported = is_plain_vit(config) or hasattr(config, "stage_names")
        drops_patches = hasattr(config, "mask_ratio")
        if not is_supported or drops_patches:
            raise InputError(f"is a {config.model_type} model, but {VISION_REQUIREMENT}")
        if not is_plain_vit(config):
            config.out_features = config.stage_names[-len(STAGE_NAMES) :]
        normalization = _read_normalization(name)
    return json.dumps(json.loads(config.to_json_string(use_diff=False)) | normalization)


def _read_normalization(name: str) -> dict[str, list[float]]:
    """Return the `image_mean` and `image_std` of an encoder's image processor, for RGB values
    from 0 to 1. The result is empty if the encoder has no processor file."""
    if not any(
        cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
        for filename in (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME)
    ):
        return {}
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    max_value = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean = processor.image_mean if processor.do_normalize else 0
    std = processor.image_std if processor.do_normalize else 1
    return {
        "image_mean": (np.broadcast_to(mean, 3) / max_value).tolist(),
        "image_std": (np.broadcast_to(std, 3) / max_value).tolist(),
    }


def build_vision_model(config_json: str, name: str = "") -> PreTrainedModel:
    """Build a vision encoder, with the pretrained weights of `name` if that is given."""
    config = _parse_config(config_json)
    if not is_plain_vit(config):
        # A backbone adds a norm after each stage, which pretrained weights do not include.
        return _build_model(AutoBackbone, config, name, optional_keys=("hidden_states_norms.",))
    model = _build_model(AutoModel, config, name, optional_keys=("pooler.",))
    model.pooler = torch.nn.Identity()  # Some models call it without checking for None.
    return model


def build_sam_model(name: str, input_size: int) -> PreTrainedModel:
    """Build SAM 2.1 tiny with the weights of `name`, for square images of side `input_size`."""
    config = AutoConfig.for_model("sam2")  # The default config is that of the tiny model.
    config.prompt_encoder_config.image_size = input_size
    config.vision_config.backbone_feature_sizes = [
        [input_size // stride] * 2 for stride in SAM_FEATURE_STRIDES
    ]
    return _build_model(AutoModel, config, name, optional_keys=())


def rename_to_current_keys(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename stored weights to the names that the installed transformers uses."""
    with _BUILD_LOCK, _hide_progress_bars():
        loaded_model, loading_info = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=weights,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # Drop the keys that `from_pretrained` initialized randomly, so that strict loading reports
    # them as missing.
    initialized_keys = set(loading_info["missing_keys"])
    initialized_keys.update(key for key, *_ in loading_info["mismatched_keys"])
    return {
        key: entry
        for key, entry in loaded_model.state_dict().items()
        if key not in initialized_keys
    }


def _parse_config(config_json: str) -> PreTrainedConfig:
    # Drop keys such as "attn_implementation", which can name code on the hub that would then run.
    settings = {
        key: entry for key, entry in json.loads(config_json).items() if "implementation" not in key
    }
    try:
        if config_class := find_tower_config_class(settings.get("model_type", "")):
            return config_class(**settings)
        return AutoConfig.for_model(**settings)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"this release of transformers cannot build a {settings.get('model_type')} encoder. "
            "Upgrade transformers"
        ) from error


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the progress bars of loading. Download progress bars stay visible."""
    previous_hook = set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


def _build_model(
    auto_class: Any, config: PreTrainedConfig, name: str, optional_keys: tuple[str, ...]
) -> PreTrainedModel:
    """Build `config` with a transformers `auto_class`, and load the weights of `name` if given.

    Only weights whose keys contain one of `optional_keys` may be missing. A pooler whose weights
    are missing is set to None.
    """
    with (
        _BUILD_LOCK,
        _hide_progress_bars(),
        _translate_load_errors(name) if name else nullcontext(),
    ):
        model_class = find_model_class(auto_class, config)
        if not name:
            return model_class._from_config(config, dtype=torch.float32)
        model, loading_info = model_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
        missing_keys = loading_info["missing_keys"]
        if _drop_keys(missing_keys, optional_keys):
            tower_and_keys = load_tower_from_parent(name, model_class, dtype=torch.float32)
            model, missing_keys = tower_and_keys or (model, missing_keys)
        if required_keys := _drop_keys(missing_keys, optional_keys):
            raise InputError(f"lacks the weights {format_list(required_keys)}")
    if any("pooler." in key for key in missing_keys):
        model.pooler = None
    return model


def _drop_keys(keys: Iterable[str], substrings: tuple[str, ...]) -> list[str]:
    """Return the sorted `keys` that contain none of `substrings`."""
    return sorted(key for key in keys if not any(substring in key for substring in substrings))


def load_swin(swin: Swin, name: str) -> None:
    """Load every weight of `swin` from a file, a directory or a hub repository."""
    path = name if Path(name).suffix in (".pth", ".pt") else _resolve_weight_file(name)
    checkpoint = read_tensors(path)
    state: dict[str, Tensor] = {}
    for key, value in checkpoint.get("model", checkpoint).items():
        key = rename_key(key, HUB_SWIN_TO_ORIGINAL)
        if not (key.startswith(_UNUSED_KEY_PREFIXES) or key.endswith(_UNUSED_KEY_SUFFIXES)):
            state[key] = value
    # The hub's files have separate query, key and value projections.
    for key in [key for key in state if ".attn.query." in key]:
        projections = [state.pop(key.replace("query", role)) for role in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(projections)
    if swin.place is not None:  # A zero position embedding keeps the pretrained features.
        state["place.weight"] = torch.zeros_like(swin.place.weight)
    with prefix_errors(name):
        load_strictly(swin, {rename_key(key, ORIGINAL_SWIN_TO_HDC): state[key] for key in state})


def _resolve_weight_file(name: str) -> str:
    if Path(name).is_file():
        return name
    with _translate_load_errors(name):
        for filename in ("model.safetensors", "pytorch_model.bin"):
            path = cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
            if path:
                return path
        raise InputError("has no model.safetensors")
