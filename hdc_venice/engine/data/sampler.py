"""Choosing each step's records, independently of the workers and of where a run was resumed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from hdc_venice.engine.data.loader import SelectedRecords
from hdc_venice.utils.seeding import get_batch_indices


@dataclass(frozen=True)
class StepSampler:
    """Draws the records of a training step from the seed and the step alone.

    Attributes:
        batch_size: the total over all processes.
        expressions_per_image: if not 0, a batch consists of images with this many records each.
        run_length: if `expressions_per_image` is 0, a batch consists of ranges of this many
            consecutive records.
    """

    records: SelectedRecords
    batch_size: int
    expressions_per_image: int
    run_length: int
    seed: int

    @classmethod
    def from_config(cls, cfg: CfgNode, records: SelectedRecords) -> Self:
        return cls(
            records,
            batch_size=cfg.SOLVER.IMS_PER_BATCH,
            expressions_per_image=cfg.MODEL.HDC.TRAIN.SENTENCES_PER_IMAGE,
            run_length=cfg.MODEL.HDC.TRAIN.RUN_LENGTH,
            seed=cfg.SEED,
        )

    def sample_indices(self, step: int) -> list[int]:
        """Return `batch_size` indices into `records`, for all processes together."""
        if self.expressions_per_image:
            indices = self._sample_by_image(step)
        else:
            indices = self._sample_runs(step)
        return indices[: self.batch_size].tolist()

    def _sample_by_image(self, step: int) -> np.ndarray:
        # An image is drawn as often as it has records, so all records are equally likely.
        num_images = math.ceil(self.batch_size / self.expressions_per_image)
        drawn_indices = get_batch_indices(
            step, batch_size=num_images, num_samples=len(self.records), seed=self.seed
        )
        rng = np.random.default_rng([self.seed, step])
        indices_by_image = []
        for index in drawn_indices:
            shuffled_indices = rng.permutation(self.records.get_same_image_indices(index))
            indices_by_image.append(np.resize(shuffled_indices, self.expressions_per_image))
        return np.ravel(indices_by_image)

    def _sample_runs(self, step: int) -> np.ndarray:
        run_indices = get_batch_indices(
            step,
            batch_size=math.ceil(self.batch_size / self.run_length),
            num_samples=math.ceil(len(self.records) / self.run_length),
            seed=self.seed,
        )
        indices = self.run_length * run_indices[:, None] + np.arange(self.run_length)
        return indices.ravel() % len(self.records)


def get_rank_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return this process's slice of `items`. The slices are in the order of the ranks."""
    rank = comm.get_rank()
    world_size = comm.get_world_size()
    return items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]
