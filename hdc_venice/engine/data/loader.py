"""Loading batches of records. A batch does not depend on the number of workers.

A record is one expression about one image, with its targets. In training, a record may be replaced
by a pair, which joins two expressions about its image, or by a negative, which has another image's
expression and so no target.
"""

import contextlib
import copy
import functools
import os
import random
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from hdc_venice.d2.mapper import ReferringMapper
from hdc_venice.data import Dataset, Record, Target
from hdc_venice.data.transforms.flips import mirror_expression
from hdc_venice.data.transforms.negatives import NegativeSampler
from hdc_venice.data.transforms.pairs import join_with_partner
from hdc_venice.engine.data.frozen_features import FrozenFeatures
from hdc_venice.engine.data.splits import DatasetSubset
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.seeding import fork_numpy_rng
from hdc_venice.utils.signals import defer_signals

Batch = list[dict[str, Any]]


class SelectedRecords(Sequence[Record]):
    """The selected records of several datasets, concatenated. Those of one image are adjacent.

    Attributes:
        dataset_indices: each record's index into `datasets`.
        local_indices: each record's index within its dataset.
        images: each record's image key, a hash of its image file.
        groups: each record's group key, which is equal for copies of an image and for
            neighboring video frames.
    """

    def __init__(self, subsets: Sequence[DatasetSubset]) -> None:
        orders = [sort_indices_by_image(subset.dataset, subset.is_selected) for subset in subsets]
        ordered_subsets = list(zip(subsets, orders, strict=True))
        self.datasets = [subset.dataset for subset in subsets]
        self.dataset_indices = np.repeat(range(len(subsets)), [len(order) for order in orders])
        self.local_indices = np.concatenate(orders)
        self.images = np.concatenate(
            [subset.image_keys[order] for subset, order in ordered_subsets]
        )
        self.groups = np.concatenate(
            [subset.group_keys[order] for subset, order in ordered_subsets]
        )

    def __len__(self) -> int:
        return len(self.local_indices)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        return self.datasets[self.dataset_indices[index]][int(self.local_indices[index])]

    def get_same_image_indices(self, index: int) -> np.ndarray:
        """Return the indices of all records, in any dataset, that have record `index`'s image."""
        order, sorted_keys = self._image_order_and_keys
        key = self.images[index]
        return order[sorted_keys.searchsorted(key) : sorted_keys.searchsorted(key, "right")]

    def get_same_dataset_indices(self, index: int) -> range:
        dataset_index = self.dataset_indices[index]
        start = self.dataset_indices.searchsorted(dataset_index)
        return range(start, self.dataset_indices.searchsorted(dataset_index, "right"))

    @functools.cached_property
    def _image_order_and_keys(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.images, kind="stable")
        return order, self.images[order]


def sort_indices_by_image(dataset: Dataset, is_selected: np.ndarray) -> np.ndarray:
    """Return the indices of the selected records, with those of one image adjacent."""
    order = np.argsort(dataset.image_indices, kind="stable")
    return order[is_selected[order]]


