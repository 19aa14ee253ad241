"""The two candidate masks of a clause: from the object proposals, and from the dense head.

This code is traced for export, so it branches on the clause, and never on a tensor's value.

A clause is one parsed noun phrase. Its anchor is the object that it relates to, as the sofa in "the
lamp next to the sofa". The dense head segments a name from its SigLIP 2 similarity maps.

Shapes: Q object proposals, N instances, and H x W pixels at stride 4.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.layers import select_row
from hdc_venice.hdc.open_vocabulary import lexicon
from hdc_venice.hdc.open_vocabulary.clause import Clause
from hdc_venice.hdc.open_vocabulary.dense_head import pool_to_cells, upsample_logits
from hdc_venice.hdc.open_vocabulary.instances import (
    MAX_INSTANCES,
    dilate_mask,
    drop_padding,
    filter_instances,
    find_covered,
    find_nonempty,
    find_on_side,
    partition_objects,
    rank_instances,
    split_instances,
    suppress_duplicates,
)
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.selector import SelectorFeatures
from hdc_venice.ops.components import connected_components

BACKGROUND_LOGIT = -8.0  # The logit of a pixel that is removed from a mask.
# A proposal's logits are clamped to this magnitude before the edge-aware upsampling.
MAX_REFINED_LOGIT = 4.0
# Added to a proposal's coverage by the dense mask before the logarithm, to bound its effect.
COVERAGE_SMOOTHING = 0.05
MAX_LEARNED_RANK = 1  # The object network was trained on "second", but not on "third".
ADJECTIVE_MARGIN = 0.008  # Instances within this cosine of the best match an adjective too.
# Replaces `ADJECTIVE_MARGIN` if a direction then selects among the instances.
DIRECTED_ADJECTIVE_MARGIN = 0.024
OWNER_MARGIN = 3  # A part may extend this many mask pixels beyond its owner.
EDGE_MARGIN = 2  # The logits of a selected instance are kept this many mask pixels beyond it.
SIDES = ("left", "right", "top", "bottom")


class ClauseCandidate(NamedTuple):
    logits: Tensor  # (H, W)
    presence: Tensor  # () log odds
    instances: Tensor  # (N, H, W) bool. In an export, it includes empty masks as padding.
    reached_limit: Tensor  # () bool: whether further instances may have been dropped.
    other_logits: Tensor  # (K, H, W) the dense instances that the clause does not select.


def build_object_candidate(queries: ImageQueries, clause: Clause) -> ClauseCandidate:
    """Return the union of the object proposals that `clause` refers to."""
    is_selected, presence = _select_objects(queries, clause)
    scores = queries.get_object_scores(clause.text).scores
    order = scores.argsort(descending=True)
    order = drop_padding(order, is_selected[order])
    logits = queries.object_logits[order]
    cell_logits = pool_to_cells(logits.clamp(-MAX_REFINED_LOGIT, MAX_REFINED_LOGIT))
    logits = logits + upsample_logits(cell_logits, queries.features.guidance)  # Sharpens edges.
    logits = logits.masked_fill(~is_selected[order, None, None], -torch.inf)
    instances = partition_objects(logits, scores[order])
    return ClauseCandidate(logits.amax(0), presence, instances, is_selected.all(), logits[:0])


def build_dense_candidate(
    queries: ImageQueries, clause: Clause, anchor: Tensor | None, excluded: Tensor | None
) -> ClauseCandidate:
    """Return the instances of the dense mask that `clause` selects.

    Args:
        anchor, excluded: the (H, W) bool masks of `clause.anchor` and `clause.exclusion`. One that
            the clause lacks is None, and one that the image lacks is empty.
    """
    name_mask = queries.get_name_mask(clause)
    logits = name_mask.logits
    components = queries.get_components(clause)
    if anchor is not None and clause.relation == "part":
        is_outside = ~dilate_mask(anchor, OWNER_MARGIN) & anchor.any()
        logits = logits.masked_fill(is_outside, BACKGROUND_LOGIT)
        (components,) = connected_components(logits[None] > 0)
    all_instances = split_instances(components, queries.object_logits, queries.object_quality)
    instances = _filter_by_adjectives(queries, clause, all_instances)
    if excluded is not None:
        instances = filter_instances(instances, ~find_covered(instances, excluded))
    instances = filter_instances(instances, select_by_position(clause, instances, anchor))
    count = find_nonempty(instances).sum()
    is_filtered = count < find_nonempty(all_instances).sum()
    other_masks = filter_instances(all_instances, ~find_covered(all_instances, instances.any(0)))
    other_logits = torch.where(other_masks, logits, -logits.abs())
    logits = torch.where(is_filtered, restrict_logits(logits, instances.any(0)), logits)
    reached_limit = count == MAX_INSTANCES
    return ClauseCandidate(logits, name_mask.presence, instances, reached_limit, other_logits)


def measure_candidates(
    queries: ImageQueries, clause: Clause, objects: ClauseCandidate, dense: ClauseCandidate
) -> SelectorFeatures:
    """Return the features from which the selector chooses between the two candidates."""
    output = queries.get_object_scores(clause.text)
    name_mask = queries.get_name_mask(clause)
    best_index = output.joint_logits.argmax()
    class_probabilities = select_row(queries.object_classes, best_index).softmax(0)
    object_mask = objects.logits > 0
    dense_mask = dense.logits > 0
    object_area = object_mask.sum() + 1
    dense_area = dense_mask.sum() + 1
    intersection = (object_mask & dense_mask).sum()
    cell_weights = F.normalize(pool_to_cells(object_mask[None]), p=1, dim=1)
    word_count = sum(word not in lexicon.DETERMINERS for word in clause.text.split())
    singular_words = map(lexicon.singularize_noun, clause.name.split())
    return SelectorFeatures(
        object_presence=objects.presence,
        object_score=select_row(output.scores, best_index),
        referring_score=select_row(output.referring_logits.log_softmax(0), best_index),
        object_quality=select_row(queries.object_quality, best_index),
        category_logit=output.category_logits.max(),
        category_agreement=class_probabilities @ output.category_logits.sigmoid(),
        object_log_area=object_area.float().log(),
        dense_presence=dense.presence,
        dense_quality=name_mask.quality,
        dense_log_area=dense_area.float().log(),
        is_dense_empty=~dense_mask.any(),
        candidate_iou=intersection / (object_area + dense_area - intersection),
        object_coverage=(object_mask & (name_mask.logits > 0)).sum() / object_area,
        dense_coverage=intersection / dense_area,
        object_similarity=cell_weights.squeeze(0) @ name_mask.similarity,
        is_category=clause.category is not None,
        is_person=clause.category == lexicon.PERSON_CATEGORY,
        is_elliptical=clause.is_elliptical,
        is_part=clause.is_part,
        has_category_word=not lexicon.CATEGORY_BY_NOUN.keys().isdisjoint(singular_words),
        is_compound=not lexicon.ADJECTIVES.issuperset(clause.modifiers),
        has_relation=bool(clause.relation),
        has_direction=bool(clause.directions),
        log_word_count=math.log(max(1, word_count)),
    )


def _select_objects(queries: ImageQueries, clause: Clause) -> tuple[Tensor, Tensor]:
    """Return (Q) bool, which has at least one True, and the log odds that a target exists."""
    output = queries.get_object_scores(clause.text)
    masks = queries.object_logits > 0
    is_ordinal = clause.rank > MAX_LEARNED_RANK and not clause.relation
    is_negated = clause.exclusion is not None and (clause.is_plural or clause.has_determiner)
    if clause.category and (is_ordinal or is_negated):
        # The object network finds every instance, and geometry or set difference selects.
        plural = queries.get_object_scores(f"every {clause.singular_name}")
        is_selected = suppress_duplicates(masks, plural.scores, plural.is_selected)
        if clause.exclusion is None:
            ranks = rank_instances(masks & is_selected[:, None, None], clause.directions)
            is_selected = is_selected & (ranks == clause.rank)
        else:
            excluded = queries.get_object_scores(clause.exclusion.text)
            is_excluded = (excluded.is_selected | (excluded.scores > 0)) & (excluded.presence > 0)
            excluded_mask = filter_instances(masks, is_excluded).any(0)
            is_selected = is_selected & ~find_covered(masks, excluded_mask)
            if not clause.is_plural:
                best_score = output.scores.masked_fill(~is_selected, -torch.inf).max()
                is_selected = is_selected & (output.scores == best_score)
        is_found = is_selected.any()
        presence = torch.where(is_found, plural.presence, output.presence)
        return is_selected | (output.is_selected & ~is_found), presence
    # If a single proposal is selected, re-rank the proposals by both heads and the dense mask.
    probabilities = queries.get_name_mask(clause).logits.sigmoid().flatten()
    coverage = F.normalize(masks.flatten(1).float(), p=1, dim=1) @ probabilities
    scores = output.joint_logits + (coverage + COVERAGE_SMOOTHING).log()
    scores = scores.masked_fill(~find_nonempty(masks), -torch.inf)
    is_best = torch.arange(len(scores), device=scores.device) == scores.argmax()
    is_single = output.is_selected.sum() == 1
    return (is_best & is_single) | (output.is_selected & ~is_single), output.presence


def _filter_by_adjectives(queries: ImageQueries, clause: Clause, instances: Tensor) -> Tensor:
    """Keep the instances that are most similar to "blue jacket", relative to "jacket"."""
    min_count = max(1, clause.count)
    if len(instances) <= min_count or not clause.has_adjectives:
        return instances
    described, plain = queries.network.encoder.embed_texts([clause.name, clause.noun])
    cell_weights = F.normalize(pool_to_cells(instances), p=1, dim=1)
    contrast = cell_weights @ (queries.features.cells.raw @ (described - plain))
    contrast = contrast.masked_fill(~find_nonempty(instances), -torch.inf)
    margin = DIRECTED_ADJECTIVE_MARGIN if clause.directions else ADJECTIVE_MARGIN
    return filter_instances(instances, contrast >= contrast.topk(min_count).values.min() - margin)


def select_by_position(clause: Clause, instances: Tensor, anchor: Tensor | None) -> Tensor:
    """Return (N) bool: the instances that the relation, directions, rank and count select."""
    if anchor is None or clause.relation == "part":
        return _select_by_rank(clause, instances, clause.directions)
    has_anchor = anchor.any()
    if clause.relation in SIDES:
        is_on_side = find_on_side(instances, clause.relation, anchor) | ~has_anchor
        instances = instances & is_on_side[:, None, None]
    is_selected = _select_by_rank(clause, instances, clause.directions)
    if clause.directions or clause.is_plural:
        return is_selected
    is_nearest = _select_by_rank(clause, instances, ("near",), anchor)
    return (is_nearest & has_anchor) | (is_selected & ~has_anchor)


def _select_by_rank(
    clause: Clause, instances: Tensor, directions: tuple[str, ...], anchor: Tensor | None = None
) -> Tensor:
    """Return (N) bool: `clause.count` instances along `directions`, from `clause.rank`."""
    is_valid = find_nonempty(instances)
    if not (directions or clause.count):
        return is_valid
    # A plural with a direction, such as "the left windows", selects half of the instances.
    count = clause.count or ((is_valid.sum() // 2).clamp(min=1) if clause.is_plural else 1)
    ranks = rank_instances(instances, directions or ("large",), anchor) - clause.rank
    return is_valid & (ranks >= 0) & (ranks < count)


def restrict_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Make all foreground outside `mask` background, at any mask threshold."""
    is_edge = dilate_mask(mask, EDGE_MARGIN) & (logits <= 0)
    return logits.masked_fill(~(mask | is_edge), BACKGROUND_LOGIT)
