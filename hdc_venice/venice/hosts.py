"""Adapters from the outputs of host models to `Candidates`.

A host is a segmentation model whose masks the Venice re-ranker chooses among. An object HDC is an
HDC with `MODEL.HDC.OBJECTS`, which proposes objects and selects some of them.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.ops.components import connected_components
from hdc_venice.venice.candidates import THRESHOLD_STEP, Candidates, masked_argmax
from hdc_venice.venice.objects import FoundObjects, from_objects, rank_distinct_objects

# Sentence embeddings are pooled to this size, because Venice would memorize them at full size.
SENTENCE_EMBEDDING_DIM = 16
NUM_CATEGORY_LOGITS = 2  # The highest category logits that an object HDC passes to Venice.
# The index of the highest category logit, from the end of an object HDC's candidate embedding.
# The other logits, the length feature and the sentence embedding follow it.
CATEGORY_LOGIT_OFFSET = -(NUM_CATEGORY_LOGITS + 1 + SENTENCE_EMBEDDING_DIM)

# The candidates of `from_mask`, in order.
WHOLE_MASK_NAMES = ("the whole mask", "no target", "a wider mask", "a narrower mask")
_COMPONENT_MASK_NAMES = (
    "the strongest part alone",
    "the second part alone",
    "all but the weakest part",
    "all but the strongest part",
)
MASK_NAMES = WHOLE_MASK_NAMES + _COMPONENT_MASK_NAMES
_NO_TARGET_INDEX = MASK_NAMES.index("no target")


def from_queries(
    logits: Tensor,
    scores: Tensor,
    embeddings: Tensor | None = None,
    union_above: float | None = None,
) -> Candidates:
    """Build candidates for a host that predicts the query mask with the highest score.

    Args:
        logits, scores, embeddings: (B, N, H, W), (B, N) and (B, N, D).
        union_above: if set, the host predicts the union of the masks with a higher score, or "no
            target" if there is none. Those two predictions become candidates N and N + 1.
    """
    queries = Candidates(logits, scores, embeddings)
    if union_above is None:
        return queries
    num_queries = logits.shape[1]
    is_above = queries.scores > union_above
    top_scores = queries.scores.amax(1, keepdim=True)
    is_member = is_above | (queries.scores == top_scores)
    union = logits.masked_fill(~is_member[..., None, None], -torch.inf).amax(1, keepdim=True)
    union_embedding = (is_member / is_member.sum(1, keepdim=True))[:, None] @ queries.embeddings
    return Candidates(
        torch.cat([logits, union, union], 1),
        torch.cat([queries.scores, top_scores, 1 - top_scores], 1),
        torch.cat([queries.embeddings, union_embedding, union_embedding], 1),
        no_target=F.pad(torch.ones_like(is_above[:, :1]), (num_queries + 1, 0)),
        default=torch.where(is_above.any(1), num_queries, num_queries + 1),
    )


def from_mask2former(outputs: Mapping[str, Tensor], union_above: float | None = None) -> Candidates:
    """Adapt the output of a Mask2Former head, with the keys of its authors or of transformers.

    The masks span the padded batch. See `without_padding`.
    """
    if "masks_queries_logits" in outputs:
        mask_logits = outputs["masks_queries_logits"]
        class_logits = outputs["class_queries_logits"]
    else:
        mask_logits = outputs["pred_masks"]
        class_logits = outputs["pred_logits"]
    scores = class_logits.softmax(2)[..., :-1].amax(2)  # The last class is "no object".
    return from_queries(mask_logits, scores, union_above=union_above)


def without_padding(candidates: Candidates, fractions: Sequence[tuple[float, float]]) -> Candidates:
    """Crop the padding from each sample's masks, and resize them back to their full size.

    Args:
        fractions: for each sample, the fractions of the masks' height and width that its image
            covers, from the top left.
    """
    if all(fraction == (1, 1) for fraction in fractions):
        return candidates
    logits = candidates.logits.float()
    affine_matrices = logits.new_tensor(
        [[[width, 0, width - 1], [0, height, height - 1]] for height, width in fractions]
    )
    cropped = copy.copy(candidates)
    with torch.autocast(logits.device.type, enabled=False):
        grid = F.affine_grid(affine_matrices, list(logits.shape), align_corners=False)
        cropped.logits = F.grid_sample(logits, grid, padding_mode="border", align_corners=False)
    return cropped


def from_deris(outputs: Mapping[str, Tensor], union_above: float | None = 0.9) -> Candidates:
    """Adapt the output of DeRIS's `perception_branch`.

    Args:
        union_above: DeRIS's score threshold, which is 0.7 for its base model on gRefCOCO. With
            None, the default candidate is the top query, as in the Venice paper.
    """
    scores = outputs["pred_refer_logits"].softmax(2)[..., 0]
    return from_queries(outputs["pred_masks"], scores, outputs["query_feat"], union_above)


def from_sam(outputs: Any, embeddings: Tensor | None = None) -> Candidates:
    """Adapt the output of transformers' `SamModel` or `Sam2Model`. Each prompt is one sample."""
    return Candidates(
        outputs.pred_masks.flatten(0, 1), outputs.iou_scores.flatten(0, 1), embeddings
    )


