"""The architecture that proposes objects and selects among them. It is not in the HDC paper.

HSD is that paper's hierarchical semantic decoder. Shapes: I images, B expressions, Q proposals.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hdc_venice.hdc.encoders.text import TextFeatures
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.hdc.heads.instance import InstanceLogits
from hdc_venice.hdc.heads.object_proposal import DenseProposals, ObjectProposalHead, ObjectProposals
from hdc_venice.hdc.heads.object_selection import ObjectSelectionHead, merge_selected_masks
from hdc_venice.hdc.layers import repeat_per_expression
from hdc_venice.hdc.network import (
    Network,
    ObjectOutput,
    Output,
    SharedComponents,
    select_images,
    to_log_odds,
    to_two_class_logits,
)

MIN_OBJECT_PROBABILITY = 0.05


class ObjectImageFeatures(NamedTuple):
    level_maps: list[Tensor]  # (I, H, W, C) the input of each HSD level, coarsest first
    dense_proposals: DenseProposals
    proposals: ObjectProposals


class ObjectNetwork(Network[ObjectImageFeatures]):
    """Predicts the union of the object proposals that the expression refers to.

    Args:
        components: their `pixel_decoder` must be a `CoarsePixelDecoder`.
        finder: proposes the objects, once for each image.
        chooser: scores the proposals for each expression, from HSD's queries and mask.
    """

    def __init__(
        self,
        components: SharedComponents,
        *,
        finder: ObjectProposalHead,
        chooser: ObjectSelectionHead,
    ) -> None:
        super().__init__(components)
        self.finder = finder
        self.chooser = chooser

    @property
    def predicts_instances(self) -> bool:
        return True

    @property
    def needs_instance_targets(self) -> bool:
        return True

    @property
    def supports_cuda_graphs(self) -> bool:
        return (
            isinstance(self.backbone, EncoderBackbone)
            and self.backbone.encoder.model.config.model_type == "dinov2"
            and self.text.is_bert
        )

    def get_new_layer_prefixes(
        self, *, has_new_categories: bool, had_instance_head: bool
    ) -> list[str]:
        prefixes = super().get_new_layer_prefixes(
            has_new_categories=has_new_categories, had_instance_head=had_instance_head
        )
        if has_new_categories:
            prefixes += ["finder.classify.", "finder.class_embed.", "chooser.name."]
        return prefixes

    def encode_image(
        self, images: Tensor, encoder_maps: Sequence[Tensor] = ()
    ) -> ObjectImageFeatures:
        *level_maps, detail_map = self._encode_pixels(images, encoder_maps)
        dense_proposals, proposals = self.finder(images, level_maps[-1], detail_map)
        return ObjectImageFeatures(level_maps, dense_proposals, proposals)

    def decode(
        self, image_features: ObjectImageFeatures, text: TextFeatures, image_indices: Tensor | None
    ) -> Output:
        level_maps = select_images(image_features.level_maps, image_indices)
        proposals = select_images(image_features.proposals, image_indices)
        semantic = self._run_semantic_decoder(level_maps, text)
        selection = self.chooser(
            proposals,
            semantic.language,
            semantic.level_queries[-1],
            to_log_odds(semantic.aggregated[-1]),
        )
        merged_mask = to_two_class_logits(merge_selected_masks(proposals, selection))
        counts, no_target_logits = self.counting(
            semantic.level_queries, semantic.language.weight, selection.embedding
        )
        if self.training:
            instances = semantic.build_empty_instances()
        else:
            instance_logits = repeat_per_expression(proposals.masks, counts.shape[0])
            instances = InstanceLogits(instance_logits, selection.scores)
            no_target_logits = _reject_unlikely_objects(no_target_logits, selection.scores)
        return Output(
            level_masks=semantic.level_masks,
            aggregated=[*semantic.aggregated, merged_mask],
            counts=counts,
            no_target_logits=no_target_logits,
            embedding=selection.embedding,
            sentence=text.sentence.float(),
            instances=instances,
            objects=ObjectOutput(
                image_features.dense_proposals, image_features.proposals, selection
            ),
        )


def _reject_unlikely_objects(no_target_logits: Tensor, object_logits: Tensor) -> Tensor:
    """Predict no target where every object's probability is below `MIN_OBJECT_PROBABILITY`.

    The existence head is unreliable on names outside its training categories.

    Args:
        no_target_logits: (B, 2) from the existence head.
        object_logits: (B, Q) the log odds that each object is referred to.
    """
    min_logit = math.log(MIN_OBJECT_PROBABILITY / (1 - MIN_OBJECT_PROBABILITY))
    shortfall = min_logit - object_logits.amax(1)
    is_rejected = (shortfall > 0) & (to_log_odds(no_target_logits) <= 0)
    return torch.where(is_rejected[:, None], to_two_class_logits(shortfall), no_target_logits)
