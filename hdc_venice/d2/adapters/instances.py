"""The adapter `instances`, for any model that returns `Instances` with masks.

It converts the results of that model, the host, to the candidates that the Venice re-ranker selects
from.

A candidate is a subset of an image's detections. To give every image the same N candidates, the
detections are assigned to Q = K + 2 slots: one for each of the K highest scores, one for all
further detections of the host's prediction, and one for the others, which no candidate contains.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks, Instances
from torch import Tensor

from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.venice import Candidates

MASK_SIZE = 128  # The height and width of a candidate's logits.
# Binarizes `pred_masks` that hold probabilities.
MASK_THRESHOLD = 0.5
MAX_LOGIT = 6.0  # The logit of a pixel that a mask covers completely.
NO_TARGET_INDEX = 1  # The index of the empty candidate in the result of `_list_subsets`.


class _Slots(NamedTuple):
    """One image's detections by slot. All values are 0 in an empty slot."""

    coverage: Tensor  # (Q, MASK_SIZE, MASK_SIZE) the fraction of each pixel that the masks cover
    scores: Tensor  # (Q) the highest score
    is_used: Tensor  # (Q) bool
    is_predicted: Tensor  # (Q) bool, True on the slots of the host's prediction


@dataclass(frozen=True)
class InstancesAdapter:
    """Converts a model's results to `Candidates`, and applies a selection to those results.

    Args:
        num_ranked: K, the number of detections that can be kept or removed individually.
        union_above: the host's prediction is the detections with a higher score. None: all.
    """

    num_ranked: int
    union_above: float | None = None

    def __post_init__(self) -> None:
        if self.num_ranked < 1:
            raise InputError(f"MODEL.VENICE.DETECTIONS must be at least 1, got {self.num_ranked}")

    @torch.no_grad()
    def __call__(self, results: object) -> Candidates:
        """Build candidates from a list of `Instances`, or of dictionaries with `instances`."""
        batch = [result["instances"] for result in to_result_dicts(results)]
        batch_scores = [_get_scores(instances) for instances in batch]
        device = max(batch_scores, key=len).device
        with torch.autocast(device.type, enabled=False):
            return Candidates.concatenate(
                [
                    self._build_candidates(self._fill_slots(instances, scores.to(device)))
                    for instances, scores in zip(batch, batch_scores, strict=True)
                ]
            )

    def update_result(self, result: dict[str, Any]) -> None:
        """Keep the `instances` in the slots that `instance_chosen` flags, in the host's order.

        The original detections move to `host_instances`. `instance_chosen` and Venice's `objects`
        are converted from one flag per slot to one flag per original detection.
        """
        instances = result["instances"]
        slot_indices = self._assign_slots(_get_scores(instances))
        result["host_instances"] = instances
        result["instance_chosen"] = result["instance_chosen"][slot_indices]
        if "venice" in result:
            result["venice"]["objects"] = result["venice"]["objects"][:, slot_indices]
        if not result["instance_chosen"].all():
            result["instances"] = _select_instances(instances, result["instance_chosen"])

    def _flag_predicted(self, scores: Tensor) -> Tensor:
        """Return whether each of `scores` is high enough to be part of the host's prediction."""
        if self.union_above is None:
            return torch.ones_like(scores, dtype=torch.bool)
        return scores > self.union_above

    def _assign_slots(self, scores: Tensor) -> Tensor:
        """Return each detection's slot index."""
        ranks = scores.argsort(descending=True, stable=True).argsort()
        overflow_slots = self.num_ranked + ~self._flag_predicted(scores)
        return torch.where(ranks < self.num_ranked, ranks, overflow_slots)

    def _fill_slots(self, instances: Instances, scores: Tensor) -> _Slots:
        num_slots = self.num_ranked + 2
        slot_indices = self._assign_slots(scores)
        coverage = scores.new_zeros(num_slots, MASK_SIZE, MASK_SIZE)
        slot_scores = scores.new_zeros(num_slots)
        is_used = torch.zeros_like(slot_scores, dtype=torch.bool)
        # One slot at a time, because masks at the image's size can be large.
        for slot_index in slot_indices.unique().tolist():
            is_in_slot = slot_indices == slot_index
            masks = _get_masks(instances)
            union = masks[is_in_slot.to(masks.device)].amax(0).float() > MASK_THRESHOLD
            coverage[slot_index] = F.adaptive_avg_pool2d(union[None].float(), MASK_SIZE)[0]
            slot_scores[slot_index] = scores[is_in_slot].max()
            is_used[slot_index] = True
        return _Slots(coverage, slot_scores, is_used, is_used & self._flag_predicted(slot_scores))

    def _list_subsets(self, slots: _Slots) -> dict[str, Tensor]:
        """Return the (Q) bool slots of each candidate, by its name."""
        ranks = torch.arange(1, len(slots.scores) + 1, device=slots.scores.device)
        subsets = {"the host's detections": slots.is_predicted, "no target": ranks < 0}
        for rank in range(1, self.num_ranked + 1):
            subsets[f"only detection {rank}"] = slots.is_used & (ranks == rank)
        for rank in range(2, self.num_ranked + 1):
            subsets[f"detections 1 to {rank}"] = slots.is_used & (ranks <= rank)
        for rank in range(1, self.num_ranked + 1):
            subsets[f"all but detection {rank}"] = slots.is_predicted & (ranks != rank)
        return subsets

    def _build_candidates(self, slots: _Slots) -> Candidates:
        """Return the candidates of one image. Empty and repeated subsets are padding."""
        subsets = self._list_subsets(slots)
        membership = torch.stack(list(subsets.values()))  # (N, Q)
        is_no_target = torch.arange(len(subsets), device=membership.device) == NO_TARGET_INDEX
        is_repeated = (membership[:, None] == membership).all(2).tril(-1).any(1)
        coverage = torch.tensordot(membership.float(), slots.coverage, dims=1).clamp(max=1)
        min_scores = torch.where(membership, slots.scores, slots.scores.max()).amin(1)
        scores = torch.where(is_no_target, 1 - slots.scores.max(), min_scores)
        return Candidates(
            MAX_LOGIT * (2 * coverage[None] - 1),
            scores[None],
            _compute_embeddings(slots, membership, coverage)[None],
            no_target=is_no_target[None],
            valid=(is_no_target | (membership.any(1) & ~is_repeated))[None],
            default=torch.where(slots.is_predicted.any(), 0, NO_TARGET_INDEX)[None],
            objects=membership[None],
            names=list(subsets),
        )


