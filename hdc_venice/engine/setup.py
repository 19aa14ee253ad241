"""What a run starts from: its data splits, its checkpoint, its resolved config and its weights.

`hdc-open` is the pretrained open-vocabulary model. Venice is the mask re-ranker that can be fitted
after training.
"""

import itertools
import logging
import math
import operator
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn

from hdc_venice.acceleration.linear import require_int8
from hdc_venice.config.defaults import MAX_INSTANCES, MAX_OBJECTS
from hdc_venice.config.parts import get_custom_parts
from hdc_venice.config.validation import check_training_config
from hdc_venice.d2 import HDC, load_config
from hdc_venice.d2.catalog import choose_categories
from hdc_venice.d2.meta_arch import get_hdc_class, require_venice_support
from hdc_venice.d2.postprocessor import get_postprocessor_factory
from hdc_venice.engine.checkpointer import Checkpoint
from hdc_venice.engine.data.splits import (
    DatasetSubset,
    DataSplits,
    add_training_images,
    build_data_splits,
    check_expressions,
    collect_pixel_keys,
    find_related_pixels,
)
from hdc_venice.engine.output_directory import read_shared_checkpoint
from hdc_venice.engine.resume import require_same_settings
from hdc_venice.hdc.checkpoint.local_paths import hash_local_path
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.model_zoo import HubFile
from hdc_venice.hdc.checkpoint.open_model_file import load_encoder
from hdc_venice.hdc.checkpoint.tuned_open_model import read_initial_weights
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.utils.errors import InputError, UnsupportedByOpenModelError, prefix_errors
from hdc_venice.utils.seeding import fork_torch_rng

logger = logging.getLogger(__name__)

SEED_BITS = 31
# `MODEL.HDC.TRAIN.PAIRS` joins two expressions into one sample with this many targets.
TARGETS_PER_PAIR = 2


class TrainingSetup(NamedTuple):
    """The inputs of a `Trainer`, each built once. Its files stay memory-mapped while it is held."""

    cfg: CfgNode  # The result of `resolve_training_config`.
    splits: DataSplits
    checkpoint: Checkpoint | None  # The latest one in `OUTPUT_DIR`.
    weights_file: ModelFile | None  # The model in `checkpoint`, or else in `MODEL.WEIGHTS`.


def build_training_setup(cfg: CfgNode, splits: DataSplits | None = None) -> TrainingSetup:
    """Validate `cfg`, read the checkpoint, split the data, and resolve the config.

    Args:
        splits: used instead of the datasets that `cfg` names.
    """
    check_training_config(cfg)
    model_class = get_hdc_class(cfg.MODEL.META_ARCHITECTURE)
    _check_batch_size(cfg)
    _check_test_settings(cfg, model_class)
    checkpoint = read_shared_checkpoint(Path(cfg.OUTPUT_DIR))
    if splits is None:
        is_grouped = True
        # A resumed run must hold out the same samples as before.
        if checkpoint and "trainer" in checkpoint.content:
            is_grouped = checkpoint.content["trainer"]["is_grouped"]
        splits = build_data_splits(cfg, is_grouped=is_grouped)
    weights_path = str(checkpoint.path) if checkpoint else cfg.MODEL.WEIGHTS
    weights_file = read_initial_weights(weights_path) if weights_path else None
    if weights_file and weights_file.metadata.open_vocabulary:
        _check_open_model_settings(cfg, weights_file)
    resolved_cfg = resolve_training_config(
        cfg, splits, weights_file, is_resuming=checkpoint is not None
    )
    return TrainingSetup(resolved_cfg, splits, checkpoint, weights_file)


