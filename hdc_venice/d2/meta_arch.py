"""HDC as a detectron2 meta-architecture, whose results are dictionaries.

`hdc-open` is the pretrained open-vocabulary model, which is built around a base HDC model. Venice
is the optional re-ranker of a model's candidate masks.
"""

import contextvars
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable, get_cfg
from detectron2.data import MetadataCatalog
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from hdc_venice.config.defaults import BUILTIN_BACKBONES
from hdc_venice.config.parts import IMPORT_HINT
from hdc_venice.d2.backbone import build_registered_backbone
from hdc_venice.d2.catalog import choose_categories, collect_categories
from hdc_venice.d2.config import load_config, warn_if_filtering
from hdc_venice.d2.paths import is_model_name
from hdc_venice.data import Dataset, load_dataset
from hdc_venice.data.record import UNCATEGORIZED
from hdc_venice.hdc.batch import CollatedBatch, Inputs
from hdc_venice.hdc.build import build_model_arguments
from hdc_venice.hdc.checkpoint.loading import build_and_load
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.hdc.checkpoint.tuned_open_model import (
    add_vocabulary,
    read_initial_weights,
    restore_open_vocabulary,
)
from hdc_venice.hdc.model import ExtraLosses, Model
from hdc_venice.hdc.open_vocabulary.finetuning.model import TunedOpenModel
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.result import SampleResult
from hdc_venice.prediction import Prediction
from hdc_venice.utils.errors import (
    InputError,
    UnsupportedByOpenModelError,
    prefix_errors,
    suggest_name,
)
from hdc_venice.utils.files import StrPath

# `build_hdc` passes `stored` to `HDC.from_config` in this variable, because the constructor of a
# subclass may take only `cfg`.
_stored_file = contextvars.ContextVar[ModelFile | None]("stored_file", default=None)


@META_ARCH_REGISTRY.register()
class HDC(Model):
    """Maps the dictionaries of `ReferringMapper` to losses in training mode, and otherwise to one
    dictionary for each input. docs/plugging-in.md lists the keys.

    Build it from a config, or from the plain arguments of `Model`.
    """

    @configurable
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, backbone: Backbone | None = None, stored: ModelFile | None = None
    ) -> dict[str, Any]:
        """Return the arguments of `Model` that a config describes.

        Args:
            backbone: replaces the one that `cfg` names.
            stored: the file whose weights will be loaded, so that no pretrained ones are
                downloaded. By default `MODEL.WEIGHTS`, if that is a model file or a model's name.
        """
        stored = stored or _stored_file.get() or ModelFile.read_if_model_file(cfg.MODEL.WEIGHTS)
        cfg = cfg.clone()
        cfg.defrost()
        warn_if_filtering(cfg)
        if stored is None and is_model_name(cfg.MODEL.WEIGHTS):  # A checkpointer will load it.
            datasets = [load_dataset(name) for name in cfg.DATASETS.TRAIN]
            stored = _read_named_model(cfg, datasets)
            if datasets and not cfg.MODEL.HDC.CATEGORIES:
                cfg.MODEL.HDC.CATEGORIES = choose_categories(stored.metadata.categories, datasets)
        if not (stored or cfg.MODEL.HDC.CATEGORIES):
            cfg.MODEL.HDC.CATEGORIES = collect_categories(map(load_dataset, cfg.DATASETS.TRAIN))
        if backbone is not None:  # A model file must not name a backbone that it does not contain.
            cfg.MODEL.BACKBONE.NAME = ""
        elif cfg.MODEL.BACKBONE.NAME not in BUILTIN_BACKBONES:
            backbone = build_registered_backbone(cfg)
        arguments = build_model_arguments(cfg, backbone=backbone, stored=stored, defaults=get_cfg())
        is_registered_subclass = cls is not HDC and cls in dict(META_ARCH_REGISTRY).values()
        arguments["description"] = arguments["description"]._replace(
            meta_architecture=cls.__name__ if is_registered_subclass else ""
        )
        if is_registered_subclass:  # A subclass may branch on tensor values, unlike a CUDA graph.
            arguments["cuda_graphs"] = False
        return arguments

    @functools.cached_property
    def cfg(self) -> CfgNode:
        """A copy of the config that the model was built from, with detectron2's keys."""
        return self.metadata.to_config(load_config())

    def forward(  # type: ignore[override]
        self,
        inputs: Inputs | CollatedBatch,
        positive_fractions: Tensor | None = None,
        extra_losses: ExtraLosses | None = None,
        *,
        instances: bool = True,
    ) -> dict[str, Tensor] | list[dict[str, Any]]:
        """Run `Model.forward`, and convert each result to a dictionary.

        Args:
            instances: add `Instances` at each input's `height` and `width`. A `CollatedBatch`
                has no such sizes, so this does not apply to it.
        """
        outputs = super().forward(inputs, positive_fractions, extra_losses)
        if isinstance(outputs, dict):  # The losses.
            return outputs
        result_dicts = [result_to_dict(result) for result in outputs]
        if instances and not isinstance(inputs, CollatedBatch):
            for sample, result, result_dict in zip(inputs, outputs, result_dicts, strict=True):
                _, height, width = sample["image"].shape
                size = (sample.get("height", height), sample.get("width", width))
                class_names = list(result.counts) or [UNCATEGORIZED]
                if "dataset_name" in sample:
                    metadata = MetadataCatalog.get(sample["dataset_name"])
                    class_names = metadata.get("thing_classes") or class_names
                result_dict["thing_classes"] = class_names
                result_dict["instances"] = build_instances(result, size, class_names)
        return result_dicts

    def predict_samples(self, batch: CollatedBatch) -> list[SampleResult]:
        # An attached post-processor is a forward hook that edits the dictionaries.
        return [result_from_dict(result_dict) for result_dict in self(batch)]


