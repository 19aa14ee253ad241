"""From the clauses of an expression to its `SampleResult`.

`predict_clauses` and `combine_predictions` are traced for export, so they read no tensor values.

A clause is one parsed noun phrase, and its anchor is the object that it relates to. Each clause has
two candidate masks, from the object proposals and from the dense head. The selector is the small
network that chooses between these two sources and no target.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hdc_venice.hdc.layers import select_row
from hdc_venice.hdc.open_vocabulary import lexicon
from hdc_venice.hdc.open_vocabulary.candidates import (
    BACKGROUND_LOGIT,
    ClauseCandidate,
    build_dense_candidate,
    build_object_candidate,
    measure_candidates,
)
from hdc_venice.hdc.open_vocabulary.clause import Clause
from hdc_venice.hdc.open_vocabulary.instances import (
    compute_instance_logits,
    drop_padding,
    find_nonempty,
    pad_instances,
    suppress_duplicates,
)
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.selector import MaskSource, SelectorFeatures, SelectorLogits
from hdc_venice.hdc.result import OtherObjects, SampleResult

# The selector's estimate at which no target is predicted, chosen on the validation files. The log
# odds are shifted so that this is a `no_target_prob` of 0.5, the threshold of every model.
NO_TARGET_OPERATING_POINT = 0.35
NO_TARGET_SHIFT = math.log((1 - NO_TARGET_OPERATING_POINT) / NO_TARGET_OPERATING_POINT)
NO_TARGET_THRESHOLD = 0.5
# The selector was fitted without parts, so a known part gets the dense head's own estimates. It is
# present above these log odds, which were chosen on the validation parts.
MIN_PART_PRESENCE = -1.5
# The referring head checks the attributes of an object, as in "the man in the red shirt". They
# match above these log odds, which were chosen on the validation expressions and their negatives.
MIN_REFERRING_PRESENCE = -1.5
# The selector is overconfident on new images in two cases: a clause with a relation, and an object
# proposal for a name outside COCO's categories. Each multiplies positive log odds by this. Negative
# ones are kept, as postprocessing drops an instance whose score is near 0.
SCORE_DISCOUNT = 0.5


class ClausePrediction(NamedTuple):
    clause: Clause
    alternatives: "ClauseAlternatives"
    selector_logits: SelectorLogits  # With a batch size of 1.
    required_source: MaskSource | None  # None if both sources can be correct.
    source: Tensor  # () the better `MaskSource`, even if there is no target
    candidate: ClauseCandidate  # The candidate from `source`.
    no_target_prob: Tensor  # ()
    categories: tuple[str, ...]  # The categories that the clause can have in any image.
    category_index: Tensor  # () into `categories`

    @property
    def score(self) -> Tensor:
        """() the log odds that the IoU of `candidate` is at least 0.5."""
        clause = self.clause
        if clause.is_known_part:
            return self.alternatives.features.dense_quality
        logit = select_row(self.selector_logits.correctness.squeeze(0), self.source)
        discounted = logit * SCORE_DISCOUNT if clause.relation else logit
        if clause.category is None and not clause.is_elliptical:
            is_object = self.source == MaskSource.OBJECT.value
            discounted = torch.where(is_object, discounted * SCORE_DISCOUNT, discounted)
        return logit.minimum(discounted)

    @property
    def has_target(self) -> Tensor:
        return self.no_target_prob <= NO_TARGET_THRESHOLD

    @property
    def category(self) -> str:
        return self.categories[int(self.category_index)]


class ClauseAlternatives(NamedTuple):
    candidates: dict[MaskSource, ClauseCandidate]
    features: SelectorFeatures
    anchor: ClausePrediction | None


class CombinedPrediction(NamedTuple):
    """The union of the clauses that have a target or, if none has, the likeliest clause."""

    logits: Tensor  # (H, W)
    no_target_prob: Tensor  # ()
    is_included: Tensor  # (clauses) bool
    instances: Tensor  # (N, H, W) bool, of all clauses
    clause_indices: Tensor  # (N)
    scores: Tensor  # (N) log odds
    is_chosen: Tensor  # (N) bool: the distinct instances of the included clauses

    @property
    def has_target(self) -> Tensor:
        return self.no_target_prob <= NO_TARGET_THRESHOLD


def predict_expressions(queries: ImageQueries, expressions: Sequence[str]) -> list[SampleResult]:
    """Return the result of each expression on the image of `queries`."""
    return [merge_predictions(queries, x) for x in predict_clauses(queries, expressions)]


def predict_clauses(
    queries: ImageQueries, expressions: Sequence[str]
) -> list[list[ClausePrediction]]:
    """Return a prediction for each clause of each expression."""
    clause_lists = [parse_expression(expression) for expression in expressions]
    queries.prefetch_clauses(clause for clauses in clause_lists for clause in clauses)
    return [[predict_clause(queries, clause) for clause in clauses] for clauses in clause_lists]


def build_alternatives(queries: ImageQueries, clause: Clause) -> ClauseAlternatives:
    anchor = None
    if clause.anchor is not None and not clause.is_description:
        anchor = predict_clause(queries, clause.anchor)
    exclusion = None if clause.exclusion is None else predict_clause(queries, clause.exclusion)
    objects = build_object_candidate(queries, clause)
    dense = build_dense_candidate(queries, clause, _get_mask(anchor), _get_mask(exclusion))
    return ClauseAlternatives(
        candidates={MaskSource.OBJECT: objects, MaskSource.DENSE: dense},
        features=measure_candidates(queries, clause, objects, dense),
        anchor=anchor,
    )


def predict_clause(queries: ImageQueries, clause: Clause) -> ClausePrediction:
    alternatives = build_alternatives(queries, clause)
    logits = queries.network.heads.selector(alternatives.features.to_tensor()[None])
    required_source = _get_required_source(clause)
    source = logits.iou.argmax()
    if required_source is not None:
        source = torch.full_like(source, required_source.value)
    candidate = _select_candidate(alternatives.candidates, source == MaskSource.DENSE.value)
    no_target_logit = logits.no_target.squeeze() + NO_TARGET_SHIFT
    if clause.is_known_part:
        no_target_logit = MIN_PART_PRESENCE - candidate.presence
    elif clause.describes_object:
        presence = queries.get_object_scores(clause.text).referring_logits.logsumexp(0)
        no_target_logit = no_target_logit.maximum(MIN_REFERRING_PRESENCE - presence)
    no_target_prob = no_target_logit.sigmoid()
    if alternatives.anchor is not None and _requires_anchor(clause):
        no_target_prob = no_target_prob.maximum(alternatives.anchor.no_target_prob)
    # Unlike `torch.where`, `maximum` propagates NaN.
    no_target_prob = no_target_prob.maximum((~candidate.instances.any()).float())
    categories, category_index = _select_category(queries, clause, source)
    return ClausePrediction(
        clause=clause,
        alternatives=alternatives,
        selector_logits=logits,
        required_source=required_source,
        source=source,
        candidate=candidate,
        no_target_prob=no_target_prob,
        categories=categories,
        category_index=category_index,
    )


def _get_mask(prediction: ClausePrediction | None) -> Tensor | None:
    if prediction is None:
        return None
    return (prediction.candidate.logits > 0) & prediction.has_target


def _select_candidate(
    candidates: dict[MaskSource, ClauseCandidate], is_dense: Tensor
) -> ClauseCandidate:
    """Return the dense candidate if the scalar `is_dense`, and otherwise the object candidate."""
    objects = candidates[MaskSource.OBJECT]
    dense = candidates[MaskSource.DENSE]
    count = max(len(objects.instances), len(dense.instances))
    instances = pad_instances(objects.instances & ~is_dense, count)
    instances = instances | pad_instances(dense.instances & is_dense, count)
    return ClauseCandidate(
        logits=torch.where(is_dense, dense.logits, objects.logits),
        presence=torch.where(is_dense, dense.presence, objects.presence),
        instances=drop_padding(instances, find_nonempty(instances)),
        reached_limit=(objects.reached_limit & ~is_dense) | (dense.reached_limit & is_dense),
        other_logits=drop_padding(dense.other_logits, is_dense.expand(len(dense.other_logits))),
    )


def _get_required_source(clause: Clause) -> MaskSource | None:
    """Return the only source that can be correct for `clause`, or None if both can."""
    # The components of a dense mask cannot be counted as reliably as objects.
    if clause.is_elliptical or (clause.category and clause.count):
        return MaskSource.OBJECT
    # The object network proposes only whole objects, and reads only English names.
    if clause.is_part or clause.is_indirect or not (clause.name.isascii() or clause.category):
        return MaskSource.DENSE
    return None


def _requires_anchor(clause: Clause) -> bool:
    """Whether an absent anchor implies no target, as for "the dog's nose" without a dog.

    Other anchors, such as "the corner", are often not objects, so their absence is unreliable.
    """
    if clause.anchor is None or clause.is_elliptical or not clause.has_determiner:
        return False
    if clause.is_part and clause.relation == "part":
        return clause.anchor.has_determiner or clause.anchor.category is not None
    return clause.category is None and clause.anchor.category is not None


def _select_category(
    queries: ImageQueries, clause: Clause, source: Tensor
) -> tuple[tuple[str, ...], Tensor]:
    """Return the categories that `clause` can have, and () the index of the one that it has."""
    if not clause.is_elliptical:
        return tuple(_get_category(clause, x) for x in MaskSource), source
    best_index = queries.get_object_scores(clause.text).joint_logits.argmax()
    class_id = select_row(queries.object_classes, best_index).argmax()
    return tuple(queries.network.base.metadata.categories), class_id


def _get_category(clause: Clause, source: MaskSource) -> str:
    """Return the COCO category of an object, and otherwise the noun of the clause."""
    is_person = clause.category == lexicon.PERSON_CATEGORY
    if clause.category and (is_person or source is MaskSource.OBJECT):
        return clause.category
    *modifiers, noun = (clause.noun or clause.name).split()
    is_english = clause.has_determiner or clause.directions or clause.category
    if clause.is_plural and is_english and noun not in lexicon.PAIRED_NOUNS:
        noun = lexicon.singularize_noun(noun)
    return " ".join([*modifiers, noun])


def combine_predictions(predictions: Sequence[ClausePrediction]) -> CombinedPrediction:
    no_target_probs = torch.stack([prediction.no_target_prob for prediction in predictions])
    indices = torch.arange(len(predictions), device=no_target_probs.device)
    is_included = (no_target_probs <= NO_TARGET_THRESHOLD) | (indices == no_target_probs.argmin())
    logits = torch.stack([prediction.candidate.logits for prediction in predictions])
    instances = [prediction.candidate.instances for prediction in predictions]
    clause_indices = torch.cat([indices.new_full([len(x)], i) for i, x in enumerate(instances)])
    masks = torch.cat(instances)
    scores = torch.stack([prediction.score for prediction in predictions])[clause_indices]
    return CombinedPrediction(
        logits=logits.masked_fill(~is_included[:, None, None], -torch.inf).amax(0),
        no_target_prob=no_target_probs.min(),
        is_included=is_included,
        instances=masks,
        clause_indices=clause_indices,
        scores=scores,
        is_chosen=suppress_duplicates(masks, scores, is_included[clause_indices]),
    )


def _collect_other_objects(
    queries: ImageQueries, predictions: Sequence[ClausePrediction]
) -> OtherObjects:
    """Return all object proposals, and the dense instances that the clauses did not select."""
    scores = torch.stack([queries.get_object_scores(x.clause.text).scores for x in predictions])
    base_categories = queries.network.base.metadata.categories
    categories = [base_categories[index] for index in queries.object_classes.argmax(1).tolist()]
    dense_categories = [x.category for x in predictions for _ in x.candidate.other_logits]
    return OtherObjects(
        torch.cat([queries.object_logits, *(x.candidate.other_logits for x in predictions)]),
        torch.cat([scores.amax(0), scores.new_full([len(dense_categories)], BACKGROUND_LOGIT)]),
        categories + dense_categories,
    )


def merge_predictions(
    queries: ImageQueries, predictions: Sequence[ClausePrediction]
) -> SampleResult:
    """Return the `SampleResult` of `combine_predictions`."""
    combined = combine_predictions(predictions)
    logits = combined.logits
    categories = list(dict.fromkeys(prediction.category for prediction in predictions))
    clause_classes = logits.new_tensor([categories.index(x.category) for x in predictions]).long()
    is_included = combined.is_included[combined.clause_indices]
    classes = clause_classes[combined.clause_indices[is_included]]
    scores = combined.scores[is_included]
    is_chosen = combined.is_chosen[is_included]
    counts = classes[is_chosen].bincount(minlength=len(categories)) * combined.has_target
    instance_logits = compute_instance_logits(combined.instances[is_included])
    reached_limits = torch.stack([prediction.candidate.reached_limit for prediction in predictions])
    if not reached_limits[combined.is_included].any():
        # `Prediction.reached_object_limit` is False if an instance slot is unused.
        padding = torch.full_like(logits, BACKGROUND_LOGIT)
        instance_logits = torch.cat([instance_logits, padding[None]])
        scores = torch.cat([scores, scores.new_full([1], BACKGROUND_LOGIT)])
        classes = torch.cat([classes, classes.new_zeros(1)])
        is_chosen = torch.cat([is_chosen, is_chosen.new_zeros(1)])
    return SampleResult(
        logits=logits,
        levels=[logits],
        instance_logits=instance_logits,
        instance_scores=scores,
        instance_chosen=is_chosen,
        instance_classes=classes,
        no_target=not combined.has_target,
        no_target_prob=float(combined.no_target_prob),
        counts=dict(zip(categories, counts.float().tolist(), strict=True)),
        other_objects=_collect_other_objects(queries, predictions),
    )