class BatchDataset(torch.utils.data.Dataset):
    """Maps a step and a list of indices into `records` to a batch.

    In training, all randomness depends only on the seed, the step and the record.

    Args:
        mapper: by default, the mapper for testing.
        features: cached outputs of the frozen encoders, which are added to each sample.
    """

    def __init__(
        self,
        cfg: CfgNode,
        records: SelectedRecords,
        mapper: ReferringMapper | None = None,
        features: FrozenFeatures | None = None,
    ) -> None:
        self.records = records
        self.mapper = mapper or ReferringMapper(cfg, is_train=False)
        self.features = features
        self.seed = cfg.SEED
        self.num_workers = cfg.DATALOADER.NUM_WORKERS
        train_cfg = cfg.MODEL.HDC.TRAIN
        is_train = self.mapper.is_train
        self.expressions_per_image = train_cfg.SENTENCES_PER_IMAGE if is_train else 0
        negative_fraction = train_cfg.NEGATIVES if is_train else 0
        self.negative_sampler = NegativeSampler(records, negative_fraction, cfg.SEED)
        self.pair_fraction = train_cfg.PAIRS if is_train else 0
        # Only a dataset without multi-target records of its own gets pairs.
        self.is_pairable = [
            self.pair_fraction > 0 and all(len(record.targets) <= 1 for record in dataset)
            for dataset in records.datasets
        ]

    def __getitem__(self, request: tuple[int, Sequence[int]]) -> Batch | InputError:
        step, indices = request
        positions_by_image = defaultdict(list)
        for position, index in enumerate(indices):
            # If the sampler drew an image twice, map each draw separately, so that every mapped
            # image has `expressions_per_image` expressions.
            draw_index = position // self.expressions_per_image if self.expressions_per_image else 0
            positions_by_image[self.records.images[index], draw_index].append(position)
        samples: dict[int, dict[str, Any]] = {}
        try:
            for positions in positions_by_image.values():
                image_samples = self._map_image([indices[position] for position in positions], step)
                samples.update(zip(positions, image_samples, strict=True))
        except InputError as error:
            return error  # If a worker raised it, its message would be wrapped in a traceback.
        return [samples[position] for position in range(len(indices))]

    def load(
        self, index_batches: Iterable[Sequence[int]], first_step: int = 0
    ) -> Generator[Batch, None, None]:
        """Yield a batch for each list of indices. Closing the generator terminates its workers."""
        uses_fork = self.num_workers > 0 and sys.platform == "linux"
        loader = torch.utils.data.DataLoader(
            self,
            batch_size=None,
            sampler=enumerate(index_batches, first_step),
            num_workers=self.num_workers,
            collate_fn=_collate_identity,
            worker_init_fn=_init_worker_signals,
            # Fork even from a spawned process, so that workers share the dataset without a copy.
            multiprocessing_context="fork" if uses_fork else None,
        )
        # A stop signal during a fork would leave the loader or a worker partly initialized.
        with defer_signals() if uses_fork else contextlib.nullcontext():
            batch_iterator = iter(loader)
        for batch in batch_iterator:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def load_uncached(self, indices: Sequence[int]) -> Batch:
        """Load one batch in this process, from the image files instead of the feature cache."""
        uncached_dataset = copy.copy(self)
        uncached_dataset.features = None
        uncached_dataset.num_workers = 0
        return next(uncached_dataset.load([indices]))

    def list_encoder_inputs(self) -> tuple[dict[int, str], set[str]]:
        """Return every image path, by key, and every expression that a batch could contain."""
        image_paths = {}
        expressions = set()
        for index in range(len(self.records)):
            record = self.records[index]
            image_paths[int(self.records.images[index])] = record.image
            expressions.add(record.expression)
            if pair := self._build_pair(index):
                expressions.add(pair.expression)
        if self.mapper.augmentations:
            expressions.update(filter(None, map(mirror_expression, list(expressions))))
        return image_paths, expressions

    def _map_image(self, indices: list[int], step: int) -> Batch:
        """Return the mapper's sample for each of the records `indices`, which share one image."""
        image_key = int(self.records.images[indices[0]])
        records = [self._augment_record(index, step) for index in indices]
        cached_image = self.features.read_image_features(image_key) if self.features else None
        objects = self._iterate_image_targets(indices[0])
        # detectron2's augmentations draw from NumPy's global generator.
        with fork_numpy_rng(abs(self.seed), step, image_key):
            samples = self.mapper.map_image_records(records, objects, cached_image)
        for sample, index in zip(samples, indices, strict=True):
            sample["index"] = int(self.records.local_indices[index])
            if self.features:
                sample |= self.features.read_text_features(sample["expression"])
        return samples

    def _augment_record(self, index: int, step: int) -> Record:
        """Return the record or, at random, a pair or a no-target sample that is made from it."""
        record = self.records[index]
        if self.pair_fraction:
            rng = random.Random(f"{self.seed} {step} pair {index}")
            if rng.random() < self.pair_fraction:
                record = self._build_pair(index) or record
        dataset_range = self.records.get_same_dataset_indices(index)
        return self.negative_sampler.sample_record(record, step, dataset_range)

    def _build_pair(self, index: int) -> Record | None:
        if not self.is_pairable[self.records.dataset_indices[index]]:
            return None
        dataset_range = self.records.get_same_dataset_indices(index)
        same_image_indices = self.records.get_same_image_indices(index).tolist()
        partners = (self.records[other] for other in same_image_indices if other in dataset_range)
        return join_with_partner(self.records[index], partners)

    def _iterate_image_targets(self, index: int) -> Iterable[Target]:
        for other_index in self.records.get_same_image_indices(index):
            yield from self.records[other_index].targets


def _collate_identity(batch: Any) -> Any:
    return batch


def _init_worker_signals(worker_id: int) -> None:
    """Make a loader worker ignore stop signals, except from its parent.

    Schedulers and Ctrl-C signal every process of a job, but the trainer still has a step to finish.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