class OpenVocabularyHDC(HDC, OpenVocabularyModel):  # type: ignore[misc]
    """`hdc-open` with the inputs and outputs of `HDC`. `load_model` builds it."""


class TunedOpenHDC(HDC, TunedOpenModel):  # type: ignore[misc]
    """A fine-tuned `hdc-open` with the inputs and outputs of `HDC`. `load_model` builds it."""


def _read_named_model(cfg: CfgNode, train_datasets: Sequence[Dataset]) -> ModelFile:
    """Read the model that `MODEL.WEIGHTS` names, for a trainer outside this package."""
    model_file = read_initial_weights(cfg.MODEL.WEIGHTS)
    if model_file.metadata.open_vocabulary and not train_datasets:
        raise InputError(
            f"MODEL.WEIGHTS is {cfg.MODEL.WEIGHTS}, of which `HDC(cfg)` builds only the network to "
            "fine-tune. Set DATASETS.TRAIN or, to predict, use `hdc_venice.d2.load_model`"
        )
    model_file.require_same_architecture(cfg)
    records = itertools.chain.from_iterable(train_datasets)
    return model_file._replace(metadata=add_vocabulary(model_file.metadata, records))


def get_hdc_class(name: str) -> type[HDC]:
    """Return `HDC`, or its subclass that is registered as the meta-architecture `name`."""
    model_class = _get_meta_architecture(name)
    if not _is_hdc_class(model_class):
        raise InputError(
            f"MODEL.META_ARCHITECTURE must be HDC or a registered subclass of it, not {name!r}"
        )
    return model_class


def _get_meta_architecture(name: str) -> Any:
    if name not in META_ARCH_REGISTRY:
        raise InputError(
            f"the model needs a class that is not registered: {name} (MODEL.META_ARCHITECTURE)."
            f"{suggest_name(name, dict(META_ARCH_REGISTRY))} {IMPORT_HINT}"
        )
    return META_ARCH_REGISTRY.get(name)


def _is_hdc_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, HDC)


def require_venice_support(model_class: type[nn.Module]) -> None:
    """Reject a subclass of `HDC` whose predictions differ from the output that Venice reads."""
    if issubclass(model_class, OpenVocabularyModel):  # It builds the candidates itself.
        return
    if issubclass(model_class, Model) and model_class.run_network is not Model.run_network:
        raise InputError(
            f"{model_class.__name__} overrides `run_network`, but Venice reads the output of "
            "`network` itself. Change that output with `self.network.register_forward_hook` instead"
        )