def from_hdc(output: Any) -> Candidates:
    """Adapt an `hdc.network.Output`. It has no annotation, as `venice` must not import `hdc`."""
    if isinstance(output, Candidates):  # The open-vocabulary model builds its own candidates.
        return output
    if output.objects:
        return from_objects(extract_hdc_objects(output))
    *coarse_levels, logits = (mask[:, 1] - mask[:, 0] for mask in output.aggregated)
    return from_mask(logits, _get_no_target_log_odds(output), output.embedding, coarse_levels)


def extract_hdc_objects(output: Any) -> FoundObjects:
    """Extract the objects from the `Output` of an HDC with `MODEL.HDC.OBJECTS`."""
    selection = output.objects.selection
    instances = output.instances
    num_category_logits = min(NUM_CATEGORY_LOGITS, selection.category_logits.shape[1])
    top_category_logits = selection.category_logits.topk(num_category_logits).values
    # The mean of more token vectors has a smaller norm, so this indicates the expression's length.
    length_feature = output.sentence.square().mean(1, keepdim=True)
    sentence_embedding = F.adaptive_avg_pool1d(output.sentence, SENTENCE_EMBEDDING_DIM)
    multi_target_logits = selection.multi_target_logits[:, None]
    expression_features = torch.cat(
        [multi_target_logits, top_category_logits, length_feature, sentence_embedding], 1
    )
    return FoundObjects(
        output.logits,
        _get_no_target_log_odds(output),
        instances.logits,
        instances.scores,
        selection.is_selected,
        rank_distinct_objects(instances.logits, instances.scores),
        selection.object_features,
        expression_features,
    )


def from_mask(
    logits: Tensor,
    no_target_logit: Tensor | None = None,
    embedding: Tensor | None = None,
    other_levels: Sequence[Tensor] = (),
) -> Candidates:
    """Derive candidates for a model that predicts a single mask.

    In order: the mask, "no target", the mask at a lower and at a higher threshold, four subsets of
    its connected components, and `other_levels`.

    Args:
        logits: (B, H, W).
        no_target_logit: (B) the model's log odds of no target. If None, a target always exists.
        embedding: (B, D) the model's features of the sample.
        other_levels: (B, h, w) the logits of earlier decoder levels.
    """
    logits = logits.float()
    if no_target_logit is None:
        no_target_logit = logits.new_full(logits.shape[:1], -torch.inf)
    keep_masks, is_distinct_subset = _select_component_subsets(logits)
    whole_mask = logits[:, None]
    masks = [
        whole_mask,
        whole_mask,
        whole_mask + THRESHOLD_STEP,
        whole_mask - THRESHOLD_STEP,
        torch.where(keep_masks, whole_mask, -whole_mask.abs()),
    ]
    masks += [F.interpolate(x[:, None], logits.shape[1:], mode="bilinear") for x in other_levels]
    level_names = [f"the coarse mask of level {index + 1}" for index in range(len(other_levels))]
    names = [*MASK_NAMES, *level_names]
    indices = torch.arange(len(names), device=logits.device).expand(logits.shape[0], -1)
    is_no_target = indices == _NO_TARGET_INDEX
    no_target_probability = no_target_logit.sigmoid()[:, None]
    # A derived mask gets half the score of the model's mask.
    score_divisors = torch.where(indices > _NO_TARGET_INDEX, 2, 1)
    mask_scores = (1 - no_target_probability) / score_divisors
    return Candidates(
        torch.cat(masks, 1),
        torch.where(is_no_target, no_target_probability, mask_scores),
        None if embedding is None else embedding[:, None].expand(-1, len(names), -1),
        no_target=is_no_target,
        valid=F.pad(is_distinct_subset.int(), (len(WHOLE_MASK_NAMES), len(other_levels)), value=1),
        default=torch.where(no_target_logit > 0, _NO_TARGET_INDEX, 0),
        names=names,
    )


def _get_no_target_log_odds(output: Any) -> Tensor:
    return output.no_target_logits[:, 1] - output.no_target_logits[:, 0]


def _select_component_subsets(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Select the subsets of connected components that `_COMPONENT_MASK_NAMES` lists.

    A component's strength is the sum of its logits.

    Returns:
        (B, 4, H, W) the pixels to keep, and (B, 4) whether each subset differs from the candidates
        before it.
    """
    labels = connected_components(logits > 0)
    positive_logits = logits.flatten(1).clamp(min=0)
    strengths = F.pad(torch.zeros_like(positive_logits), (0, 1))
    strengths = strengths.scatter_add(1, labels.flatten(1), positive_logits)
    strongest, second = strengths.topk(2).indices[..., None, None].unbind(1)
    weakest = masked_argmax(-strengths, strengths > 0)[:, None, None]
    keep_masks = [labels == strongest, labels == second, labels != weakest, labels != strongest]
    component_counts = (strengths > 0).sum(1)
    has_two = component_counts >= 2
    has_three = component_counts >= 3
    return torch.stack(keep_masks, 1), torch.stack([has_two, has_two, has_three, has_three], 1)
