"""The base class of HDC's architectures (figure 2 of its paper), and their common `Output`.

HSD is the paper's hierarchical semantic decoder, which predicts a mask at each of its levels. The
object heads propose objects and select among them. Only `ObjectNetwork` has them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hdc_venice.acceleration.cuda_graphs import CudaGraphCache
from hdc_venice.hdc.decoders.aggregation import aggregate_masks, apply_kernel
from hdc_venice.hdc.encoders.text import Queries, QueryBuilder, TextEncoder, TextFeatures
from hdc_venice.hdc.heads.count import CountHead
from hdc_venice.hdc.heads.instance import InstanceLogits
from hdc_venice.hdc.heads.object_proposal import DenseProposals, ObjectProposals
from hdc_venice.hdc.heads.object_selection import ObjectSelection
from hdc_venice.hdc.losses.custom_losses import record_features

NUM_LEVELS = 3  # The number of HSD levels.

# What `Network.encode_image` returns. Each architecture defines a named tuple for it.
ImageFeatures = tuple[object, ...]


class CachedFeatures(NamedTuple):
    """Precomputed features, for which the network skips its encoders. Each field may be empty."""

    maps: Sequence[Tensor] = ()  # The output of a frozen `VisionEncoder`.
    text: Sequence[Tensor] = ()  # `words` and `sentence` of a frozen encoder's `TextFeatures`.
    image_features: ImageFeatures = ()  # The output of `Network.encode_image`.


class ObjectOutput(NamedTuple):
    """The outputs of the two object heads."""

    dense_proposals: DenseProposals
    proposals: ObjectProposals
    selection: ObjectSelection


class Output(NamedTuple):
    """All in float32. In a mask, channel 0 is the background and channel 1 the target."""

    level_masks: list[Tensor]  # (B, 2, H, W) the mask of each HSD level, coarsest first
    aggregated: list[Tensor]  # Their cumulative sums. The last item is the prediction, at stride 4.
    counts: Tensor  # (B, K)
    no_target_logits: Tensor  # (B, 2) for "a target exists" and "no target"
    embedding: Tensor  # (B, C) the pooled queries of the last level
    sentence: Tensor  # (B, C') the text encoder's embedding of the expression
    instances: InstanceLogits
    # Empty without object heads. It is not None, as CUDA graphs and chunking need tensor leaves.
    objects: ObjectOutput | tuple[()] = ()

    @property
    def logits(self) -> Tensor:
        """(B, H, W) at stride 4: target minus background."""
        return to_log_odds(self.aggregated[-1])

    @property
    def chosen(self) -> Tensor:
        """(B, Q) bool: the `instances` that can be part of the predicted mask."""
        if self.objects:
            return self.objects.selection.is_selected
        return self.instances.scores > -torch.inf

    @property
    def instance_classes(self) -> Tensor:
        """(B, Q) each instance's index into `counts`, or (B, 0) without object heads."""
        if self.objects:
            return self.objects.selection.classes
        return self.counts[:, :0].long()


class SharedComponents(NamedTuple):
    """The components of every architecture. Field names of modules are state-dict keys.

    A registered class can replace a decoder or a head.
    """

    text: TextEncoder
    backbone: nn.Module  # Maps (I, 3, H, W) to a dictionary of feature maps.
    feature_names: Sequence[str]  # The keys of its maps at strides 4, 8, 16 and 32.
    pixel_decoder: nn.Module  # A `PixelDecoder` or a `CoarsePixelDecoder`.
    queries: QueryBuilder
    decoder: nn.Module  # A `SemanticDecoder`.
    kernels: nn.Module  # `LevelKernels` or `GatedKernels`.
    counting: nn.Module  # A `CountHead`.
    level_weights: Sequence[float]  # The weight of each level's mask in the sum, coarsest first.
    predicts_counts: bool
    has_custom_parts: bool


