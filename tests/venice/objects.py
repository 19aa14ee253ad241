"""A synthetic host with four objects, each a vertical stripe.

A host is a model whose candidate masks the Venice re-ranker chooses among.
"""

import torch

from hdc_venice.venice.objects import FoundObjects, rank_distinct_objects


def make_stripe_logits(*column_ranges, size=16):
    """Return (K, size, size) logits, each positive on one of K (start, stop) `column_ranges`."""
    columns = torch.arange(size).expand(size, size)
    masks = [(start <= columns) & (columns < stop) for start, stop in column_ranges]
    return torch.where(torch.stack(masks), 4.0, -4.0)


def make_objects(object_scores, no_target_logit=-1.0):
    """Objects 0 and 1 are near duplicates. The host selects the object with the highest score."""
    masks = make_stripe_logits((0, 6), (0, 5), (8, 10), (12, 16))[None]
    scores = torch.tensor([object_scores])
    is_selected = scores == scores.max()
    object_features = torch.arange(4.0).view(1, 4, 1)
    expression_features = torch.ones(1, 2)
    return FoundObjects(
        masks[is_selected],
        torch.tensor([no_target_logit]),
        masks,
        scores,
        is_selected,
        rank_distinct_objects(masks, scores),
        object_features,
        expression_features,
    )
