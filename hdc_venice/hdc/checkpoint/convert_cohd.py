"""Converting the checkpoints that HDC's authors released under the name CoHD."""

import bisect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hdc_venice.data.coco import SUPERCATEGORIES
from hdc_venice.hdc.encoders.pretrained import ORIGINAL_SWIN_TO_HDC
from hdc_venice.utils.files import read_json
from hdc_venice.weights import rename_key, require_state_dict

# Applied in order, so a pattern may match the result of an earlier rule.
_RENAME_RULES = (
    (r"^text_encoder\.", "text.bert."),
    (r"^backbone\.norm(\d)", r"fusion.norms.\1"),
    (r"^backbone\.layers\.(\d)\.fusion\.(image_lang_att\.)?", r"fusion.stages.\1."),
    (r"\.f_(query|key|value)\.0", r".\1"),
    (r"\.W\.0", ".language"),
    (r"\.vis_project\.0", ".vision"),
    (r"\.project_mm\.0", ".mix"),
    (r"^backbone\.layers\.(\d)\.res_gate\.0", r"fusion.gates.\1.0"),
    (r"^backbone\.layers\.(\d)\.res_gate\.2", r"fusion.gates.\1.1"),
    *ORIGINAL_SWIN_TO_HDC,
    (r"^sem_seg_head\.pixel_decoder\.(transformer\.(encoder\.)?)?", "pixel_decoder."),
    (r"\.input_proj\.", ".inputs."),
    (r"self_attn\.(?:sampling_|attention_)?(offsets|weights|value)(_proj)?", r"\1"),
    (r"self_attn\.output_proj", "project"),
    (r"\.linear1", ".mlp.0"),
    (r"\.linear2", ".mlp.1"),
    (r"adapter_1", "lateral"),
    (r"layer_1", "smooth"),
    (r"(lateral|smooth)\.norm", r"\1_norm"),
    (r"mask_features", "output"),
    (r"^sem_seg_head\.predictor\.", ""),
    (r"^query_feat\.proj", "queries.project"),
    (r"^level_embed\.weight", "decoder.level_embed"),
    (r"^decoders\.(\d)\.layers", r"decoder.levels.\1"),
    (r"sdm_att\.out_proj\.layers", "stq.summarize"),
    (r"sdm_att\.vis_", "stm.vision_"),
    (r"sdm_att\.lang_", "stm.language_"),
    (r"cross_att\.proj", "stq.attention.project"),
    (r"cross_att\.q", "stq.attention.query"),
    (r"cross_att", "stq.attention"),
    (r"([._])k\.", r"\1key."),
    (r"([._])v\.", r"\1value."),
    (r"^(decoder\.levels\.\d\.\d)\.out_proj", r"\1.stq.output"),
    (r"^(decoder\.levels\.\d\.\d)\.norm2", r"\1.stq.norms.0"),
    (r"^(decoder\.levels\.\d\.\d)\.norm3", r"\1.stq.norms.1"),
    (r"^(decoder\.levels\.\d\.\d)\.norm4", r"\1.stq.norms.2"),
    (r"^query_update_block", "decoder.reactivations"),
    (r"attn1\.out_proj", "attention.project"),
    (r"attn1\.in_proj_", "attention.packed."),
    (r"^dha\.level_gating\.0", "kernels.level_gate"),
    (r"^dha\.token_gates\.(\d)\.fc\.0", r"kernels.row_gates.\1.0"),
    (r"^dha\.token_gates\.(\d)\.fc\.2", r"kernels.row_gates.\1.1"),
    (r"^mask_embed\.layers", "kernels.head.0"),
    (r"^class_embed", "kernels.head.1"),
    (r"^counting_head\.proj\.layers", "counting.count"),
    (r"^nt_embed\.layers", "counting.existence"),
)
# Buffers that are recomputed, and biases that a norm or a softmax cancels.
_UNUSED_KEY_PATTERN = re.compile(
    r"(relative_position_index|position_ids|position_embed\.embeddings|image_lang_att\..*\.bias)$"
)
_SWIN_SIZE_BY_CHANNELS = {96: "tiny", 128: "base"}
# The COCO category id with which each supercategory after the first begins.
_SUPERCATEGORY_FIRST_IDS = (2, 10, 16, 26, 34, 44, 52, 62, 72, 78, 84)
_COCO_IDS = frozenset(map(str, range(1, 91)))


def convert_key(released_key: str) -> str:
    return rename_key(released_key, _RENAME_RULES)


def convert_state_dict(released_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the authors' state dict into that of a `Network`."""
    state = {}
    for released_key, value in released_state.items():
        if _UNUSED_KEY_PATTERN.search(released_key):
            continue
        key = convert_key(released_key)
        if ".packed." in key:  # `nn.MultiheadAttention` concatenates its three projections.
            for projection, chunk in zip(("query", "key", "value"), value.chunk(3), strict=True):
                state[key.replace("packed", projection)] = chunk
        elif set(value.shape[2:]) == {1}:  # A convolution of kernel size 1 becomes a linear layer.
            state[key] = value.flatten(1)
        else:
            state[key] = value
    return state


def extract_state_dict(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights in any trainer's checkpoint, without the prefix of `DataParallel`."""
    state = content.get("model", content)
    require_state_dict(state)
    return {key.removeprefix("module."): value for key, value in state.items()}


def detect_swin_size(content: Mapping[str, Any]) -> str | None:
    """Return "tiny" or "base" for a checkpoint of the authors, or None for anything else."""
    state = content.get("model", content)
    if not isinstance(state, Mapping):
        return None
    for key, value in state.items():
        if str(key).removeprefix("module.") == "backbone.patch_embed.proj.weight":
            return _SWIN_SIZE_BY_CHANNELS.get(len(value))
    return None


def read_count_classes(directory: Path) -> tuple[str, ...]:
    """Return the names of the count classes, from the authors' two tables in `directory`.

    Unless the tables map the classes one-to-one to COCO's supercategories, each class is named
    after its index.
    """
    class_indices = list(range(len(SUPERCATEGORIES)))
    try:
        pairs = _read_class_supercategories(directory)
    except (ValueError, LookupError, TypeError, AttributeError):
        pairs = set()
    names = dict(sorted(pairs))
    if list(names) == class_indices and len(set(names.values())) == len(pairs):
        return tuple(names.values())
    return tuple(map(str, class_indices))


def _read_class_supercategories(directory: Path) -> set[tuple[int, str]]:
    """Return the (count class, supercategory) of every COCO category in the authors' tables."""
    category_indices = read_json(directory / "cateid2coco.json")
    count_classes = read_json(directory / "cocoidtosuper.json")
    pairs = set()
    for coco_id, category_index in category_indices.items():
        # Any other id stands for "no target", which the count head does not count.
        if coco_id in _COCO_IDS:
            count_class = int(count_classes[str(category_index)][0])
            supercategory_index = bisect.bisect(_SUPERCATEGORY_FIRST_IDS, int(coco_id))
            pairs.add((count_class, SUPERCATEGORIES[supercategory_index]))
    return pairs