def resolve_training_config(
    cfg: CfgNode, splits: DataSplits, weights_file: ModelFile | None, *, is_resuming: bool
) -> CfgNode:
    """Return a copy of `cfg` with `SEED`, `CATEGORIES`, `OBJECTS` and `MAX_ITER` filled in.

    When resuming, `weights_file` is the checkpoint, and the copy's `MODEL.WEIGHTS` names it.
    """
    cfg = cfg.clone()
    cfg.defrost()
    hdc_cfg = cfg.MODEL.HDC
    resumed_file = weights_file if is_resuming else None
    if not hdc_cfg.CATEGORIES:
        stored_categories = weights_file.metadata.categories if weights_file else ()
        if is_resuming:
            hdc_cfg.CATEGORIES = stored_categories
        else:
            datasets = (subset.dataset for subset in splits.train)
            hdc_cfg.CATEGORIES = choose_categories(stored_categories, datasets)
    if weights_file:
        _require_same_frozen_encoders(weights_file, hdc_cfg)
    if hdc_cfg.OBJECTS:
        hdc_cfg.OBJECTS = _choose_object_limit(hdc_cfg, splits, resumed_file)
    elif hdc_cfg.INSTANCES and not is_resuming:
        _check_instance_limit(hdc_cfg, splits)
    # `IMS_PER_BATCH` is the total for any number of processes, so `DefaultTrainer` must not scale.
    cfg.SOLVER.REFERENCE_WORLD_SIZE = 0
    if resumed_file:
        cfg.MODEL.WEIGHTS = resumed_file.path
        stored_cfg = resumed_file.metadata.to_config(load_config())
        stored_cfg.SOLVER.REFERENCE_WORLD_SIZE = 0
        if cfg.SEED < 0:
            cfg.SEED = stored_cfg.SEED
        require_same_settings(stored_cfg, cfg)
    if cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbits(SEED_BITS))[0]
    if hdc_cfg.TRAIN.EPOCHS:
        num_samples = sum(subset.is_selected.sum() for subset in splits.train)
        steps_per_epoch = num_samples / cfg.SOLVER.IMS_PER_BATCH
        cfg.SOLVER.MAX_ITER = math.ceil(hdc_cfg.TRAIN.EPOCHS * steps_per_epoch)
    return cfg


def _check_batch_size(cfg: CfgNode) -> None:
    num_micro_batches = cfg.MODEL.HDC.TRAIN.ACCUMULATION
    if cfg.SOLVER.IMS_PER_BATCH % (comm.get_world_size() * num_micro_batches) != 0:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {cfg.SOLVER.IMS_PER_BATCH}, which does not divide among "
            f"{comm.get_world_size()} processes times {num_micro_batches} micro-batches "
            "(MODEL.HDC.TRAIN.ACCUMULATION). Make it a multiple of their product"
        )


def _check_test_settings(cfg: CfgNode, model_class: type[HDC]) -> None:
    """Reject settings that would otherwise fail only in the test that follows training."""
    if cfg.MODEL.VENICE.ENABLED:
        get_postprocessor_factory(cfg)
        require_venice_support(model_class)
    if cfg.MODEL.HDC.TEST.DTYPE == "int8":
        with prefix_errors("MODEL.HDC.TEST.DTYPE"):
            require_int8(torch.device(cfg.MODEL.DEVICE))


def _check_open_model_settings(cfg: CfgNode, weights_file: ModelFile) -> None:
    """Reject what would fail only after a run that starts from `hdc-open` has trained."""
    if cfg.MODEL.VENICE.ENABLED:
        raise InputError(
            f"MODEL.VENICE.ENABLED is True, but a model that is fine-tuned from "
            f"{weights_file.path} does not support Venice. Set it to False, or use finetune.yaml"
        )
    if get_custom_parts(cfg) or get_hdc_class(cfg.MODEL.META_ARCHITECTURE) is not HDC:
        raise UnsupportedByOpenModelError.for_feature("MODEL.HDC.PARTS or a subclass of HDC")
    # Load SigLIP 2 now, so that a failed download is reported before training.
    load_encoder(HubFile(*weights_file.metadata.open_vocabulary["file"]["encoder"]))


def _choose_object_limit(
    hdc_cfg: CfgNode, splits: DataSplits, resumed_file: ModelFile | None
) -> int:
    """Return `OBJECTS`, raised to the largest target count of a sample. No weight depends on it."""
    target_count, location = _find_max_target_count(splits.train, hdc_cfg.TRAIN.PAIRS)
    is_stored_limit = resumed_file and resumed_file.cfg.MODEL.HDC.OBJECTS == hdc_cfg.OBJECTS
    if target_count <= hdc_cfg.OBJECTS or is_stored_limit:
        return hdc_cfg.OBJECTS
    if target_count > MAX_OBJECTS:
        raise InputError(
            f"{location}: has {target_count} targets, but MODEL.HDC.OBJECTS is at most "
            f"{MAX_OBJECTS}. Tile the image or, for one mask of all targets, set "
            "MODEL.HDC.OBJECTS 0 MODEL.WEIGHTS ''"
        )
    logger.info(f"{location} has {target_count} targets, so MODEL.HDC.OBJECTS is set to that.")
    return target_count


