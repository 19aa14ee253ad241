"""Validating a run's datasets, and splitting them, before the run starts.

Images are held out from training for validation and for fitting Venice, the mask re-ranker. A group
is a set of related images that must stay in one split: copies of an image, neighboring video
frames, or images with the same `split_group`.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode

from hdc_venice.d2.catalog import get_dataset_source
from hdc_venice.d2.meta_arch import HDC
from hdc_venice.data import Dataset, load_dataset
from hdc_venice.data.grouping.groups import group_records
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.survey_cache import validate_dataset_cached
from hdc_venice.hdc.checkpoint.model_file import ModelMetadata
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.hashing import hash_to_unit_interval

logger = logging.getLogger(__name__)

MAX_VALIDATION_IMAGES = 500
MAX_LOGGED_WARNINGS = 3


class DatasetSubset(NamedTuple):
    """A validated dataset and a selection of its records. Each array has one item per record."""

    dataset: Dataset
    image_keys: np.ndarray  # A hash of the image file's bytes.
    pixel_keys: np.ndarray  # A hash of the decoded pixels, which a lossless copy shares.
    group_keys: np.ndarray  # The image key of the first record in the same group.
    is_selected: np.ndarray

    def match_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return whether each record, selected or not, has its image key or pixel key in `keys`."""
        return np.isin(self.image_keys, keys) | np.isin(self.pixel_keys, keys)

    def exclude_images(self, keys: np.ndarray) -> "DatasetSubset":
        return self._replace(is_selected=self.is_selected & ~self.match_keys(keys))

    def count_matching_images(self, keys: np.ndarray) -> int:
        return len(np.unique(self.image_keys[self.is_selected & self.match_keys(keys)]))


class DataSplits(NamedTuple):
    train: list[DatasetSubset]
    # The data to fit Venice on. It can contain training images, which `select_unseen_records`
    # removes later.
    venice: list[DatasetSubset]
    test: list[DatasetSubset]
    validation: DatasetSubset | None = None
    is_grouped: bool = True  # False for a resumed run that held out single files, not groups.


def load_validated_datasets(names: Iterable[str]) -> list[DatasetSubset]:
    """Load and validate datasets, with all records selected and each file as its own group."""
    subsets = []
    for dataset in map(load_dataset, names):
        report = ValidationReport()
        keys = validate_dataset_cached(dataset, report)
        report.raise_if_errors()
        if report.warnings:
            logger.warning(format_list(report.warnings, MAX_LOGGED_WARNINGS))
        is_selected = np.ones(len(dataset), bool)
        subsets.append(DatasetSubset(dataset, keys.files, keys.pixels, keys.files, is_selected))
    return subsets


def load_test_datasets(cfg: CfgNode) -> list[DatasetSubset]:
    subsets = load_validated_datasets(cfg.DATASETS.TEST)
    if len({subset.dataset.name for subset in subsets}) < len(subsets):
        raise InputError(
            "two of DATASETS.TEST would share an output directory: "
            f"{format_list(cfg.DATASETS.TEST)}. Rename one of them"
        )
    return subsets


def assign_groups(*splits: Sequence[DatasetSubset]) -> list[list[DatasetSubset]]:
    """Return `splits` with `group_keys` computed over the records of all splits together."""
    subsets = [subset for split in splits for subset in split]
    pixel_keys = np.concatenate([subset.pixel_keys for subset in subsets])
    root_indices = group_records([subset.dataset for subset in subsets], pixel_keys)
    group_keys = np.concatenate([subset.image_keys for subset in subsets])[root_indices]
    boundaries = np.cumsum([len(subset.dataset) for subset in subsets])
    key_chunks = iter(np.split(group_keys, boundaries))
    return [[subset._replace(group_keys=next(key_chunks)) for subset in split] for split in splits]


def find_related_pixels(subsets: Sequence[DatasetSubset], keys: np.ndarray) -> np.ndarray:
    """Return the pixel keys of every group in which a record, selected or not, matches `keys`."""
    group_keys = _merge_keys(subset.group_keys[subset.match_keys(keys)] for subset in subsets)
    return _collect_group_pixels(subsets, group_keys)


def collect_image_keys(subsets: Sequence[DatasetSubset]) -> np.ndarray:
    """Return the distinct image keys of the selected records."""
    return _merge_keys(subset.image_keys[subset.is_selected] for subset in subsets)


