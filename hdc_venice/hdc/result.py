"""The model's result in evaluation mode, for a batch and for one sample.

Venice is the optional re-ranker that can replace a prediction with another candidate mask.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hdc_venice.hdc.network import Output, to_log_odds

if TYPE_CHECKING:
    from hdc_venice.venice.reranking import SampleVerdict, SelectedCandidates


class OtherObjects(NamedTuple):
    """K objects that a model found in addition to its instances, for `Prediction.select_object`."""

    logits: Tensor  # (K, H, W)
    scores: Tensor  # (K) log odds
    categories: list[str]


class SampleResult(NamedTuple):
    """One sample of a `BatchResult`. The field names are the keys of `HDC`'s dictionaries."""

    logits: Tensor
    levels: list[Tensor]
    instance_logits: Tensor
    instance_scores: Tensor
    instance_chosen: Tensor
    instance_classes: Tensor
    no_target: bool
    no_target_prob: float
    counts: dict[str, float]
    venice: "SampleVerdict | None" = None  # Set if Venice selected `logits` and `no_target`.
    other_objects: OtherObjects | None = None

    def pad_instances(self, instance_count: int) -> "SampleResult":
        """Return a copy that repeats the last instance, as `Candidates.concatenate` does."""
        indices = torch.arange(instance_count).clamp(max=len(self.instance_scores) - 1)
        return self._replace(
            instance_logits=self.instance_logits[indices],
            instance_scores=self.instance_scores[indices],
            instance_chosen=self.instance_chosen[indices],
            instance_classes=self.instance_classes[indices],
        )


def replace_predictions(
    results: Sequence[SampleResult], selected: "SelectedCandidates"
) -> list[SampleResult]:
    """Return copies of `results` that predict the `selected` candidates."""
    instance_chosen = selected.instance_chosen
    return [
        result._replace(
            logits=selected.logits[index],
            no_target=no_target,
            instance_chosen=(
                result.instance_chosen if instance_chosen is None else instance_chosen[index]
            ),
        )
        for index, (result, no_target) in enumerate(
            zip(results, selected.no_target.tolist(), strict=True)
        )
    ]


class BatchResult(NamedTuple):
    """The predictions for B expressions. Only `split_samples` reads tensor values, so that
    everything before it can be exported."""

    logits: Tensor  # (B, H, W) at stride 4: target minus background
    levels: list[Tensor]  # (B, h, w) the network's logits after each level, coarsest first
    instance_logits: Tensor  # (B, Q, H, W). Q is 0 for a model that predicts no instances.
    instance_scores: Tensor  # (B, Q) log odds
    instance_chosen: Tensor  # (B, Q) bool: the instances that can be part of the mask
    instance_classes: Tensor  # (B, Q) indices into `counts`, or (B, 0) if there are no classes
    no_target: Tensor  # (B) bool
    no_target_prob: Tensor  # (B) the network's probability, which Venice does not change
    counts: Tensor  # (B, K)

    @classmethod
    def from_output(cls, output: Output) -> "BatchResult":
        levels = [to_log_odds(mask) for mask in output.aggregated]
        no_target_log_odds = to_log_odds(output.no_target_logits)
        return cls(
            logits=levels[-1],
            levels=levels,
            instance_logits=output.instances.logits,
            instance_scores=output.instances.scores,
            instance_chosen=output.chosen,
            instance_classes=output.instance_classes,
            no_target=no_target_log_odds > 0,
            no_target_prob=no_target_log_odds.sigmoid(),
            counts=output.counts,
        )

    def replace_prediction(self, selected: "SelectedCandidates") -> "BatchResult":
        """Return a copy that predicts the `selected` candidates."""
        result = self._replace(logits=selected.logits, no_target=selected.no_target)
        if selected.instance_chosen is None:
            return result
        return result._replace(instance_chosen=selected.instance_chosen)

    def split_samples(self, categories: Sequence[str]) -> list[SampleResult]:
        """Return each sample's result. `categories` names the K columns of `counts`."""
        # Concatenated, so that there is only one transfer from the device.
        scalars = torch.cat([self.no_target[:, None], self.no_target_prob[:, None], self.counts], 1)
        return [
            SampleResult(
                logits=self.logits[index],
                levels=[level[index] for level in self.levels],
                instance_logits=self.instance_logits[index],
                instance_scores=self.instance_scores[index],
                instance_chosen=self.instance_chosen[index],
                instance_classes=self.instance_classes[index],
                no_target=bool(no_target),
                no_target_prob=no_target_prob,
                counts=dict(zip(categories, counts, strict=True)),
            )
            for index, (no_target, no_target_prob, *counts) in enumerate(scalars.tolist())
        ]
