"""Converting the checkpoint and the feature caches that the Venice-H1 authors released."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hdc_venice.ops.signature.reference import GRID_SIZES
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import StrPath
from hdc_venice.venice.features import FEATURE_GROUPS, NUM_MASK_FEATURES, NUM_SCALAR_FEATURES
from hdc_venice.venice.fitting.cache import build_cache
from hdc_venice.venice.gate import Gate
from hdc_venice.venice.model import Host, Venice
from hdc_venice.venice.recipe import Recipe
from hdc_venice.venice.samples import CAPTION_BYTES, Samples, compute_image_keys
from hdc_venice.weights import load_strictly

# The keys of the authors' cache, in the column order of `Features.values`.
_SCALAR_KEYS = ("mask_mean", "mask_max", "mask_area", "mask_std", "det_scores")
_GRID_KEYS = tuple(
    f"{prefix}_{size}" for size in GRID_SIZES for prefix in ("grid_mean", "grid_max", "boundary")
)
_FEATURE_KEYS = ("query_feat", *_SCALAR_KEYS, *_GRID_KEYS)
_CACHE_KEYS = (*_FEATURE_KEYS, "query_ious")
# The shapes of these two weights determine the network's sizes.
_QUERY_WEIGHT_KEY = "query_encoder.0.weight"
_FAILURE_WEIGHT_KEY = "failure_encoder.0.weight"


def is_released_cache(content: Mapping[str, Any]) -> bool:
    return "query_ious" in content


def is_released_reranker(state_dict: Mapping[str, Tensor]) -> bool:
    return any(key.startswith("query_encoder.") for key in state_dict)


def convert_checkpoint(content: Mapping[str, Any], state_dict: Mapping[str, Tensor]) -> Venice:
    """Build a `Venice` from the authors' checkpoint `content` and the `state_dict` in it."""
    if "query_encoder.net.0.weight" in state_dict:
        raise InputError(
            "holds the network of the authors' package, not their published one. Import the "
            "checkpoint that they published instead"
        )
    settings = {**content, **content.get("config", {})}
    missing_keys = [
        key for key in (_QUERY_WEIGHT_KEY, _FAILURE_WEIGHT_KEY) if key not in state_dict
    ]
    if "tau" not in settings:
        missing_keys.append("tau")
    if missing_keys:
        raise InputError(f"lacks {format_list(missing_keys)}")
    hidden_dim, num_inputs = state_dict[_QUERY_WEIGHT_KEY].shape
    _, num_failure_inputs = state_dict[_FAILURE_WEIGHT_KEY].shape
    if settings.get("use_grid", num_inputs > NUM_MASK_FEATURES):
        feature_groups = tuple(group for group in FEATURE_GROUPS if group != "relations")
        embedding_size = num_inputs - NUM_MASK_FEATURES
    else:
        feature_groups = ("embedding",)
        embedding_size = num_inputs - NUM_SCALAR_FEATURES
    layer_ids = {key.split(".")[2] for key in state_dict if key.startswith("transformer.layers.")}
    recipe = Recipe(
        features=feature_groups,
        standardize=False,
        width=hidden_dim,
        layers=len(layer_ids),
        heads=settings.get("n_heads", 8),
        failure_margin=0.0,
        members=1,
    )
    # The failure encoder reads three pooled vectors, and two scalars for each candidate.
    num_candidates = (num_failure_inputs - 3 * hidden_dim) // 2
    venice = Venice(recipe, Host(num_candidates, embedding_size))
    identity_standardization = {"centre": torch.zeros(num_inputs), "spread": torch.ones(num_inputs)}
    load_strictly(venice.get_member(0), {**identity_standardization, **state_dict})
    venice.gate = convert_gate(
        tau=settings["tau"],
        temperature=settings.get("temp", 1.0),
        margin=settings.get("margin_pred", 0.02),
        gap=settings.get("margin_gap", 0.0),
    )
    venice.summary = "Imported from the authors' checkpoint, with its gate."
    return venice


def convert_gate(tau: float, temperature: float, margin: float, gap: float) -> Gate:
    """Convert the authors' test, sigmoid(z / temperature) > tau, to a threshold on sigmoid(z)."""
    threshold = tau
    if 0 < tau < 1:
        threshold = 1 / (1 + math.exp(-temperature * math.log(tau / (1 - tau))))
    return Gate(float(threshold), float(margin), float(gap))


def convert_cache(content: Mapping[str, Any], directory: StrPath, source: str) -> None:
    """Write the authors' cache `content` to `directory`, in the format of `build_cache`.

    It has no image identifiers, so each row counts as a separate image.
    """
    _validate_cache(content)
    num_samples = content["query_ious"].shape[0]

    def produce_samples(indices: range) -> list[Samples]:
        tensors = {key: content[key][indices.start : indices.stop] for key in _CACHE_KEYS}
        values = torch.cat([torch.atleast_3d(tensors[key]).half() for key in _FEATURE_KEYS], 2)
        ious = tensors["query_ious"].float()
        if not (values.isfinite().all() and ious.isfinite().all()):
            raise InputError(f"rows {indices.start} to {indices.stop - 1} contain NaN or infinity")
        samples = Samples(
            values=values,
            no_target=torch.zeros_like(ious, dtype=torch.bool),
            valid=torch.ones_like(ious, dtype=torch.bool),
            default=tensors["det_scores"].argmax(1),
            ious=ious,
            images=compute_image_keys(f"{source} {index}" for index in indices),
            thumbnails=torch.zeros(len(indices), ious.shape[1] + 1, 0, dtype=torch.uint8),
            captions=torch.zeros(len(indices), CAPTION_BYTES, dtype=torch.uint8),
        )
        return [samples]

    build_cache(directory, num_samples, produce_samples, source=source)


def _validate_cache(content: Mapping[str, Any]) -> None:
    missing_keys = [key for key in _CACHE_KEYS if not isinstance(content.get(key), Tensor)]
    if missing_keys:
        raise InputError(f"lacks {format_list(missing_keys)}")
    iou_shape = content["query_ious"].shape
    trailing_shapes = {"query_feat": content["query_feat"].shape[-1:]}
    for size in GRID_SIZES:
        trailing_shapes[f"grid_mean_{size}"] = (size**2,)
        trailing_shapes[f"grid_max_{size}"] = (size**2,)
    mismatched_keys = [
        key
        for key in _CACHE_KEYS
        if content[key].shape != (*iou_shape[:2], *trailing_shapes.get(key, ()))
    ]
    if mismatched_keys:
        raise InputError(
            f"the shapes of {format_list(mismatched_keys)} do not match the shape "
            f"{list(iou_shape)} of query_ious"
        )
