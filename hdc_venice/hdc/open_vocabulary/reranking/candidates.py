"""Venice's `Candidates` for the expressions of `hdc-open`, with their features.

Venice is the re-ranker that chooses among the candidate masks of this open-vocabulary model. A
clause is one parsed noun phrase of an expression.

Shapes: N candidates, Q instances, P cells at stride 16, and H x W pixels at stride 4.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.open_vocabulary.decoding import ClausePrediction, merge_predictions
from hdc_venice.hdc.open_vocabulary.dense_head import pool_to_cells
from hdc_venice.hdc.open_vocabulary.instances import compute_instance_logits
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.reranking.alternatives import AlternativeName, list_alternatives
from hdc_venice.hdc.open_vocabulary.selector import MaskSource
from hdc_venice.hdc.result import SampleResult
from hdc_venice.venice.candidates import THRESHOLD_STEP, Candidates, compute_ious_from_areas
from hdc_venice.venice.hosts import WHOLE_MASK_NAMES
from hdc_venice.venice.objects import NO_TARGET_INDEX

CANDIDATE_NAMES = (*WHOLE_MASK_NAMES, *map(str, AlternativeName))
# The logit offset of each candidate in `WHOLE_MASK_NAMES`.
WHOLE_MASK_OFFSETS = (0, 0, THRESHOLD_STEP, -THRESHOLD_STEP)
PROBABILITY_EPSILON = 1e-4


class ExpressionCandidates(NamedTuple):
    result: SampleResult  # Also has the instances of the alternatives, which are not chosen.
    candidates: Candidates  # With B = 1. Its `objects` refer to the instances of `result`.


def build_candidates(
    queries: ImageQueries, predictions: Sequence[ClausePrediction]
) -> ExpressionCandidates:
    """Return the result and the candidates of an expression, from those of its clauses.

    An expression has only the candidates of `WHOLE_MASK_NAMES` if it is a list, or if it reached
    the instance limit.
    """
    result = merge_predictions(queries, predictions)
    likeliest = min(predictions, key=lambda prediction: float(prediction.no_target_prob))
    has_alternatives = len(predictions) == 1 and not likeliest.candidate.reached_limit
    alternatives = list_alternatives(queries, likeliest) if has_alternatives else {}

    offsets = result.logits.new_zeros(len(CANDIDATE_NAMES))
    offsets[: len(WHOLE_MASK_OFFSETS)] = offsets.new_tensor(WHOLE_MASK_OFFSETS)
    logits = result.logits + offsets[:, None, None]
    sources = torch.full_like(offsets, int(likeliest.source), dtype=torch.int64)
    is_valid = torch.arange(len(offsets), device=offsets.device) < len(WHOLE_MASK_NAMES)
    membership = result.instance_chosen & is_valid[:, None]  # (N, Q)
    for name, alternative in alternatives.items():
        index = CANDIDATE_NAMES.index(name)
        logits[index] = alternative.logits
        sources[index] = alternative.source
        is_valid[index] = True
        membership = F.pad(membership, (0, len(alternative.instances)))
        membership[index, -len(alternative.instances) :] = True
        score = float(likeliest._replace(source=sources[index]).score)
        result = _append_instances(result, alternative.instances, score)

    is_no_target = torch.arange(len(offsets), device=offsets.device) == NO_TARGET_INDEX
    expected_ious = likeliest.selector_logits.iou[0, sources].sigmoid()
    embedding_features = [
        (sources == MaskSource.DENSE)[:, None],
        membership.sum(1, keepdim=True).log1p(),
        _measure_agreement(queries, likeliest, logits),
        _measure_expression(likeliest, len(predictions)).expand(len(logits), -1),
    ]
    candidates = Candidates(
        logits[None],
        expected_ious.masked_fill(is_no_target, result.no_target_prob)[None],
        torch.cat(embedding_features, 1)[None],
        no_target=is_no_target[None],
        valid=is_valid[None],
        default=torch.tensor([NO_TARGET_INDEX if result.no_target else 0]),
        objects=membership[None],
        names=CANDIDATE_NAMES,
    )
    return ExpressionCandidates(result, candidates)


def _append_instances(result: SampleResult, masks: Tensor, score: float) -> SampleResult:
    """Add (K, H, W) bool `masks` as instances of the first category that are not chosen."""
    padding = (0, len(masks))
    return result._replace(
        instance_logits=torch.cat([result.instance_logits, compute_instance_logits(masks)]),
        instance_scores=F.pad(result.instance_scores, padding, value=score),
        instance_chosen=F.pad(result.instance_chosen, padding),
        instance_classes=F.pad(result.instance_classes, padding),
    )


def _measure_agreement(
    queries: ImageQueries, prediction: ClausePrediction, logits: Tensor
) -> Tensor:
    """Compare (N, H, W) `logits` with the similarity map, the dense mask and the proposals.

    Returns:
        (N, C) features.
    """
    name_mask = queries.get_name_mask(prediction.clause)
    similarity = name_mask.similarity
    cells = pool_to_cells(logits > 0)  # (N, P)
    areas = cells.sum(1)
    cell_weights = F.normalize(cells, p=1, dim=1)
    inside_similarity = cell_weights @ similarity
    (dense_cells,) = pool_to_cells(name_mask.logits[None].sigmoid())
    object_cells = pool_to_cells(queries.object_logits > 0)
    best_object = compute_ious_from_areas(
        cells.sqrt() @ object_cells.sqrt().T, areas[:, None], object_cells.sum(1)
    ).max(1)
    features = [
        inside_similarity,
        inside_similarity - F.normalize(1 - cells, p=1, dim=1) @ similarity,
        inside_similarity - similarity.max(),
        _center_and_normalize(cells) @ _center_and_normalize(similarity),  # Their correlation.
        cell_weights @ dense_cells,
        cells @ F.normalize(dense_cells, p=1, dim=0),
        best_object.values,
        queries.object_quality[best_object.indices],
        queries.get_object_scores(prediction.clause.text).scores[best_object.indices],
    ]
    return torch.stack(features, 1)


def _center_and_normalize(values: Tensor) -> Tensor:
    return F.normalize(values - values.mean(-1, keepdim=True), dim=-1)


def _measure_expression(prediction: ClausePrediction, clause_count: int) -> Tensor:
    """Return the (C) inputs and outputs of the selector. No feature identifies a name."""
    (selector_logits,) = torch.cat(prediction.selector_logits, 1)
    no_target_logit = prediction.no_target_prob[None].logit(PROBABILITY_EPSILON)
    clause = prediction.clause
    flags = [clause.is_plural, clause.is_known_part, clause_count > 1]
    scalars = [*prediction.alternatives.features, *flags]
    return torch.cat([selector_logits.new_tensor(scalars), selector_logits, no_target_logit])