def build_hdc(
    model_class: type[HDC], cfg: CfgNode, stored: ModelFile | None, backbone: Backbone | None = None
) -> HDC:
    """Build a model without loading any weights. See `HDC.from_config`."""
    token = _stored_file.set(stored)
    try:
        return model_class(cfg) if backbone is None else model_class(cfg, backbone=backbone)
    finally:
        _stored_file.reset(token)


def result_to_dict(result: SampleResult) -> dict[str, Any]:
    return {key: value for key, value in result._asdict().items() if value is not None}


def result_from_dict(result_dict: Mapping[str, Any]) -> SampleResult:
    """Invert `result_to_dict`. Other keys are dropped."""
    keys = result_dict.keys() & SampleResult._fields
    return SampleResult(**{key: result_dict[key] for key in keys})


def build_instances(
    result: SampleResult, size: tuple[int, int], class_names: Sequence[str]
) -> Instances:
    """Return an instance for each object, or for each connected component of a single mask.

    Args:
        size: the height and width of the output masks.
        class_names: what `pred_classes` index. A category that is not among them gets -1, unless
            there is only one name, which then applies to every object.
    """
    objects = Prediction.from_result(result, size).objects()
    class_ids = {name: index for index, name in enumerate(class_names)}
    unknown_id = 0 if len(class_names) == 1 else -1
    return Instances(
        size,
        pred_masks=torch.from_numpy(np.array([x.mask for x in objects], bool).reshape(-1, *size)),
        pred_boxes=Boxes(torch.tensor([x.box for x in objects])),
        scores=torch.tensor([x.score for x in objects]),
        pred_classes=torch.tensor([class_ids.get(x.category, unknown_id) for x in objects]).long(),
    ).to(result.logits.device)


def load_model(
    source: StrPath | ModelFile, cfg: CfgNode | None = None, *, backbone: Backbone | None = None
) -> HDC:
    """Load a model file or a named model onto the CPU, in evaluation mode.

    Args:
        cfg: replaces the stored config. It must describe the same architecture. If it names a
            subclass of `HDC`, that replaces the stored class.
        backbone: required if the model was built with `HDC(cfg, backbone=...)`.
    """
    if not isinstance(source, ModelFile) and (
        file := OpenVocabularyModelFile.read_if_open_vocabulary(source)
    ):
        base = load_model(file.base, cfg, backbone=backbone)
        if base.metadata.meta_architecture:
            raise UnsupportedByOpenModelError.for_feature("a subclass of HDC")
        return file.build_model(OpenVocabularyHDC, base)
    model_file = source if isinstance(source, ModelFile) else ModelFile.read(source)
    model_class = _choose_hdc_class(model_file, cfg)
    stored_cfg = model_file.metadata.to_config(load_config())
    cfg = (cfg or stored_cfg).clone()
    cfg.defrost()
    model_file.require_same_architecture(cfg)
    cfg.MODEL.HDC.CATEGORIES = stored_cfg.MODEL.HDC.CATEGORIES
    if len(cfg.MODEL.HDC.LOSS.COUNT_CLASSES) != len(cfg.MODEL.HDC.CATEGORIES):
        cfg.MODEL.HDC.LOSS.COUNT_CLASSES = stored_cfg.MODEL.HDC.LOSS.COUNT_CLASSES
    model = build_and_load(lambda: build_hdc(model_class, cfg, model_file, backbone), model_file)
    return restore_open_vocabulary(model, TunedOpenHDC)


def _choose_hdc_class(model_file: ModelFile, cfg: CfgNode | None) -> type[HDC]:
    if cfg is not None:
        # `cfg` may name a user's meta-architecture that contains an HDC instead of subclassing it.
        model_class = _get_meta_architecture(cfg.MODEL.META_ARCHITECTURE)
        if _is_hdc_class(model_class) and model_class is not HDC:
            return model_class
    with prefix_errors(model_file.path):
        return get_hdc_class(model_file.metadata.meta_architecture or HDC.__name__)
