"""Running a fitted Venice on a host's candidates, and applying its selection.

Venice is a re-ranker, and the host is the model that proposes the masks. The tuned rule is a
heuristic baseline that is stored with each Venice.
"""

from typing import NamedTuple, TypedDict

from torch import Tensor

from hdc_venice.utils.errors import prefix_errors
from hdc_venice.utils.files import StrPath
from hdc_venice.venice.baselines import ScalarFeatures
from hdc_venice.venice.candidates import Candidates, gather_candidates
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.model import Host, Venice


class SampleVerdict(TypedDict):
    """One sample's N candidates, and those that Venice, the host and the tuned rule select."""

    logits: Tensor  # (N, H, W)
    objects: Tensor  # (N, Q) bool: the host's objects that each mask consists of. Q may be 0.
    names: tuple[str, ...]
    no_target: list[bool]
    valid: list[bool]  # False on padding.
    gains: list[float]  # The predicted change in IoU, relative to the default candidate.
    failure: float  # The predicted probability that the default candidate is wrong.
    choice: int  # The index that Venice selects.
    default: int  # The index that the host selects.
    rule: int  # The index that the tuned rule selects.


class SelectedCandidates(NamedTuple):
    """The selected candidate of each sample, which replaces the host's prediction."""

    logits: Tensor  # (B, H, W)
    no_target: Tensor  # (B) bool
    # (B, Q) bool: the host's objects that the mask consists of. None if the host has no objects.
    instance_chosen: Tensor | None


def apply_selection(candidates: Candidates, candidate_indices: Tensor) -> SelectedCandidates:
    """Gather the candidates at (B) `candidate_indices`.

    The predictor, the detectron2 hook and the ONNX export all use this, so it must not read tensor
    values.
    """
    logits, no_target = candidates.gather_selected(candidate_indices)
    instance_chosen = None
    if candidates.objects.shape[2] > 0:
        instance_chosen = gather_candidates(candidates.objects, candidate_indices)
    return SelectedCandidates(logits, no_target, instance_chosen)


class Reranking:
    """A fitted Venice from a file, which checks that it runs behind the host it was fitted for."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.model = Venice.load(path)

    def rerank_candidates(
        self, candidates: Candidates, host_fingerprint: str
    ) -> tuple[SelectedCandidates, list[SampleVerdict]]:
        """Return the candidates that Venice selects, and the details for each sample."""
        features = compute_features(candidates)
        with prefix_errors(self.path):
            self.model.host.require_compatible(Host.from_features(features, host_fingerprint))
        if self.model.device != features.values.device:
            self.model.to(features.values.device)
        selection = self.model.select_from_features(features)
        rule_selection = self.model.rule.select_candidates(ScalarFeatures.from_features(features))
        selected = apply_selection(candidates, selection.choice)
        # Each tensor is transferred from the device once for the whole batch.
        no_target_flags = candidates.no_target.tolist()
        valid_flags = candidates.valid.tolist()
        gains = selection.gains.tolist()
        failure_probabilities = selection.failure.tolist()
        selected_indices = selection.choice.tolist()
        default_indices = candidates.default.tolist()
        rule_indices = rule_selection.tolist()
        verdicts = [
            SampleVerdict(
                logits=logits,
                objects=candidates.objects[index],
                names=candidates.names,
                no_target=no_target_flags[index],
                valid=valid_flags[index],
                gains=gains[index],
                failure=failure_probabilities[index],
                choice=selected_indices[index],
                default=default_indices[index],
                rule=rule_indices[index],
            )
            for index, logits in enumerate(candidates.logits)
        ]
        return selected, verdicts
