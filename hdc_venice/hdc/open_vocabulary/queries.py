"""`ImageQueries`: the network's outputs for the texts that one image is queried with.

A clause is one parsed noun phrase, and its anchor is the object that it relates to.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from hdc_venice.hdc.open_vocabulary.clause import Clause
from hdc_venice.hdc.open_vocabulary.network import (
    NameMask,
    ObjectScores,
    OpenImageFeatures,
    OpenVocabularyNetwork,
    Prompt,
)
from hdc_venice.ops.components import connected_components

# The prompt for "the lamp's base" adds "base" and "lamp" to "lamp base" with these weights, because
# "lamp base" alone segments the lamp, and "base" alone is ambiguous.
PART_NAME_WEIGHT = 0.5
PART_OWNER_WEIGHT = -0.5


class ImageQueries:
    """Computes each output once. An instance belongs to one call, and so to one thread."""

    def __init__(self, network: OpenVocabularyNetwork, features: OpenImageFeatures) -> None:
        self.network = network
        self.features = features
        proposals = features.objects.proposals
        self.object_logits = proposals.masks.squeeze(0)  # (Q, H, W)
        self.object_quality = proposals.quality.squeeze(0)  # (Q)
        self.object_classes = proposals.classes.squeeze(0)  # (Q, K)
        self._object_scores: dict[str, ObjectScores] = {}
        self._name_masks: dict[Prompt, NameMask] = {}
        self._components: dict[Prompt, Tensor] = {}

    def prefetch_clauses(self, clauses: Iterable[Clause]) -> None:
        """Compute the outputs for `clauses`, with their anchors and exclusions, in one batch."""
        all_clauses = [child for clause in clauses for child in clause.iterate_clauses()]
        self._score_texts(clause.text for clause in all_clauses)
        self._segment_prompts(map(build_prompt, all_clauses))

    def get_object_scores(self, text: str) -> ObjectScores:
        self._score_texts([text])
        return self._object_scores[text]

    def get_name_mask(self, clause: Clause) -> NameMask:
        prompt = build_prompt(clause)
        self._segment_prompts([prompt])
        return self._name_masks[prompt]

    def get_components(self, clause: Clause) -> Tensor:
        """Return the (H, W) labels of the connected components of `get_name_mask(clause)`."""
        prompt = build_prompt(clause)
        self._segment_prompts([prompt])
        return self._components[prompt]

    def _score_texts(self, texts: Iterable[str]) -> None:
        if missing_texts := sorted(set(texts) - self._object_scores.keys()):
            scores = self.network.score_objects(self.features, missing_texts)
            self._object_scores.update(zip(missing_texts, scores, strict=True))

    def _segment_prompts(self, prompts: Iterable[Prompt]) -> None:
        if missing_prompts := sorted(set(prompts) - self._name_masks.keys()):
            masks = self.network.segment_prompts(self.features, missing_prompts)
            self._name_masks.update(zip(missing_prompts, masks, strict=True))
            # One batch, as each call adds hundreds of operators to an exported graph.
            components = connected_components(torch.stack([mask.logits for mask in masks]) > 0)
            self._components.update(zip(missing_prompts, components, strict=True))


def build_prompt(clause: Clause) -> Prompt:
    """Return the weighted texts whose summed SigLIP 2 embedding represents `clause`."""
    if clause.is_description:
        return ((clause.text, 1.0),)
    if clause.is_known_part:  # Its prototype has the singular noun, without an owner.
        return ((clause.singular_name, 1.0),)
    if clause.anchor and clause.relation == "part" and clause.is_part and not clause.is_garment:
        owner = clause.anchor.head
        return (
            (f"{owner} {clause.name}", 1.0),
            (clause.name, PART_NAME_WEIGHT),
            (owner, PART_OWNER_WEIGHT),
        )
    return ((clause.name, 1.0),)
