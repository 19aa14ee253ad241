"""HDC's `DefaultTrainer`."""

import contextvars
import functools
import logging
import math
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hdc_venice.d2 import HDC, ReferringEvaluator, ReferringMapper, build_optimizer, save_model
from hdc_venice.d2.catalog import ensure_registered
from hdc_venice.d2.meta_arch import build_hdc, get_hdc_class
from hdc_venice.d2.solver import get_optimized_parameters
from hdc_venice.engine.checkpointer import Checkpointer
from hdc_venice.engine.data.frozen_features import FrozenFeatures
from hdc_venice.engine.data.loader import Batch, BatchDataset, SelectedRecords
from hdc_venice.engine.data.sampler import StepSampler, get_rank_shard
from hdc_venice.engine.output_directory import (
    BEST_FILE,
    CONFIG_FILE,
    MODEL_FILE,
    lock_output_directory,
    require_no_run,
    require_no_user_config,
)
from hdc_venice.engine.resume import require_same_signature
from hdc_venice.engine.setup import (
    TrainingSetup,
    build_training_setup,
    check_model_fits_data,
    freeze_unused_parameters,
    record_training_images,
)
from hdc_venice.engine.training.compatibility import adapt_default_trainer_constructor
from hdc_venice.engine.training.eta import format_duration, measure_seconds_per_sample
from hdc_venice.engine.training.hooks import PredictionVisualizer, Validation
from hdc_venice.engine.training.loop import ResumableTrainer
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.hdc.batch import CollatedBatch
from hdc_venice.hdc.checkpoint.loading import load_initial_weights
from hdc_venice.hdc.checkpoint.model_file import MODEL_FORMAT, ModelFile
from hdc_venice.hdc.checkpoint.tuned_open_model import add_vocabulary, read_initial_weights
from hdc_venice.hdc.network import Output
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import open_atomic
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.utils.schedule import compute_lr_factor
from hdc_venice.utils.seeding import fork_torch_rng
from hdc_venice.venice.fitting.records import hash_samples

logger = logging.getLogger(__name__)

# By default, validation runs once per epoch, but with at least this many steps in between.
MIN_VALIDATION_PERIOD = 10
# Metrics are logged about NUM_LOG_ENTRIES times per run, and at least every MAX_LOG_PERIOD steps.
NUM_LOG_ENTRIES = 40
MAX_LOG_PERIOD = 100

# Passes the weights file that `TrainingSetup` has already read from the constructor to the class
# method `build_model`, whose signature detectron2 fixes.
_weights_file = contextvars.ContextVar[ModelFile | None]("weights_file", default=None)


