"""Synthetic results of a model that selects among object proposals. Logits have the image size."""

import numpy as np
import torch

from hdc_venice import Prediction
from hdc_venice.hdc.result import SampleResult
from hdc_venice.venice.objects import FoundObjects, from_objects, rank_distinct_objects
from hdc_venice.venice.reranking import SampleVerdict

SIZE = (40, 60)


def draw_logits(*boxes, value=5.0):
    """Return logits that are `value` in each (x1, y1, x2, y2) box, and -5 elsewhere."""
    logits = np.full(SIZE, -5, np.float32)
    for left, top, right, bottom in boxes:
        logits[top:bottom, left:right] = value
    return logits


def build_result(object_logits, scores, selected_indices, no_target_prob=0.1):
    instance_logits = torch.from_numpy(np.stack(object_logits))
    is_selected = torch.zeros(len(scores), dtype=torch.bool)
    is_selected[list(selected_indices)] = True
    return SampleResult(
        logits=instance_logits[is_selected].amax(0),
        levels=[],
        instance_logits=instance_logits,
        instance_scores=torch.tensor(scores).logit(),
        instance_chosen=is_selected,
        instance_classes=torch.arange(len(scores)),
        no_target=no_target_prob > 0.5,
        no_target_prob=no_target_prob,
        counts={f"category {index}": 0.0 for index in range(len(scores))},
    )


def apply_venice(result, candidate_name):
    """Return `result` after the Venice re-ranker selects the candidate mask `candidate_name`."""
    masks = result.instance_logits[None]
    scores = result.instance_scores[None]
    objects = FoundObjects(
        answer=result.logits[None],  # The logits of the predicted mask.
        no_target=torch.tensor([result.no_target_prob]).logit(),
        masks=masks,
        scores=scores,
        chosen=result.instance_chosen[None],
        likeliest=rank_distinct_objects(masks, scores),  # Indices of the top objects.
        traits=scores[..., None],  # Arbitrary object features.
        sentence=scores,  # Arbitrary expression features.
    )
    candidates = from_objects(objects)
    index = candidates.names.index(candidate_name)
    verdict = SampleVerdict(
        logits=candidates.logits[0],
        objects=candidates.objects[0],
        names=candidates.names,
        no_target=candidates.no_target[0].tolist(),
        valid=candidates.valid[0].tolist(),
        gains=[0.0] * len(candidates.names),  # Predicted changes in IoU.
        failure=1.0,  # The predicted probability that the default mask is wrong.
        choice=index,
        default=int(candidates.default),
        rule=0,  # The index that the baseline rule selects.
    )
    return result._replace(
        logits=verdict["logits"][index],
        instance_chosen=verdict["objects"][index],
        no_target=verdict["no_target"][index],
        venice=verdict,
    )


def decode_result(result, **options):
    return Prediction.from_result(result, SIZE, **options)
