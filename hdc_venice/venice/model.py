"""A fitted Venice: the re-rankers, their gate, and the host that they were fitted for.

The host is the model whose candidate masks are re-ranked, and the default is its own prediction.
The gate is the set of thresholds above which another candidate replaces the default.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from hdc_venice.acceleration.cuda_graphs import CudaGraphCache
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath
from hdc_venice.venice.baselines import Rule
from hdc_venice.venice.candidates import Candidates
from hdc_venice.venice.features import (
    NUM_MASK_FEATURES,
    Features,
    compute_features,
    get_cell_columns,
)
from hdc_venice.venice.gate import CLOSED_GATE, Gate, InputRange
from hdc_venice.venice.recipe import Recipe
from hdc_venice.venice.reranker import Reranker
from hdc_venice.weights import load_strictly, read_stored, resolve_weights_path, write_stored

# The Venice files that ship with the package, by the name of their host.
PRETRAINED_FILES = {
    name: Path(__file__).with_name(f"{name}.pth") for name in ("hdc-open", "starter", "starter-sam")
}
_REQUIRED_KEYS = ("model", "recipe", "host", "gate", "rule", "summary", "seen_images")


class Host(NamedTuple):
    """Identifies the model whose candidates a cache holds or a Venice re-ranks.

    Venice files store the fields by name.
    """

    candidates: int  # N
    embedding_size: int  # D
    fingerprint: str = ""  # A hash of its weights. Empty if unknown.

    @classmethod
    def from_features(cls, features: Features, fingerprint: str = "") -> "Host":
        _, num_candidates, num_features = features.values.shape
        return cls(num_candidates, num_features - NUM_MASK_FEATURES, fingerprint)

    def require_compatible(self, other: "Host") -> None:
        """Raise an `InputError` if the shapes differ, or if two known fingerprints do."""
        if self.candidates != other.candidates or self.embedding_size != other.embedding_size:
            raise InputError(
                f"made for a host with {self.candidates} candidates and embeddings of size "
                f"{self.embedding_size}, but this one has {other.candidates} and "
                f"{other.embedding_size}"
            )
        if self.fingerprint and other.fingerprint and self.fingerprint != other.fingerprint:
            raise InputError(
                f"made for a host with other weights ({self.fingerprint}, not "
                f"{other.fingerprint}). Cache and fit Venice again for this one"
            )


class Selection(NamedTuple):
    """Venice's decision for B samples with N candidates each.

    Attributes:
        choice: (B) the index of the selected candidate.
        failure: (B) the probability that the host fails. 0 outside the fitted input range.
        gains: (B, N) each candidate's predicted IoU minus the default's.
    """

    choice: Tensor
    failure: Tensor
    gains: Tensor


class Venice(nn.Module):
    """An ensemble of re-rankers with a gate. Call it on `Candidates` to get a `Selection`.

    Obtain one from `fit` or `Venice.load`. The constructor gives random weights and a closed gate.

    Attributes:
        recipe: its settings.
        host: the shapes and the fingerprint of the model that it was fitted for.
        gate: the thresholds above which it replaces the host's prediction.
        input_range: the range of its inputs in fitting. Outside it, the default is kept.
        rule: the best simple rule on the same data, as a baseline.
        summary: one sentence that says whether the gate is open, and why.
        seen_images: the int64 keys of the images that the fitting used.
    """

    def __init__(self, recipe: Recipe, host: Host) -> None:
        super().__init__()
        self.recipe = recipe
        self.host = host
        self.members = nn.ModuleList(
            Reranker(recipe, num_candidates=host.candidates, embedding_size=host.embedding_size)
            for _ in range(recipe.members)
        )
        # Grid cells are not checked: a mask in a cell that no fitting sample covered is ordinary.
        member = self.get_member(0)
        cell_columns = torch.tensor(get_cell_columns(host.embedding_size))
        is_checked = torch.ones(member.num_inputs, dtype=torch.bool)
        is_checked[: len(member.columns)] = ~torch.isin(member.columns, cell_columns)
        self.input_range = InputRange(is_checked)
        self.gate = CLOSED_GATE
        self.rule = Rule()
        self.summary = "Not fitted."
        self.seen_images = torch.zeros(0, dtype=torch.int64)
        self.graphs = CudaGraphCache()
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_member(self, index: int) -> Reranker:
        return cast(Reranker, self.members[index])

    @torch.no_grad()
    def forward(self, candidates: Candidates) -> Selection:
        """Select one candidate for each sample. `candidates` must be on `self.device`.

        Raises:
            InputError: if N or D differs from that of the fitting samples.
        """
        # The gate is an argument, so that changing it records a new CUDA graph.
        return self.graphs(self._select_from_fields, vars(candidates), self.gate)

    @torch.no_grad()
    def select_from_features(
        self, features: Features, member_index: int | None = None
    ) -> Selection:
        """Select by the mean output of all members, or by the member `member_index` alone."""
        return self.graphs(self._compute_selection, features, self.gate, member_index)

    def _select_from_fields(self, candidate_fields: dict[str, Any], gate: Gate) -> Selection:
        return self._compute_selection(compute_features(Candidates(**candidate_fields)), gate, None)

    def _compute_selection(
        self, features: Features, gate: Gate, member_index: int | None
    ) -> Selection:
        with prefix_errors("Venice"):
            self.host.require_compatible(Host.from_features(features))
        members = self.members if member_index is None else [self.members[member_index]]
        with torch.autocast(features.values.device.type, enabled=False):
            inputs = self.get_member(0).build_inputs(features)
            outputs = [member(features, inputs) for member in members]
        failure_logits = torch.stack([output.failure_logits for output in outputs]).mean(0)
        gains = torch.stack([output.gains for output in outputs]).mean(0)
        # A NaN in a sample's features propagates to its probability, which keeps its default.
        probabilities = failure_logits.sigmoid() * ~self.input_range(inputs, features.valid)
        selected_indices = gate.select_candidates(probabilities, gains, features)
        return Selection(selected_indices, probabilities, gains)

    def save(self, path: StrPath) -> None:
        """Write a file that `Venice.load`, `Predictor` and `MODEL.VENICE.WEIGHTS` accept."""
        content: dict[str, Any] = {
            "model": self.state_dict(),
            "recipe": dataclasses.asdict(self.recipe),
            "host": self.host._asdict(),
            "gate": self.gate._asdict(),
            "rule": self.rule._asdict(),
            "summary": self.summary,
            "seen_images": self.seen_images,
            "input_bounds": self.input_range.bounds,
        }
        write_stored(path, "Venice", content)

    @classmethod
    def load(cls, path: StrPath) -> "Venice":
        """Load a Venice onto the CPU.

        Args:
            path: a file, an `hf://owner/repository` name, or a key of `PRETRAINED_FILES`.
        """
        if isinstance(path, str):
            path = PRETRAINED_FILES.get(path, path)
        local_path = resolve_weights_path(path, "venice_final.pth")
        content = read_stored(local_path, "Venice", _REQUIRED_KEYS)
        with prefix_errors(path):
            venice = cls(Recipe(**content["recipe"]), Host(**content["host"]))
            load_strictly(venice, content["model"])
        venice.input_range.bounds.copy_(content["input_bounds"])
        venice.gate = Gate(**content["gate"])
        venice.rule = Rule(**content["rule"])
        venice.summary = content["summary"]
        venice.seen_images = content["seen_images"].clone()
        return venice