class Trainer(ResumableTrainer, DefaultTrainer):
    """A `DefaultTrainer` that resumes exactly. Override its `build_*` methods and `extra_losses`.

    `SOLVER.IMS_PER_BATCH` is the total batch size: processes and accumulation only divide it.

    Args:
        setup: the result of `build_training_setup(cfg)`, if the caller already has it.

    Attributes:
        cfg: the resolved config, whose `SEED` and `SOLVER.MAX_ITER` are final.
        folder: `OUTPUT_DIR` as a path.
    """

    _trainer: HDCStep

    def __init__(self, cfg: CfgNode, setup: TrainingSetup | None = None) -> None:
        setup = setup or build_training_setup(cfg)
        self._user_cfg = cfg
        cfg = setup.cfg
        self.folder = Path(cfg.OUTPUT_DIR)
        self.splits = setup.splits
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.checkpoint_period = cfg.SOLVER.CHECKPOINT_PERIOD
        self.max_checkpoints = cfg.MODEL.HDC.TRAIN.KEEP_CHECKPOINTS
        self.best_score = -math.inf
        self._latest_checkpoint = setup.checkpoint  # `resume_or_load` resets this to None.
        self.records = SelectedRecords(self.splits.train)
        self.sampler = StepSampler.from_config(cfg, self.records)
        self.steps_per_epoch = len(self.records) / cfg.SOLVER.IMS_PER_BATCH
        self.validation_subset = self.splits.validation
        if self.validation_subset is None and self.splits.test and cfg.TEST.EVAL_PERIOD:
            self.validation_subset = self.splits.test[0]
        default_period = max(MIN_VALIDATION_PERIOD, math.ceil(self.steps_per_epoch))
        self.validation_period = cfg.TEST.EVAL_PERIOD or default_period

        token = _weights_file.set(setup.weights_file)
        try:
            with adapt_default_trainer_constructor(), fork_torch_rng(torch.device("cpu"), cfg.SEED):
                super().__init__(cfg)
        finally:
            _weights_file.reset(token)

        check_model_fits_data(self.model, setup)
        record_training_images(self.model, setup)
        self.model.metadata = add_vocabulary(self.model.metadata, self.records)
        self.features = FrozenFeatures(self.model)
        self.batch_dataset = BatchDataset(cfg, self.records, self.build_mapper(cfg), self.features)
        self.batch_dataset.negative_sampler.warn_if_infeasible()
        trainer = weakref.proxy(self)  # A reference cycle would keep the optimizer state in memory.
        self._trainer = HDCStep(
            cfg,
            self.model,
            self.data_loader,
            self.optimizer,
            extra_losses=lambda output, batch: trainer.extra_losses(output, batch),
            # A subclass's loss may branch on tensor values, which a CUDA graph cannot capture.
            allow_cuda_graphs=type(self).extra_losses is Trainer.extra_losses,
        )

    @property
    def checkpointer(self) -> Checkpointer:
        return self._checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: DetectionCheckpointer) -> None:
        """Replace the checkpointer of `DefaultTrainer`, before `build_hooks` can refer to it."""
        if not isinstance(checkpointer, Checkpointer):
            model = self.model
            checkpointer = Checkpointer(
                model,
                self.folder,
                file_format=MODEL_FORMAT,
                max_to_keep=self.max_checkpoints,
                get_metadata=lambda: model.metadata.to_entries(),
                **checkpointer.checkpointables,
            )
        self._checkpointer = checkpointer

    @property
    def trained(self) -> list[nn.Parameter]:
        """The parameters that the optimizer updates."""
        return get_optimized_parameters(self.optimizer)

    @property
    def last_batch(self) -> Batch:
        return self._trainer.last_batch

    @classmethod
    def build_model(cls, cfg: CfgNode) -> HDC:
        """Build the model, and load `MODEL.WEIGHTS` into it."""
        weights_file = _weights_file.get()
        if weights_file is None or weights_file.path != cfg.MODEL.WEIGHTS:
            weights_file = read_initial_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
        model = build_hdc(get_hdc_class(cfg.MODEL.META_ARCHITECTURE), cfg, weights_file)
        if weights_file:
            load_initial_weights(weights_file, model, cfg)
        freeze_unused_parameters(model)
        return model.to(cfg.MODEL.DEVICE)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: HDC) -> torch.optim.Optimizer:
        # `HDCStep` clips the gradients, so that a subclass's optimizer gets clipping too.
        return build_optimizer(cfg, model, clip_on_step=False)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRScheduler:
        max_iter = cfg.SOLVER.MAX_ITER
        warmup_iters = cfg.SOLVER.WARMUP_ITERS
        final_factor = cfg.MODEL.HDC.TRAIN.FINAL_RATE
        return LambdaLR(
            optimizer, lambda step: compute_lr_factor(step, max_iter, warmup_iters, final_factor)
        )

    @classmethod
    def build_mapper(cls, cfg: CfgNode) -> ReferringMapper:
        return ReferringMapper(cfg)

    def build_train_loader(self, cfg: CfgNode) -> Iterable[Batch]:
        """Yield the batches from step `self.start_iter` on. Each depends only on its step.

        The constructor calls this, and `resume_or_load` calls it again if it resumes. As a
        generator, it starts no worker before the first step.
        """
        steps = range(self.start_iter, self.max_iter)
        sampler = self.sampler
        index_batches = (get_rank_shard(sampler.sample_indices(step)) for step in steps)
        yield from self.batch_dataset.load(index_batches, steps.start)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, name: str) -> Iterable[Batch]:
        mapper = ReferringMapper(cfg, is_train=False)
        return build_detection_test_loader(cfg, ensure_registered(name), mapper=mapper)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, name: str) -> DatasetEvaluator:
        return ReferringEvaluator(name, protocol=cfg.MODEL.HDC.TEST.PROTOCOL or None)

    def build_hooks(self) -> list[HookBase]:
        """Return the hooks. Checkpoints are saved after they run, with each one's `state_dict`."""
        hook_list = [hooks.IterationTimer(warmup_iter=0), hooks.LRScheduler()]
        if self.validation_subset is not None:
            patience = self.cfg.MODEL.HDC.TRAIN.PATIENCE
            hook_list.append(Validation(self.validation_subset, self.validation_period, patience))
        if comm.is_main_process():
            log_period = int(np.clip(self.max_iter // NUM_LOG_ENTRIES, 1, MAX_LOG_PERIOD))
            hook_list.append(PredictionVisualizer())
            hook_list.append(hooks.PeriodicWriter(self.build_writers(), log_period))
        return hook_list

    def extra_losses(self, output: Output, batch: CollatedBatch) -> dict[str, Tensor]:
        """Override this to add losses from the network's outputs. Their names must start "loss"."""
        return {}

    def resume_or_load(self, resume: bool = True) -> None:
        """Resume from the latest checkpoint, if any. `build_model` has loaded `MODEL.WEIGHTS`."""
        if not resume:
            require_no_run(self.folder)
        elif self._latest_checkpoint:
            self.resume_from(self._latest_checkpoint)
            self._latest_checkpoint = None  # Releases the memory-mapped checkpoint file.
            self.data_loader = self.build_train_loader(self.cfg)

    def train(self) -> None:
        """Take the remaining steps, and write the final model."""
        with lock_output_directory(self.folder):
            if self.start_iter == 0:
                self._require_unused_output_directory()
            if comm.is_main_process():
                self._write_config()
            try:
                super().train()
            finally:
                self._trainer.close_data_loader()
            comm.synchronize()
            if self.splits.validation and self.max_iter:
                self.model.load_state_dict(ModelFile.read(self.folder / BEST_FILE).weights)
                self.model.metadata = self.model.metadata.mark_selected(
                    self.splits.validation.pixel_keys
                )
            if comm.is_main_process():
                save_model(self.model, self.folder / MODEL_FILE)
            comm.synchronize()  # Every process reads the model file when it tests.

    def prepare_training(self) -> None:
        """Log the estimated duration, cache the frozen features, and wrap the model for DDP."""
        image_paths, expressions = self.batch_dataset.list_encoder_inputs()
        if self.validation_subset is not None:
            validation_dataset = BatchDataset(self.cfg, SelectedRecords([self.validation_subset]))
            validation_paths, validation_expressions = validation_dataset.list_encoder_inputs()
            image_paths |= validation_paths
            expressions |= validation_expressions
        self._log_eta(self.features.estimate_fill_seconds(self.model, image_paths, expressions))
        self.features.fill_caches(self.model, image_paths, expressions)
        self._trainer.create_ddp_model()

    def describe_step(self, iteration: int) -> str:
        sample_ids = [self.records[index].id for index in self.sampler.sample_indices(iteration)]
        return f"step {iteration}, on the samples {format_list(sample_ids, len(sample_ids))}"

    @functools.cached_property
    def resume_signature(self) -> dict[str, Any]:
        """Everything besides the config that determines the result. Resuming compares it.

        Do not rename the dictionary's keys: checkpoints store them, and error messages quote them.
        """
        categories = [target.category for record in self.records for target in record.targets]
        validation_hash = None
        if self.validation_subset is not None:
            subset = self.validation_subset
            validation_hash = hash_samples(subset.dataset, subset.image_keys)
        return {
            "training samples": hash_samples(self.records, self.records.images),
            "targets' categories": hash_to_hex(repr(categories)),
            "samples that choose the best model": validation_hash,
            "time between validations": self.validation_period if self.splits.validation else 0,
            "number of processes": comm.get_world_size(),
            "steps": self.max_iter,
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "best": self.best_score,
            "course": self.resume_signature,
            "is_grouped": self.splits.is_grouped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_same_signature(state["course"], self.resume_signature)
        # The schedule is replayed, not stored, so that an extended run follows the longer schedule.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(state["iteration"] + 1):
                self.scheduler.step()
        super().load_state_dict(state)
        self.best_score = state["best"]

    def _require_unused_output_directory(self) -> None:
        if self._latest_checkpoint:
            require_no_run(self.folder)
        if self.max_iter and (self.folder / MODEL_FILE).exists():
            raise InputError(
                f"{self.folder} holds a model, but no numbered checkpoint to resume from. To "
                "continue training, give it as MODEL.WEIGHTS and set another OUTPUT_DIR"
            )
        require_no_user_config(self.folder / CONFIG_FILE)

    def _write_config(self) -> None:
        """Write the config as the user gave it, with the seed that the run uses."""
        saved_cfg = self._user_cfg.clone()
        saved_cfg.defrost()
        saved_cfg.SEED = self.cfg.SEED
        with open_atomic(self.folder / CONFIG_FILE) as file:
            file.write(saved_cfg.dump().encode())

    def _log_eta(self, encoding_seconds: float) -> None:
        cfg = self.cfg
        first_indices = get_rank_shard(self.sampler.sample_indices(0))
        seconds_per_sample = measure_seconds_per_sample(
            cfg, self.model, self.batch_dataset, first_indices, self._trainer.dtype
        )
        num_samples = (self.max_iter - self.start_iter) * len(first_indices)
        total_seconds = encoding_seconds + num_samples * seconds_per_sample
        logger.info(
            f"Training on {len(self.records)} samples, on {self.model.device}, with seed "
            f"{cfg.SEED}."
        )
        can_stop_early = self.validation_subset is not None and cfg.MODEL.HDC.TRAIN.PATIENCE
        message = (
            f"This run takes {'up to ' if can_stop_early else ''}"
            f"{self.max_iter / self.steps_per_epoch:,.1f} epochs ({self.max_iter:,} steps), and "
            f"about {format_duration(total_seconds)} from now"
        )
        if encoding_seconds:
            message += f", of which {format_duration(encoding_seconds)} compute features once"
        logger.info(f"{message}.")