def _compute_embeddings(slots: _Slots, membership: Tensor, coverage: Tensor) -> Tensor:
    """Describe N subsets by their size, scores and overlap, and by the extent of their union.

    Args:
        membership: (N, Q) bool, the slots of each subset.
        coverage: (N, MASK_SIZE, MASK_SIZE) their union.

    Returns:
        (N, 9).
    """
    member_counts = membership.sum(1)
    member_scores = membership * slots.scores
    summed_areas = membership.float() @ slots.coverage.sum((1, 2))
    features = [
        member_counts.log1p(),
        member_scores.amax(1),
        member_scores.sum(1) / member_counts.clamp(min=1),
        (~membership * slots.scores).amax(1),
        coverage.sum((1, 2)) / summed_areas.clamp(min=1),  # Below 1 if the members overlap.
    ]
    for axis in (1, 2):
        is_covered = (coverage.amax(axis) > 0).int()
        features.append(is_covered.argmax(1) / MASK_SIZE)
        features.append(1 - is_covered.flip(1).argmax(1) / MASK_SIZE)
    return torch.stack(features, 1)


def to_result_dicts(results: object) -> list[dict[str, Any]]:
    """Return a model's dictionaries, with each bare `Instances` wrapped in a new one."""
    if not isinstance(results, list | tuple):
        raise InputError(
            "MODEL.VENICE.ADAPTER 'instances' needs a list with one result for each image, but the "
            f"model returned a {type(results).__name__}. Pass your own function as `adapter`"
        )
    result_dicts = [{"instances": x} if isinstance(x, Instances) else x for x in results]
    for result in result_dicts:
        if not (isinstance(result, Mapping) and isinstance(result.get("instances"), Instances)):
            content = format_list(result) if isinstance(result, Mapping) else type(result).__name__
            raise InputError(
                "MODEL.VENICE.ADAPTER 'instances' needs `Instances` under each result's key "
                f"'instances', got {content}. Choose another adapter"
            )
    return result_dicts


def _get_scores(instances: Instances) -> Tensor:
    """Return the float32 scores, which are 1 if the model gives none."""
    if instances.has("scores"):
        return torch.as_tensor(instances.scores).float()
    if instances.get_fields() and len(instances):  # `len` raises an error without fields.
        return torch.ones(len(instances), device=_get_masks(instances).device)
    return torch.ones(0)


def _get_masks(instances: Instances) -> Tensor:
    """Return the (M, H, W) masks of M >= 1 detections."""
    if not instances.has("pred_masks"):
        raise InputError(
            "MODEL.VENICE.ADAPTER 'instances' needs `pred_masks`, but the model's `Instances` have "
            f"only {format_list(instances.get_fields())}. Use a model with MODEL.MASK_ON True"
        )
    masks = instances.pred_masks
    masks = torch.as_tensor(masks.tensor if isinstance(masks, BitMasks) else masks)
    if masks.dim() != 3:
        raise InputError(
            "MODEL.VENICE.ADAPTER 'instances' needs `pred_masks` of shape (M, H, W) that cover the "
            f"image, got {list(masks.shape)}. Apply detectron2's `detector_postprocess` first"
        )
    return masks


def _select_instances(instances: Instances, is_selected: Tensor) -> Instances:
    """Like `instances[is_selected]`, but a field may also be a list, or on another device."""
    indices = is_selected.nonzero()[:, 0].tolist()
    fields = {
        name: [values[index] for index in indices] if isinstance(values, list) else values[indices]
        for name, values in instances.get_fields().items()
    }
    return Instances(instances.image_size, **fields)
