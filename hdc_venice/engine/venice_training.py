"""Venice for a trained HDC: caching its candidates, and fitting in detectron2's loop.

Venice is the re-ranker that chooses among the candidate masks of a host model, here HDC. It
replaces the host's prediction only if its gate is open. A group is a set of related images, such as
copies or neighboring frames, that must stay in one split.
"""

import contextlib
import functools
import logging
import shutil
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import default_writers, hooks
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from hdc_venice.d2.meta_arch import HDC
from hdc_venice.d2.postprocessor import Tap
from hdc_venice.devices import choose_dtype, precision
from hdc_venice.engine.checkpointer import Checkpointer, read_latest_checkpoint
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.splits import (
    DatasetSubset,
    DataSplits,
    collect_image_keys,
    collect_pixel_keys,
    find_related_pixels,
)
from hdc_venice.engine.output_directory import VENICE_FILE
from hdc_venice.engine.training.loop import ResumableTrainer
from hdc_venice.engine.training.step import Losses, OptimizerStep
from hdc_venice.metrics import Scorer
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.venice import Cache, Candidates, Recipe, Venice, build_cache
from hdc_venice.venice.fitting.image_paths import write_image_paths
from hdc_venice.venice.fitting.loop import VeniceFitter
from hdc_venice.venice.fitting.records import build_sample_producer, hash_samples
from hdc_venice.weights import fingerprint

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT = "Venice training state"
MIN_CHECKPOINT_PERIOD = 100  # In steps.
CHECKPOINTS_PER_FIT = 8
CHECKPOINTS_TO_KEEP = 2
LOG_ENTRIES_PER_FIT = 10
HASH_LENGTH = 8  # Hexadecimal digits of each hash in a directory name.