class SemanticOutput(NamedTuple):
    """The result of HSD and mask aggregation (MMA), which the heads take as input."""

    language: Queries  # The input queries of HSD.
    level_queries: Sequence[Tensor]  # (B, N, C) after each level
    level_masks: list[Tensor]  # (B, 2, H, W) the mask of each level, coarsest first
    # The cumulative sums of `level_masks`. The last is at the finest level's stride.
    aggregated: list[Tensor]
    embedding: Tensor  # (B, C) the weighted mean of the last level's queries

    def build_empty_instances(self) -> InstanceLogits:
        """Return `InstanceLogits` with Q = 0."""
        return InstanceLogits(self.aggregated[-1][:, :0], self.embedding[:, :0].float())


def to_log_odds(two_class_logits: Tensor) -> Tensor:
    """(B, 2, ...) logits -> (B, ...) the log odds of class 1."""
    return two_class_logits[:, 1] - two_class_logits[:, 0]


def to_two_class_logits(log_odds: Tensor) -> Tensor:
    """(B, ...) the log odds of class 1 -> (B, 2, ...) logits."""
    return torch.stack([torch.zeros_like(log_odds), log_odds], 1)


def select_images[Tensors](tensors: Tensors, image_indices: Tensor | None) -> Tensors:
    """Index nested (I, ...) tensors by (B) `image_indices`. With None, return them unchanged."""
    if image_indices is None:
        return tensors
    return tree_map_only(Tensor, lambda tensor: tensor.index_select(0, image_indices), tensors)