def collect_pixel_keys(subsets: Sequence[DatasetSubset]) -> np.ndarray:
    """Return the distinct pixel keys of the selected records."""
    return _merge_keys(subset.pixel_keys[subset.is_selected] for subset in subsets)


def _collect_group_pixels(subsets: Sequence[DatasetSubset], group_keys: np.ndarray) -> np.ndarray:
    return _merge_keys(
        subset.pixel_keys[np.isin(subset.group_keys, group_keys)] for subset in subsets
    )


def _merge_keys(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))


def add_training_images(
    metadata: ModelMetadata,
    loaded_subsets: Sequence[DatasetSubset],
    trained_subsets: Sequence[DatasetSubset],
) -> ModelMetadata:
    """Return `metadata` with the images of `trained_subsets` added to its training images.

    A model from `import-weights` lists no training images, but its config names its training sets.
    For such a model, all images of those sets are added too, if they are in `loaded_subsets`.
    """
    subsets = list(trained_subsets)
    if len(metadata.trained_images) == 0:
        for subset in loaded_subsets:
            if subset.dataset.name in metadata.settings.get("DATASETS.TRAIN", ()):
                subsets.append(subset._replace(is_selected=np.ones_like(subset.is_selected)))
    image_keys = np.union1d(metadata.trained_images, collect_image_keys(subsets))
    pixel_keys = np.union1d(metadata.trained_pixels, collect_pixel_keys(subsets))
    return metadata._replace(
        trained_images=torch.from_numpy(image_keys), trained_pixels=torch.from_numpy(pixel_keys)
    )


def check_expressions(model: HDC, subsets: Iterable[DatasetSubset]) -> None:
    """Reject expressions that the model cannot read, and warn about truncated or unknown words."""
    tokenizer = model.tokenizer
    for subset in subsets:
        dataset = subset.dataset
        report = ValidationReport()
        num_truncated = 0
        for record in dataset:
            with report.collect_errors(record.source_location):
                if not dataset.is_benchmark:  # A benchmark's evaluator keeps every expression.
                    tokenizer.require_readable(record.expression)
                num_truncated += tokenizer.loses_words(record.expression)
        if report.errors:
            raise InputError(format_list(report.errors, 1))
        if num_truncated:
            logger.warning(
                f"{num_truncated} sentences of {dataset.name} lose words, "
                f"{tokenizer.lost_words_description}."
            )


def build_data_splits(cfg: CfgNode, *, is_grouped: bool = True) -> DataSplits:
    """Validate all datasets, and split the training images into training, validation and Venice.

    Args:
        is_grouped: whether related images, such as the frames of a video, stay in one split.
    """
    train_cfg = cfg.MODEL.HDC.TRAIN
    venice_cfg = cfg.MODEL.VENICE
    train = load_validated_datasets(cfg.DATASETS.TRAIN)
    test = load_test_datasets(cfg)
    venice = load_validated_datasets(venice_cfg.DATASETS) if venice_cfg.ENABLED else []
    if is_grouped:
        train, test, venice = assign_groups(train, test, venice)
    train = [_exclude_test_images(subset, test, train_cfg.EXCLUDE_TEST_IMAGES) for subset in train]
    if len(collect_image_keys(train)) == 0:
        raise InputError(
            "DATASETS.TEST has every image of DATASETS.TRAIN, or a copy, a frame of the same video "
            "or an image of the same split_group, so none is left to train on. Test on other "
            "images or, to train on these anyway, set MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES False"
        )
    if venice_cfg.ENABLED and not venice_cfg.DATASETS:
        venice = train
        train = _exclude_venice_holdout(train, venice_cfg.HOLDOUT)
    validation = _build_validation_subset(train, train_cfg.VALIDATION)
    _warn_about_test_overlap(train, test)
    if validation:
        validation_pixels = find_related_pixels(train, validation.pixel_keys)
        train = [subset.exclude_images(validation_pixels) for subset in train]
    return DataSplits(train, venice, test, validation, is_grouped)


