"""`Model`: the network with its tokenizer, its input normalization and its criterion."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from fvcore.common.config import CfgNode
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.acceleration.linear import pack_linears, require_int8
from hdc_venice.config.defaults import build_default_config
from hdc_venice.data.record import UNCATEGORIZED, Size
from hdc_venice.devices import copy_to_device
from hdc_venice.hdc.batch import (
    CollatedBatch,
    Inputs,
    collate_cached_features,
    collate_targets,
    get_expressions,
    group_by_image,
    stack_images,
)
from hdc_venice.hdc.checkpoint.model_file import ModelMetadata
from hdc_venice.hdc.encoders.tokenizer import Tokenizer
from hdc_venice.hdc.losses.criteria import Criterion, Targets
from hdc_venice.hdc.losses.custom_losses import collect_features, merge_losses
from hdc_venice.hdc.network import CachedFeatures, ImageFeatures, Network, Output
from hdc_venice.hdc.pickling import register_capture_targets, strip_child_hooks
from hdc_venice.hdc.result import BatchResult, SampleResult
from hdc_venice.utils.errors import InputError, format_list

# With CUDA graphs, token counts are padded to a multiple of this, so that few graphs are needed.
CUDA_GRAPH_TOKEN_MULTIPLE = 16

ExtraLosses = Callable[[Output, CollatedBatch], dict[str, Tensor]]


class Model(nn.Module):
    """HDC in plain torch. `build.build_model_arguments` makes these arguments from a config.

    Args:
        input_size: the height and width to which images are resized.
        pixel_mean, pixel_std: per channel, in the channel order that the network expects.
        description: the metadata that a model file stores with the weights.
        is_bgr: whether the network expects BGR. Input images are always RGB.
        cuda_graphs: whether to use CUDA graphs if the network supports them.
        losses: by name, the modules of `LOSS_REGISTRY` whose losses are added to the criterion's.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        network: Network,
        criterion: Criterion,
        tokenizer: Tokenizer,
        input_size: Size,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        description: ModelMetadata,
        is_bgr: bool = False,
        cuda_graphs: bool = True,
        losses: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.criterion = criterion
        # Even an empty module would add an entry to the metadata of every saved state dict.
        self.losses: nn.ModuleDict | dict[str, nn.Module] = nn.ModuleDict(losses) if losses else {}
        self.tokenizer = tokenizer
        self.input_size = input_size
        self.metadata = description
        self.is_bgr = is_bgr
        self.cuda_graphs = cuda_graphs
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(3, 1, 1), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_modules": strip_child_hooks(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register_capture_targets(self)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def categories(self) -> tuple[str, ...]:
        """The categories of the count head. Empty if `MODEL.HDC.MAC` (counting) is off."""
        return self.metadata.categories if self.network.predicts_counts else ()

    @functools.cached_property
    def cfg(self) -> CfgNode:
        """A copy of the config that the model was built from."""
        return self.metadata.to_config(build_default_config())

    @property
    def supports_cuda_graphs(self) -> bool:
        return self.device.type == "cuda" and self.cuda_graphs and self.network.supports_cuda_graphs

    def prepare_for_inference(self, dtype: torch.dtype) -> None:
        """Enable the device's fast paths for `dtype`. Do not modify the weights afterwards."""
        if dtype == torch.int8:
            # Quantize only the image modules. The others multiply few rows, so int8 would cost
            # accuracy and save little time.
            self._prepare_image_modules(dtype)
        else:  # A caller's own backbone keeps its layer classes.
            install_fast_layers(self, dtype, exclude=[self.network.backbone])
        self.network.graphs.enabled = self.supports_cuda_graphs

    def encode_image(self, pixels: Tensor) -> ImageFeatures:
        """Compute `CachedFeatures.image_features` for a (3, H, W) uint8 RGB image."""
        images = self.normalize_images(stack_images([pixels]).to(self.device))
        return self.network.encode_image(images)

    def forward(
        self,
        inputs: Inputs | CollatedBatch,
        positive_fractions: Tensor | None = None,
        extra_losses: ExtraLosses | None = None,
    ) -> dict[str, Tensor] | list[SampleResult]:
        """Return the weighted losses in training mode, and otherwise a result for each input.

        Args:
            inputs: the dictionaries that docs/plugging-in.md specifies, or their collated batch.
            positive_fractions: see `Criterion.forward`.
            extra_losses: computes losses to add to the criterion's.
        """
        batch = inputs if isinstance(inputs, CollatedBatch) else self.collate_inputs(inputs)
        if not self.training:
            return BatchResult.from_output(self.run_network(batch)).split_samples(self.categories)
        with collect_features() as features:
            output = self.run_network(batch)
        losses = self.criterion(output, batch.truth, positive_fractions)
        for name, loss_module in self.losses.items():
            losses = merge_losses(losses, loss_module(output, batch, features), name)
        if extra_losses is not None:
            losses |= extra_losses(output, batch)
        return losses

    def predict_samples(self, batch: CollatedBatch) -> list[SampleResult]:
        """Call the model in evaluation mode, including its forward hooks.

        A subclass whose `forward` returns another type overrides this to convert it.
        """
        return self(batch)

    def run_network(self, batch: CollatedBatch) -> Output:
        return self.network(
            self.normalize_images(batch.images),
            batch.token_ids,
            batch.attention_mask,
            batch.image_indices,
            batch.cached_features,
        )

    def collate_inputs(self, inputs: Inputs) -> CollatedBatch:
        """Collate a mapper's dictionaries, and copy them to the model's device."""
        expressions = get_expressions(inputs)
        batch = self._collate_on_cpu([sample["image"] for sample in inputs], expressions)
        batch = batch._replace(
            cached_features=collate_cached_features(inputs, token_count=batch.token_ids.shape[1]),
            truth=self._collate_targets(inputs) if self.training else None,
        )
        return self._copy_to_device(batch)

    def collate_expressions(
        self, images: Sequence[Tensor], expressions: list[str]
    ) -> CollatedBatch:
        """Collate a batch without targets, and copy it to the model's device.

        Args:
            images: the (3, H, W) uint8 RGB image of each expression. A tensor that occurs several
                times is encoded once.
        """
        return self._copy_to_device(self._collate_on_cpu(images, expressions))

    def normalize_images(self, images: Tensor) -> Tensor:
        """(I, 3, H, W) RGB from 0 to 255 -> the network's input."""
        expected_shape = (3, *self.input_size)
        if images.shape[1:] != expected_shape:
            raise InputError(
                f"this model takes {expected_shape} images, not {tuple(images.shape[1:])}. "
                "Resize them, or use Predictor, which resizes its inputs"
            )
        if self.is_bgr:
            images = images.flip(1)
        return (images - self.pixel_mean) / self.pixel_std

    def require_categories(self, names: Iterable[str]) -> None:
        """Raise `InputError` if the count head counts by category and lacks one of `names`."""
        if self.categories in ((), (UNCATEGORIZED,)):
            return
        unknown_names = sorted(set(names).difference(self.categories))
        if unknown_names:
            raise InputError(
                f"MODEL.HDC.CATEGORIES lacks the data's {format_list(unknown_names)}. To count "
                "the categories of the data, leave it empty and start a new run"
            )

    def _prepare_image_modules(
        self, dtype: torch.dtype, *, backbone_has_outliers: bool = False
    ) -> None:
        """Pack the modules that process feature maps for `dtype`, and the others for float32."""
        if dtype == torch.int8:
            require_int8(self.device)
        image_modules = self.network.get_image_modules()
        for module in self.network.children():
            module_dtype = dtype if module in image_modules else torch.float32
            has_outliers = backbone_has_outliers and module is self.network.backbone
            install_fast_layers(module, exclude=[self.network.backbone])
            pack_linears(module, module_dtype, has_outliers=has_outliers)

    def _collate_on_cpu(self, images: Sequence[Tensor], expressions: list[str]) -> CollatedBatch:
        groups = group_by_image(images)
        image_count = len(groups.sample_indices)
        repeats = len(expressions) // image_count if self.network.broadcasts_images else 1
        implicit_indices = torch.arange(image_count).repeat_interleave(repeats)
        needs_indices = not groups.image_indices.equal(implicit_indices)
        token_multiple = CUDA_GRAPH_TOKEN_MULTIPLE if self.supports_cuda_graphs else 1
        token_ids, attention_mask = self.tokenizer(expressions, token_multiple)
        return CollatedBatch(
            images=stack_images([images[index] for index in groups.sample_indices]),
            token_ids=token_ids,
            attention_mask=attention_mask,
            image_indices=groups.image_indices if needs_indices else None,
            cached_features=CachedFeatures(),
            truth=None,
            expressions=expressions,
        )

    def _collate_targets(self, inputs: Inputs) -> Targets:
        self.require_categories(name for sample in inputs for name in sample["categories"])
        object_categories = None
        if self.network.needs_instance_targets:
            object_categories = self.metadata.categories
        return collate_targets(inputs, self.categories, object_categories)

    def _copy_to_device(self, batch: CollatedBatch) -> CollatedBatch:
        return tree_map_only(Tensor, lambda tensor: copy_to_device(tensor, self.device), batch)
