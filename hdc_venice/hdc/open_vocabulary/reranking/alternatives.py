"""The masks that `hdc-open` considered for a clause, besides the one that it predicts.

A clause is one parsed noun phrase. Its masks come from the object proposals or from the dense head,
and become candidates for the Venice re-ranker.

Shapes: K instances, and H x W pixels at stride 4.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from hdc_venice.hdc.open_vocabulary.candidates import restrict_logits
from hdc_venice.hdc.open_vocabulary.decoding import ClausePrediction
from hdc_venice.hdc.open_vocabulary.instances import find_covered
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.selector import MaskSource
from hdc_venice.venice.objects import rank_distinct_objects


class AlternativeName(enum.StrEnum):
    """The order is that of Venice's candidates, so changing it invalidates every fitted Venice."""

    OBJECTS = "the selected objects"
    DENSE = "the dense mask"
    MEAN = "the mean of the objects and the dense mask"
    UNION = "the objects and the dense mask together"
    INTERSECTION = "the overlap of the objects and the dense mask"
    FIRST_OBJECT = "the likeliest object"
    SECOND_OBJECT = "the second object"
    TWO_OBJECTS = "the two likeliest objects"
    LARGEST_INSTANCE = "the largest instance of the dense mask"
    OTHER_INSTANCES = "the other instances of the dense mask"


class Alternative(NamedTuple):
    logits: Tensor  # (H, W)
    instances: Tensor  # (K, H, W) bool
    source: MaskSource  # The source whose score it gets.


def list_alternatives(
    queries: ImageQueries, prediction: ClausePrediction
) -> dict[AlternativeName, Alternative]:
    """Return the non-empty alternatives that differ from the predicted mask."""
    alternatives: dict[AlternativeName, Alternative] = {}
    sources = {
        source: Alternative(candidate.logits, candidate.instances, source)
        for source, candidate in prediction.alternatives.candidates.items()
    }
    objects = sources[MaskSource.OBJECT]
    dense = sources[MaskSource.DENSE]
    if prediction.required_source is not MaskSource.DENSE:
        alternatives |= _list_objects(queries, prediction.clause.text)
        alternatives[AlternativeName.OBJECTS] = objects
    if prediction.required_source is not MaskSource.OBJECT:
        alternatives |= _list_dense_instances(dense)
        alternatives[AlternativeName.DENSE] = dense
    predicted = sources[MaskSource(int(prediction.source))]
    if prediction.required_source is None:
        (other,) = (x for x in sources.values() if x is not predicted)
        alternatives |= _combine_sources(predicted, other)
    predicted_mask = predicted.logits > 0
    return {
        name: alternative
        for name, alternative in alternatives.items()
        if len(alternative.instances) > 0
        and (mask := alternative.logits > 0).any()
        and not mask.equal(predicted_mask)
    }


def _list_objects(queries: ImageQueries, text: str) -> dict[AlternativeName, Alternative]:
    scores = queries.get_object_scores(text).joint_logits
    (ranking,) = rank_distinct_objects(queries.object_logits[None], scores[None])
    indices_by_name = {
        AlternativeName.FIRST_OBJECT: ranking[:1],
        AlternativeName.SECOND_OBJECT: ranking[1:2],
        AlternativeName.TWO_OBJECTS: ranking[:2],
    }
    alternatives: dict[AlternativeName, Alternative] = {}
    for name, indices in indices_by_name.items():
        logits = queries.object_logits[indices]
        alternatives[name] = Alternative(logits.amax(0), logits > 0, MaskSource.OBJECT)
    return alternatives


def _list_dense_instances(dense: Alternative) -> dict[AlternativeName, Alternative]:
    if len(dense.instances) < 2:
        return {}
    by_area = dense.instances[dense.instances.sum((1, 2)).argsort(descending=True)]
    instances_by_name = {
        AlternativeName.LARGEST_INSTANCE: by_area[:1],
        AlternativeName.OTHER_INSTANCES: by_area[1:],
    }
    return {
        name: Alternative(restrict_logits(dense.logits, instances.any(0)), instances, dense.source)
        for name, instances in instances_by_name.items()
    }


def _combine_sources(
    predicted: Alternative, other: Alternative
) -> dict[AlternativeName, Alternative]:
    logits = torch.stack([predicted.logits, other.logits])
    new_instances = other.instances[~find_covered(other.instances, predicted.logits > 0)]
    all_instances = torch.cat([predicted.instances, new_instances])
    return {
        AlternativeName.MEAN: Alternative(
            logits.sigmoid().mean(0).logit(1e-4), all_instances, predicted.source
        ),
        AlternativeName.UNION: Alternative(logits.amax(0), all_instances, predicted.source),
        AlternativeName.INTERSECTION: predicted._replace(logits=logits.amin(0)),
    }