def _exclude_test_images(
    subset: DatasetSubset, test_subsets: Sequence[DatasetSubset], should_exclude: bool | None
) -> DatasetSubset:
    """Deselect the records of `subset` whose image is in the same group as a test image.

    `should_exclude` is `MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES`. False deselects nothing. None ignores
    the test sets that are splits of the same benchmark as `subset`.
    """
    if should_exclude is False:
        return subset
    if should_exclude is None:
        test_subsets = [
            test for test in test_subsets if not _is_same_benchmark(subset.dataset, test.dataset)
        ]
    test_pixels = find_related_pixels([subset, *test_subsets], collect_pixel_keys(test_subsets))
    if num_shared := subset.count_matching_images(test_pixels):
        logger.info(
            f"{num_shared} images of {subset.dataset.name} are test images, and are left out."
        )
    return subset.exclude_images(test_pixels)


def _is_same_benchmark(*datasets: Dataset) -> bool:
    # A benchmark's dataset is named "<benchmark>_<split>".
    benchmarks = {get_dataset_source(dataset.name).rpartition("_")[0] for dataset in datasets}
    return all(dataset.is_benchmark for dataset in datasets) and len(benchmarks) == 1


def _exclude_venice_holdout(train: Sequence[DatasetSubset], fraction: float) -> list[DatasetSubset]:
    """Deselect about a `fraction` of the groups, and keep at least one group for training."""
    group_keys = _merge_keys(subset.group_keys[subset.is_selected] for subset in train)
    draws = hash_to_unit_interval(group_keys, "venice")
    held_out_groups = group_keys[(draws < fraction) & (draws < draws.max())]
    held_out_pixels = _collect_group_pixels(train, held_out_groups)
    remaining_subsets = [subset.exclude_images(held_out_pixels) for subset in train]
    num_images = len(collect_image_keys(train))
    num_held_out = num_images - len(collect_image_keys(remaining_subsets))
    logger.info(f"{num_held_out} of {num_images} training images are held out for Venice.")
    return remaining_subsets


def _warn_about_test_overlap(
    train: Sequence[DatasetSubset], test_subsets: Sequence[DatasetSubset]
) -> None:
    for test in test_subsets:
        trained_pixels = find_related_pixels([*train, test], collect_pixel_keys(train))
        if num_shared := test.count_matching_images(trained_pixels):
            logger.warning(
                f"This run trains on {num_shared} of the {len(test.dataset.images)} images of "
                f"{test.dataset.name}, which it also tests on, so those scores will be too high. "
                "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES True leaves them out."
            )


def _build_validation_subset(
    train: Sequence[DatasetSubset], fraction: float
) -> DatasetSubset | None:
    """Hold out whole groups with about a `fraction` of the images: at least one, never all."""
    if not fraction:
        return None
    key_pairs = [np.stack([x.group_keys, x.image_keys], axis=1)[x.is_selected] for x in train]
    group_of_each_image, _ = np.unique(np.concatenate(key_pairs), axis=0).T
    group_keys, group_sizes = np.unique(group_of_each_image, return_counts=True)
    if len(group_keys) == 1:
        logger.warning("Nothing is held out to validate on: the training images form one group.")
        return None
    held_out_groups = _choose_validation_groups(group_keys, group_sizes, fraction)

    records = []
    record_keys = []
    for subset in train:
        is_held_out = subset.is_selected & np.isin(subset.group_keys, held_out_groups)
        for index in np.flatnonzero(is_held_out).tolist():
            records.append(subset.dataset[index])
            record_keys.append(
                (subset.image_keys[index], subset.pixel_keys[index], subset.group_keys[index])
            )
    images, pixels, groups = np.array(record_keys).T
    logger.info(
        f"{len(set(images))} of {group_sizes.sum()} training images are held out to validate on."
    )
    is_selected = np.ones(len(records), bool)
    return DatasetSubset(Dataset("validation", records), images, pixels, groups, is_selected)


def _choose_validation_groups(
    group_keys: np.ndarray, group_sizes: np.ndarray, fraction: float
) -> list[int]:
    """Take groups in hash order while they fit the image budget, or else the smallest group."""
    order = np.argsort(hash_to_unit_interval(group_keys, "validation"))
    num_images = group_sizes.sum()
    image_budget = min(math.ceil(fraction * num_images), MAX_VALIDATION_IMAGES, num_images - 1)
    held_out_groups = []
    for index in order:
        if group_sizes[index] <= image_budget:
            held_out_groups.append(group_keys[index])
            image_budget -= group_sizes[index]
    return held_out_groups or [group_keys[order[group_sizes[order].argmin()]]]