def _check_instance_limit(hdc_cfg: CfgNode, splits: DataSplits) -> None:
    """Reject a sample with more targets than `INSTANCES`, which sizes the instance head.

    Benchmarks are exempt: they score the union of the targets, which `INSTANCES` does not limit.
    """
    subsets = [subset for subset in splits.train if not subset.dataset.is_benchmark]
    target_count, location = _find_max_target_count(subsets, hdc_cfg.TRAIN.PAIRS)
    if target_count <= hdc_cfg.INSTANCES:
        return
    if target_count <= MAX_INSTANCES:
        remedy = f"Set MODEL.HDC.INSTANCES {target_count}"
    else:
        remedy = (
            f"Its maximum is {MAX_INSTANCES}, so set MODEL.HDC.INSTANCES 0 for one mask of all "
            "targets, or use finetune.yaml"
        )
    raise InputError(
        f"{location}: has {target_count} targets, but MODEL.HDC.INSTANCES is "
        f"{hdc_cfg.INSTANCES}, so the model could not predict a mask for each. {remedy}"
    )


def _find_max_target_count(
    subsets: Sequence[DatasetSubset], pair_fraction: float
) -> tuple[int, str]:
    """Return the largest number of targets in one sample, and that sample's location."""
    record_counts = (
        (len(record.targets), record.source_location)
        for subset in subsets
        for record in itertools.compress(subset.dataset, subset.is_selected)
    )
    pair_count = (TARGETS_PER_PAIR if pair_fraction else 0, "a sample of MODEL.HDC.TRAIN.PAIRS")
    return max(itertools.chain(record_counts, [pair_count]), key=operator.itemgetter(0))


def _require_same_frozen_encoders(weights_file: ModelFile, hdc_cfg: CfgNode) -> None:
    """Reject a config whose frozen encoders differ from the file's. The file's would be used."""
    for modality in ("TEXT", "VISION"):
        stored_cfg = weights_file.cfg.MODEL.HDC[modality]
        encoder = hdc_cfg[modality].ENCODER
        if stored_cfg.FROZEN and stored_cfg.ENCODER not in (encoder, hash_local_path(encoder)):
            raise InputError(
                f"MODEL.HDC.{modality}.ENCODER is {encoder}, but {weights_file.path} was trained "
                f"on {stored_cfg.ENCODER}. For another encoder, start afresh with MODEL.WEIGHTS ''"
            )


def check_model_fits_data(model: HDC, setup: TrainingSetup) -> None:
    """Reject categories that `model` lacks, and expressions that it cannot tokenize."""
    splits = setup.splits
    model.require_categories(name for subset in splits.train for name in subset.dataset.categories)
    subsets = splits.train + splits.test
    if setup.cfg.MODEL.VENICE.DATASETS:
        subsets += splits.venice
    check_expressions(model, subsets)


def record_training_images(model: HDC, setup: TrainingSetup) -> None:
    """Store in the model's metadata the images of this run and of its initial weights."""
    splits = setup.splits
    if setup.weights_file:
        metadata = setup.weights_file.metadata
    else:
        metadata = model.metadata._replace(settings={})
    trained_subsets = splits.train if setup.cfg.SOLVER.MAX_ITER else []
    metadata = add_training_images(metadata, splits.train + splits.venice, trained_subsets)
    # Copies and neighboring frames of training images count as seen. A benchmark's official
    # splits are taken as they are.
    custom_tests = [subset for subset in splits.test if not subset.dataset.is_benchmark]
    related_pixels = find_related_pixels(splits.train + custom_tests, metadata.trained_keys)
    related_test_pixels = np.intersect1d(related_pixels, collect_pixel_keys(custom_tests))
    seen_pixels = np.union1d(metadata.trained_pixels, related_test_pixels)
    model.metadata = model.metadata._replace(
        trained_images=metadata.trained_images, trained_pixels=torch.from_numpy(seen_pixels)
    )


def freeze_unused_parameters(model: HDC) -> None:
    """Freeze the parameters of a transformers encoder that nothing reads, such as a mask token.

    Distributed training would otherwise wait for their gradients.
    """
    text_encoder = model.network.text
    backbone = model.network.backbone
    if not text_encoder.is_bert or text_encoder.hidden_states:
        tokens = [tensor.to(model.device) for tensor in model.tokenizer(["a"])]
        _freeze_parameters_without_gradient(text_encoder, lambda: [text_encoder(*tokens).words])
    if isinstance(backbone, EncoderBackbone):
        images = torch.zeros(1, 3, *model.input_size, device=model.device)
        _freeze_parameters_without_gradient(backbone.encoder, lambda: backbone.encoder(images))


def _freeze_parameters_without_gradient(
    module: nn.Module, run_forward: Callable[[], Sequence[Tensor]]
) -> None:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        return
    with fork_torch_rng(parameters[0].device, 0):
        output_sum = torch.stack([output.sum() for output in run_forward()]).sum()
    gradients = torch.autograd.grad(output_sum, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
