"""Routing each clause to the fine-tuned network or to `hdc-open`, and merging their results.

`hdc-open` is the pretrained open-vocabulary model. A clause is one parsed noun phrase, and its
anchor is the object that it relates to.

Shapes: N instances, and H x W pixels at stride 4 of the fine-tuned network's input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hdc_venice.hdc.layers import resize_bilinear
from hdc_venice.hdc.open_vocabulary.candidates import BACKGROUND_LOGIT, select_by_position
from hdc_venice.hdc.open_vocabulary.clause import Clause
from hdc_venice.hdc.open_vocabulary.finetuning.vocabulary import TunedVocabulary
from hdc_venice.hdc.open_vocabulary.instances import find_covered, suppress_duplicates
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression
from hdc_venice.hdc.result import SampleResult

MAX_SIDE_FRACTION = 0.55  # An object "on the left" has its center within this much of the width.


@dataclass(frozen=True)
class ExpressionRouter:
    """Predicts on one image. `predict_tuned` and `predict_open` run one model on a text."""

    vocabulary: TunedVocabulary
    predict_tuned: Callable[[str], SampleResult]
    predict_open: Callable[[str], SampleResult]
    mask_size: tuple[int, int]

    def predict_expression(self, expression: str) -> SampleResult:
        clauses = parse_expression(expression)
        is_covered = [self.vocabulary.covers_clause(clause) for clause in clauses]
        if not any(is_covered):
            return self.predict_open(expression)
        if all(is_covered) and not any(map(self.vocabulary.get_plural_expression, clauses)):
            # Pass the whole expression, as in training.
            return _merge_results([self.predict_tuned(expression)])
        return _merge_results([self._predict_clause(clause) for clause in clauses])

    def _predict_clause(self, clause: Clause) -> SampleResult:
        if not self.vocabulary.covers_clause(clause):
            return _resize_result(self.predict_open(clause.text), self.mask_size)
        if plural_expression := self.vocabulary.get_plural_expression(clause):
            return self._select_instances(clause, self.predict_tuned(plural_expression))
        return self.predict_tuned(clause.text)

    def _predict_mask(self, clause: Clause | None) -> Tensor | None:
        """Return the (H, W) bool mask of `clause`, or None if there is no clause or no target."""
        if clause is None:
            return None
        result = self._predict_clause(clause)
        return None if result.no_target else result.logits > 0

    def _select_instances(self, clause: Clause, result: SampleResult) -> SampleResult:
        """Apply the exclusion and the position words of `clause` to all instances of its name."""
        masks = result.instance_logits > 0
        is_distinct = suppress_duplicates(masks, result.instance_scores, result.instance_chosen)
        indices = is_distinct.nonzero().flatten()
        exclusion = clause.exclusion
        # In "all oil tanks except the left one", the parser replaced "one" with only "tank".
        if exclusion is not None and exclusion.name == clause.head:
            exclusion = replace(exclusion, name=clause.name)
        if (excluded := self._predict_mask(exclusion)) is not None:
            indices = indices[~find_covered(masks[indices], excluded)]
        anchor = self._predict_mask(clause.anchor)
        # For other anchors, such as "the corner", absence is unreliable.
        requires_anchor = clause.anchor is not None and self.vocabulary.covers_clause(clause.anchor)
        if (requires_anchor and anchor is None) or _is_on_opposite_side(clause, masks[indices]):
            indices = indices[:0]
        indices = indices[select_by_position(clause, masks[indices], anchor)]
        if len(indices) == is_distinct.sum():
            return result
        is_chosen = torch.zeros_like(is_distinct).index_fill(0, indices, True)
        logits = result.instance_logits.masked_fill(~is_chosen[:, None, None], BACKGROUND_LOGIT)
        result = result._replace(logits=logits.amax(0), instance_chosen=is_chosen)
        return result if len(indices) else result._replace(no_target=True, no_target_prob=1.0)


def _is_on_opposite_side(clause: Clause, instances: Tensor) -> bool:
    """Whether the only instance contradicts "left" or "right". It is still "the leftmost"."""
    has_side = clause.directions in (("left",), ("right",)) and "most" not in clause.text
    if len(instances) != 1 or not has_side:
        return False
    *_, columns = instances.nonzero(as_tuple=True)
    center_x = (float(columns.float().mean()) + 0.5) / instances.shape[2]
    return (center_x if "left" in clause.directions else 1 - center_x) > MAX_SIDE_FRACTION


def _resize_result(result: SampleResult, size: tuple[int, int]) -> SampleResult:
    others = result.other_objects
    if others is not None:
        others = others._replace(logits=resize_bilinear(others.logits[None], size)[0])
    return result._replace(
        logits=resize_bilinear(result.logits[None, None], size)[0, 0],
        instance_logits=resize_bilinear(result.instance_logits[None], size)[0],
        other_objects=others,
    )


def _merge_results(results: Sequence[SampleResult]) -> SampleResult:
    """Return the union of the results that have a target or, if none has, the likeliest one.

    Its `counts` are the numbers of distinct instances, as those of `hdc-open` are.
    """
    likeliest = min(results, key=lambda result: result.no_target_prob)
    included = [result for result in results if not result.no_target] or [likeliest]
    categories = list(dict.fromkeys(name for result in results for name in result.counts))
    logits = torch.stack([result.logits for result in included]).amax(0)
    instance_logits = torch.cat([result.instance_logits for result in included])
    scores = torch.cat([result.instance_scores for result in included])
    is_chosen = torch.cat([result.instance_chosen for result in included])
    classes = torch.cat([_remap_classes(result, categories) for result in included])
    is_distinct = suppress_duplicates(instance_logits > 0, scores, is_chosen)
    counts = classes[is_distinct].bincount(minlength=len(categories)) * (not likeliest.no_target)
    return likeliest._replace(
        logits=logits,
        levels=[logits],
        instance_logits=instance_logits,
        instance_scores=scores,
        instance_chosen=is_chosen,
        instance_classes=classes,
        counts=dict(zip(categories, counts.float().tolist(), strict=True)),
    )


def _remap_classes(result: SampleResult, categories: list[str]) -> Tensor:
    """Return (N) each instance's index into `categories`."""
    class_ids = [categories.index(name) for name in result.counts]
    return result.instance_classes.new_tensor(class_ids)[result.instance_classes]