class Network[Features: ImageFeatures](nn.Module, ABC):
    """Maps images and token ids to masks, counts and no-target logits.

    An architecture adds its heads, and implements `encode_image` and `decode`.

    Args:
        fusion: the neck of an architecture that fuses language into the backbone's features. It is
            registered here because weight fingerprints and optimizer states depend on the order
            of the parameters.
    """

    def __init__(self, components: SharedComponents, *, fusion: nn.Module | None = None) -> None:
        super().__init__()
        self.text = components.text
        self.backbone = components.backbone
        self.feature_names = components.feature_names
        self.fusion = fusion
        self.pixel_decoder = components.pixel_decoder
        self.queries = components.queries
        self.decoder = components.decoder
        self.kernels = components.kernels
        self.counting = components.counting
        self.level_weights = components.level_weights
        self.predicts_counts = components.predicts_counts
        self.has_custom_parts = components.has_custom_parts
        self.graphs = CudaGraphCache(enabled=False)

    @abstractmethod
    def encode_image(self, images: Tensor, encoder_maps: Sequence[Tensor] = ()) -> Features:
        """Compute the features that do not depend on the expression.

        Args:
            images: (I, 3, H, W), normalized.
            encoder_maps: the output of a frozen `VisionEncoder` for `images`, if it is cached.
        """

    @abstractmethod
    def decode(
        self, image_features: Features, text: TextFeatures, image_indices: Tensor | None
    ) -> Output:
        """Predict for B expressions from the output of `encode_image`. See `forward`."""

    @property
    @abstractmethod
    def predicts_instances(self) -> bool:
        """Whether `Output.instances` has any queries in evaluation mode."""

    @property
    @abstractmethod
    def needs_instance_targets(self) -> bool:
        """Whether training needs `Targets.objects`, the annotated objects of each image."""

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether the forward pass is known not to branch on tensor values."""
        return False

    @property
    def broadcasts_images(self) -> bool:
        """Whether `image_indices` can be None if each image has B / I consecutive expressions."""
        return self.fusion is None and not self.has_custom_parts

    def get_image_modules(self) -> list[nn.Module]:
        """Return the child modules whose linear layers process feature maps."""
        modules = (self.backbone, self.fusion, self.pixel_decoder)
        return [module for module in modules if module is not None]

    def get_new_layer_prefixes(
        self, *, has_new_categories: bool, had_instance_head: bool
    ) -> list[str]:
        """Return the key prefixes of the layers that fine-tuning cannot load from a checkpoint.

        Args:
            has_new_categories: whether the checkpoint was trained on other categories.
            had_instance_head: whether the checkpoint has an `InstanceHead`.
        """
        prefixes = []
        if has_new_categories and isinstance(self.counting, CountHead):
            if self.predicts_counts:
                prefixes.append("counting.count.2.")
            if self.counting.from_counts:
                prefixes.append("counting.existence.")
        return prefixes

    def forward(
        self,
        images: Tensor,
        token_ids: Tensor,
        attention_mask: Tensor,
        image_indices: Tensor | None = None,
        cached_features: CachedFeatures = CachedFeatures(),  # noqa: B008
    ) -> Output:
        """Predict for B expressions on I images.

        Args:
            images: (I, 3, H, W), normalized.
            token_ids: (B, T).
            attention_mask: (B, T) bool, False on padding.
            image_indices: (B) the image of each expression. It can be None if images and
                expressions pair up in order. See also `broadcasts_images`.
        """
        arguments = (images, token_ids, attention_mask, image_indices, cached_features)
        if self.training or torch.is_grad_enabled():
            return self._forward_eager(*arguments)
        return self.graphs(self._forward_eager, *arguments)

    def _forward_eager(
        self,
        images: Tensor,
        token_ids: Tensor,
        attention_mask: Tensor,
        image_indices: Tensor | None,
        cached_features: CachedFeatures,
    ) -> Output:
        text = self.text(token_ids, attention_mask, cached_features.text)
        image_features: Features = cached_features.image_features  # type: ignore[assignment]
        if not image_features:
            image_features = self.encode_image(images, cached_features.maps)
        return self.decode(image_features, text, image_indices)

    def _run_backbone(self, images: Tensor, encoder_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return (I, C, H, W) maps at strides 4, 8, 16 and 32."""
        stages = self.backbone(images, encoder_maps) if encoder_maps else self.backbone(images)
        return [stages[name] for name in self.feature_names]

    def _encode_pixels(self, images: Tensor, encoder_maps: Sequence[Tensor]) -> list[Tensor]:
        """Run the backbone and the pixel decoder, without language fusion."""
        stage_maps = self._run_backbone(images, encoder_maps)
        return self._run_pixel_decoder([x.permute(0, 2, 3, 1) for x in stage_maps])

    def _run_pixel_decoder(self, stage_maps: list[Tensor]) -> list[Tensor]:
        """Return the input maps of HSD's levels, coarsest first. A `CoarsePixelDecoder` appends
        its detail map, so the last map is always at stride 4."""
        device_type = stage_maps[0].device.type
        if (
            torch.is_autocast_enabled(device_type)
            and torch.get_autocast_dtype(device_type) == torch.float16
        ):
            # The authors run this module in float32, so their weights may overflow float16.
            with torch.autocast(device_type, enabled=False):
                return self.pixel_decoder([x.float() for x in stage_maps])
        return self.pixel_decoder(stage_maps)

    def _run_semantic_decoder(
        self, pixel_maps: Sequence[Tensor], text: TextFeatures
    ) -> SemanticOutput:
        language = self.queries(text)
        level_queries, semantic_maps = self.decoder(language, pixel_maps[:NUM_LEVELS])
        if self.has_custom_parts:
            record_features(
                pixel_maps=pixel_maps, level_queries=level_queries, semantic_maps=semantic_maps
            )
        query_weights = language.weight[..., None]
        kernels = self.kernels(level_queries, semantic_maps)
        level_masks = [
            apply_kernel(kernel * query_weights, semantic_map)
            for kernel, semantic_map in zip(kernels, semantic_maps, strict=True)
        ]
        embedding = (level_queries[-1] * query_weights).sum(1) / query_weights.sum(1)
        aggregated = aggregate_masks(level_masks, self.level_weights)
        return SemanticOutput(language, level_queries, level_masks, aggregated, embedding)
