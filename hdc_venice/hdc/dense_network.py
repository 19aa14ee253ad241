"""The HDC paper's architecture, which classifies each pixel."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from hdc_venice.acceleration.chunking import apply_in_chunks
from hdc_venice.hdc.encoders.fusion import LanguageFusion
from hdc_venice.hdc.encoders.swin import Swin
from hdc_venice.hdc.encoders.text import TextFeatures
from hdc_venice.hdc.heads.detail import DetailHead
from hdc_venice.hdc.heads.instance import InstanceHead
from hdc_venice.hdc.network import (
    Network,
    Output,
    SharedComponents,
    select_images,
    to_log_odds,
    to_two_class_logits,
)


class DenseImageFeatures(NamedTuple):
    images: Tensor  # (I, 3, H, W), normalized
    # The last maps that do not depend on the expression: those of the pixel decoder without
    # fusion, those of the backbone with fusion, and none with active language gates.
    maps: list[Tensor]


class DenseNetwork(Network[DenseImageFeatures]):
    """Predicts the sum of the masks from the levels of the semantic decoder (HSD).

    Args:
        fusion: mixes language into the backbone's maps. Without it, the pixel decoder runs once for
            each image, not for each expression.
        instances: splits the mask into instances.
        detail: upsamples the mask to stride 4. It is required with a `CoarsePixelDecoder`.
    """

    def __init__(
        self,
        components: SharedComponents,
        *,
        fusion: nn.Module | None = None,
        instances: InstanceHead | None = None,
        detail: DetailHead | None = None,
    ) -> None:
        super().__init__(components, fusion=fusion)
        self.instances = instances
        self.detail = detail

    @property
    def predicts_instances(self) -> bool:
        return self.instances is not None

    @property
    def needs_instance_targets(self) -> bool:
        return self.detail is not None

    @property
    def supports_cuda_graphs(self) -> bool:
        return isinstance(self.backbone, Swin) and self.text.is_bert and self.detail is None

    def get_new_layer_prefixes(
        self, *, has_new_categories: bool, had_instance_head: bool
    ) -> list[str]:
        prefixes = super().get_new_layer_prefixes(
            has_new_categories=has_new_categories, had_instance_head=had_instance_head
        )
        if self.instances is not None and not had_instance_head:
            prefixes.append("instances.")
        return prefixes

    def encode_image(
        self, images: Tensor, encoder_maps: Sequence[Tensor] = ()
    ) -> DenseImageFeatures:
        if self.fusion is None:
            return DenseImageFeatures(images, self._encode_pixels(images, encoder_maps))
        if isinstance(self.fusion, LanguageFusion) and self.fusion.has_active_gates:
            return DenseImageFeatures(images, [])
        return DenseImageFeatures(images, self._run_backbone(images, encoder_maps))

    def decode(
        self, image_features: DenseImageFeatures, text: TextFeatures, image_indices: Tensor | None
    ) -> Output:
        if self.fusion is None:
            return self._decode_pixel_maps(select_images(image_features.maps, image_indices), text)
        if isinstance(self.fusion, LanguageFusion) and not image_features.maps:
            fused_maps = self.fusion.run_gated_backbone(
                self.backbone, image_features.images, text, image_indices
            )
        else:
            stage_maps = [x.permute(0, 2, 3, 1) for x in image_features.maps]
            fused_maps = self.fusion(stage_maps, text, image_indices)
        return apply_in_chunks(self._decode_fused_maps, fused_maps, text, like=fused_maps[0])

    def _decode_fused_maps(self, fused_maps: list[Tensor], text: TextFeatures) -> Output:
        return self._decode_pixel_maps(self._run_pixel_decoder(fused_maps), text)

    def _decode_pixel_maps(self, pixel_maps: list[Tensor], text: TextFeatures) -> Output:
        semantic = self._run_semantic_decoder(pixel_maps, text)
        *_, coarse_map, fine_map = pixel_maps
        aggregated = semantic.aggregated
        if self.detail is not None:
            logits = self.detail(semantic.embedding, to_log_odds(aggregated[-1]), fine_map)
            aggregated = [*aggregated, to_two_class_logits(logits)]
        if self.instances is None:
            instances = semantic.build_empty_instances()
        else:
            logits = to_log_odds(aggregated[-1])
            instances = self.instances(coarse_map, fine_map, logits, semantic.language)
        counts, no_target_logits = self.counting(
            semantic.level_queries, semantic.language.weight, semantic.embedding
        )
        return Output(
            level_masks=semantic.level_masks,
            aggregated=aggregated,
            counts=counts,
            no_target_logits=no_target_logits,
            embedding=semantic.embedding,
            sentence=text.sentence.float(),
            instances=instances,
        )