class CandidateCacheJob:
    """Caches HDC's candidates for the selected records of `subsets`, in all processes.

    Args:
        batch_size: by default `MODEL.HDC.TEST.BATCH`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: HDC,
        subsets: Sequence[DatasetSubset],
        batch_size: int | None = None,
    ) -> None:
        test_cfg = cfg.MODEL.HDC.TEST
        self.cfg = cfg
        self.model = model
        self.batch_size = test_cfg.BATCH if batch_size is None else batch_size
        self.dtype = choose_dtype(test_cfg.DTYPE, model.device)
        self.records = SelectedRecords(subsets)
        self.scorers = [Scorer(subset.dataset, test_cfg.PROTOCOL or None) for subset in subsets]
        self.host_fingerprint = fingerprint(model)
        image_keys = self.records.images
        group_keys = self.records.groups
        hashed_keys = np.concatenate([image_keys, group_keys[group_keys != image_keys]])
        self.samples_hash = hash_samples(self.records, hashed_keys, self.scorers)

    def run(self, cache_directory: Path) -> None:
        logger.info(f"Caching the candidates of {len(self.records)} samples in {cache_directory}")
        self.model.prepare_for_inference(self.dtype)
        with Tap(self.model, self.cfg) as tap, inference_context(self.model), torch.no_grad():
            produce_samples = build_sample_producer(
                functools.partial(self._generate_candidates, tap),
                self.records,
                lambda index: self.scorers[self.records.dataset_indices[index]],
                self.records.groups,  # Venice splits by these keys, so it keeps each group whole.
                self.batch_size,
            )
            build_cache(
                cache_directory,
                len(self.records),
                produce_samples,
                host=self.host_fingerprint,
                source=self.samples_hash,
                process=(comm.get_rank(), comm.get_world_size()),
            )
        if comm.is_main_process():
            write_image_paths(cache_directory, self.records)
        comm.synchronize()

    def _generate_candidates(
        self, tap: Tap, index_batches: Sequence[Sequence[int]]
    ) -> Iterator[Candidates]:
        batches = BatchDataset(self.cfg, self.records).load(index_batches)
        with contextlib.closing(batches):
            for batch in batches:
                with precision(self.model.device, self.dtype):
                    self.model(batch, instances=False)
                yield tap.take()


class VeniceStep(OptimizerStep):
    """A step of a `VeniceFitter`, which runs in the main process alone."""

    def __init__(self, fitter: VeniceFitter) -> None:
        super().__init__(fitter.optimizer, fitter.scaler, is_distributed=False)
        self.fitter = fitter

    def update_weights(self) -> Losses:
        return self.fitter.run_step(self.iter)


class VeniceTrainer(ResumableTrainer):
    """Fits Venice on `cache`, with checkpoints and logs in `directory`."""

    def __init__(self, cache: Cache, recipe: Recipe, directory: Path, device: torch.device) -> None:
        super().__init__()
        self.fitter = VeniceFitter(cache, recipe, device=device)
        self._trainer = VeniceStep(self.fitter)
        self.max_iter = self.fitter.num_steps
        self.checkpoint_period = max(MIN_CHECKPOINT_PERIOD, self.max_iter // CHECKPOINTS_PER_FIT)
        self.checkpointer = Checkpointer(
            self.fitter.venice,
            directory,
            file_format=CHECKPOINT_FORMAT,
            max_to_keep=CHECKPOINTS_TO_KEEP,
            trainer=weakref.proxy(self),
        )
        writers = default_writers(str(directory), self.max_iter)
        log_period = max(1, self.max_iter // LOG_ENTRIES_PER_FIT)
        self.register_hooks(
            [hooks.IterationTimer(warmup_iter=0), hooks.PeriodicWriter(writers, log_period)]
        )

    def resume_if_possible(self) -> None:
        if checkpoint := read_latest_checkpoint(self.checkpointer.directory):
            self.resume_from(checkpoint)


def select_unseen_records(splits: DataSplits, model: HDC) -> list[DatasetSubset]:
    """Return the records of the groups that the host never trains on and no test set has."""
    used_keys = np.union1d(model.metadata.trained_keys, collect_pixel_keys(splits.test))
    used_pixels = find_related_pixels(splits.train + splits.test + splits.venice, used_keys)
    subsets = [subset.exclude_images(used_pixels) for subset in splits.venice]
    if not subsets or len(collect_image_keys(subsets)) > 0:
        return subsets
    logger.warning(
        "Venice's gate will stay shut: the host trains or is tested on every image that it could "
        "be fitted on. Give it others in MODEL.VENICE.DATASETS."
    )
    # One sample is enough to determine the host's output shapes, and too few to open the gate.
    is_first_record = np.arange(len(subsets[0].is_selected)) == 0
    return [subsets[0]._replace(is_selected=is_first_record)]


def fit_venice(cfg: CfgNode, model: HDC, subsets: Sequence[DatasetSubset], recipe: Recipe) -> None:
    """Cache the model's candidates, fit Venice on them, and save it in `OUTPUT_DIR`.

    The work directories are named by hashes of their inputs, so a changed run reuses no stale one.
    """
    job = CandidateCacheJob(cfg, model, subsets)
    work_directory = Path(cfg.OUTPUT_DIR, "venice")
    cache_hash = job.host_fingerprint[:HASH_LENGTH] + job.samples_hash[:HASH_LENGTH]
    cache_directory = work_directory / f"cache_{cache_hash}"
    job.run(cache_directory)
    if comm.is_main_process():
        fit_directory = cache_directory / f"fit_{hash_to_hex(repr(recipe), length=HASH_LENGTH)}"
        venice = _fit_on_cache(Cache.open(cache_directory), recipe, fit_directory, model.device)
        # The cache identifies each group by one image, whereas `test` looks up every image.
        image_keys = job.records.images[np.isin(job.records.groups, venice.seen_images)]
        venice.seen_images = torch.from_numpy(np.union1d(venice.seen_images, image_keys))
        venice.save(Path(cfg.OUTPUT_DIR, VENICE_FILE))
        for directory in list(work_directory.glob("cache_" + "[0-9a-f]" * len(cache_hash))):
            if directory != cache_directory:
                shutil.rmtree(directory)
    comm.synchronize()


def _fit_on_cache(cache: Cache, recipe: Recipe, directory: Path, device: torch.device) -> Venice:
    trainer = VeniceTrainer(cache, recipe, directory, device)
    trainer.resume_if_possible()
    trainer.train()
    return trainer.fitter.finish_fitting()
