"""Mapping dataset records to the model's inputs."""

import functools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetCatalog
from detectron2.data import transforms as T
from torch import Tensor

from hdc_venice.config.defaults import get_input_size
from hdc_venice.d2.augmentation import augment_samples
from hdc_venice.d2.catalog import hash_record
from hdc_venice.data import Dataset, Record, Target, load_dataset, masks
from hdc_venice.data.formats.jsonl import parse_record
from hdc_venice.data.images import read_image
from hdc_venice.data.record import UNCATEGORIZED, Size
from hdc_venice.data.transforms.negatives import NegativeSampler
from hdc_venice.hdc.batch import to_input_tensor
from hdc_venice.utils.errors import InputError, prefix_errors

_CATALOG_KEYS = ("file_name", "image_id", "dataset_name")  # Copied from an entry to its sample.
_OBJECT_MASK_STRIDE = 4
_MIN_PIXEL_COVERAGE = 0.5  # A pixel belongs to an object that covers more than this fraction of it.


class InputImage(NamedTuple):
    """An image that is resized to the model's input size."""

    pixels: Tensor  # (3, H, W) uint8 RGB
    size: Size  # The height and the width of the original image.
    features: Sequence[Tensor] = ()  # (h, w, C) maps from a frozen encoder.


class ImageObjects(NamedTuple):
    """The G objects of an image. The first is an empty placeholder, so that G is never 0."""

    masks: Tensor  # (G, H/4, W/4) the fraction of each pixel that an object covers
    is_box: Tensor  # (G) bool
    categories: list[str]


class ReferringMapper:
    """Resizes the image to the model's input size, and in training applies `augmentations`.

    A sample has `id`, `image`, `expression`, the image's `height` and `width`, and its targets'
    `categories`. With `is_train`, it has their union as `mask`, and `is_box` if one is only a box.
    A record's `ignore` regions become a mask of that name. An entry's `file_name`, `image_id` and
    `dataset_name` are passed on.

    Args:
        max_instances: if above 0, `mask` holds a 1-based instance id for up to this many targets.
        include_objects: give `mask` at stride 4, add the `ImageObjects` as `objects`, and flag the
            objects that the expression refers to in the (G) bool field `meant`.
        negative_fraction: the fraction of catalog entries that become no-target samples.
        negative_datasets: the datasets that supply the expressions of those samples.
    """

    @configurable
    def __init__(
        self,
        *,
        image_size: int | Size,
        is_train: bool = True,
        augmentations: Sequence[T.Augmentation] = (),
        max_instances: int = 0,
        include_objects: bool = False,
        negative_fraction: float = 0.0,
        negative_datasets: Sequence[str] = (),
    ) -> None:
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.input_size = (height, width)
        self.is_train = is_train
        self.augmentations = augmentations if is_train else ()
        self.max_instances = max_instances
        self.include_objects = include_objects
        self.negative_fraction = negative_fraction
        self.negative_datasets = negative_datasets

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        if is_train and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
            _require_no_filtered_entries(cfg.DATASETS.TRAIN)
        hdc = cfg.MODEL.HDC
        augmentations = []
        if cfg.INPUT.CROP.ENABLED:
            augmentations.append(T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
        if cfg.INPUT.RANDOM_FLIP == "horizontal":
            augmentations.append(T.RandomFlip())
        return {
            "image_size": get_input_size(cfg),
            "augmentations": augmentations,
            "is_train": is_train,
            "max_instances": hdc.INSTANCES,
            "include_objects": hdc.DETAIL_WIDTH > 0,
            "negative_fraction": hdc.TRAIN.NEGATIVES if is_train else 0.0,
            "negative_datasets": cfg.DATASETS.TRAIN,
        }

    def __call__(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Map one entry of detectron2's catalog."""
        record = parse_record(entry, Path.cwd())
        sampled_record = record
        if self.negative_fraction:
            # A mapper does not know the step. detectron2's loaders seed `random` in each worker.
            sampled_record = self._negative_sampler.sample_record(record, random.getrandbits(32))
        (sample,) = self.map_image_records([sampled_record])
        if entry.get("id") is None:
            sample["content"] = hash_record(record)
        return sample | {key: entry[key] for key in _CATALOG_KEYS if key in entry}

    @functools.cached_property
    def _negative_sampler(self) -> NegativeSampler:
        records = (record for name in self.negative_datasets for record in load_dataset(name))
        return NegativeSampler(Dataset("negatives", records), self.negative_fraction, seed=0)

    def map_image_records(
        self,
        records: Sequence[Record],
        other_objects: Iterable[Target] = (),
        image: InputImage | None = None,
    ) -> list[dict[str, Any]]:
        """Map records of one image. Their samples share one tensor, which the model encodes once.

        Args:
            other_objects: annotated objects of the image, beside the targets of `records`.
            image: the image, if it is already loaded.
        """
        with prefix_errors(_get_location(records[0])):
            image = image or self._read_image(records[0].image)
            if self.is_train and self.include_objects:
                targets = [target for record in records for target in record.targets]
                object_indices, objects = self._draw_objects([*targets, *other_objects], image.size)
        samples = []
        for record in records:
            sample = _build_sample(record, image)
            if self.is_train:
                sample["is_box"] = any(target.is_box for target in record.targets)
                if self.include_objects:
                    indices = [object_indices[_get_shape_key(target)] for target in record.targets]
                    sample |= self._build_object_targets(objects, indices)
                else:
                    with prefix_errors(_get_location(record)):
                        sample["mask"] = self._draw_mask(record.targets, image.size)
                if record.ignore:
                    sample["ignore"] = _draw_ignore_mask(record.ignore, image.size, sample["mask"])
            samples.append(sample)
        return augment_samples(samples, self.augmentations) if self.augmentations else samples

    def _read_image(self, path: str) -> InputImage:
        image = read_image(path)
        pixels = to_input_tensor(image, self.input_size, exact=not self.is_train)
        return InputImage(pixels, (image.height, image.width))

    def _draw_objects(
        self, targets: Sequence[Target], image_size: Size
    ) -> tuple[dict[str, int], ImageObjects]:
        """Rasterize the distinct `targets`. Also return each object's index by its shape key."""
        unique_targets = {_get_shape_key(target): target for target in targets}
        height, width = self.input_size
        mask_shape = (height // _OBJECT_MASK_STRIDE, width // _OBJECT_MASK_STRIDE)
        coverage = np.zeros((1 + len(unique_targets), *mask_shape), np.float32)
        for index, target in enumerate(unique_targets.values(), 1):
            # Polygons are rasterized directly at the input size, which is faster for large images.
            raster_size = self.input_size if isinstance(target.shape, list) else image_size
            # A decoded mask is column-major, so its transpose is contiguous, as OpenCV needs.
            transposed = masks.decode(masks.draw([target], image_size, raster_size)).T
            resized = cv2.resize(
                transposed * np.uint8(255), mask_shape, interpolation=cv2.INTER_AREA
            )
            coverage[index] = resized.T / 255
        objects = ImageObjects(
            masks=torch.from_numpy(coverage),
            is_box=torch.tensor([False, *(target.is_box for target in unique_targets.values())]),
            categories=[UNCATEGORIZED, *(target.category for target in unique_targets.values())],
        )
        return {key: index for index, key in enumerate(unique_targets, 1)}, objects

    def _build_object_targets(
        self, objects: ImageObjects, target_indices: list[int]
    ) -> dict[str, Any]:
        """Return the training fields of a sample that refers to the objects at `target_indices`."""
        coverage = objects.masks.numpy()
        is_referred = np.zeros(len(coverage), bool)
        is_referred[target_indices] = True
        mask = np.zeros(coverage.shape[1:], np.uint8)
        max_instance_id = max(self.max_instances, 1)
        for instance_id, object_index in enumerate(target_indices, 1):
            mask[coverage[object_index] > _MIN_PIXEL_COVERAGE] = min(instance_id, max_instance_id)
        return {
            "objects": objects,
            "meant": torch.from_numpy(is_referred),
            "mask": torch.from_numpy(mask),
        }

    def _draw_mask(self, targets: Sequence[Target], image_size: Size) -> Tensor:
        """Return the (H, W) union of `targets`, as instance ids if `max_instances` is above 0."""
        mask = masks.decode(masks.draw(targets, image_size, self.input_size))
        if self.max_instances:
            mask = mask * np.uint8(self.max_instances)  # All further targets share the last id.
            for instance_id, target in enumerate(targets[: self.max_instances - 1], 1):
                mask[masks.decode(masks.draw([target], image_size, self.input_size))] = instance_id
        return torch.from_numpy(np.ascontiguousarray(mask))


def _require_no_filtered_entries(dataset_names: Sequence[str]) -> None:
    for name in dataset_names:
        entries = DatasetCatalog.get(name) if name in DatasetCatalog else []
        if empty_count := sum(entry.get("annotations") == [] for entry in entries):
            raise InputError(
                f"{name}: DATALOADER.FILTER_EMPTY_ANNOTATIONS is True, so detectron2's training "
                f"loader would drop its {empty_count} no-target samples. Set it to False"
            )


def _build_sample(record: Record, image: InputImage) -> dict[str, Any]:
    """Return the fields that a sample has in both training and inference."""
    height, width = image.size
    sample = {
        "image": image.pixels,
        "height": height,
        "width": width,
        "id": record.id,
        "expression": record.expression,
        "categories": [target.category for target in record.targets],
    }
    if image.features:
        sample["image_features"] = image.features
    return sample


def _draw_ignore_mask(regions: Sequence[Target], image_size: Size, target_mask: Tensor) -> Tensor:
    """Return a bool mask like `target_mask`, of the pixels in `regions` that are in no target."""
    height, width = target_mask.shape
    is_in_region = masks.decode(masks.draw(regions, image_size, (height, width)))
    return torch.from_numpy(is_in_region) & (target_mask == 0)


def _get_location(record: Record) -> str:
    return record.source_location or f"id {record.id!r}"


def _get_shape_key(target: Target) -> str:
    """Return a dictionary key that is equal for targets with equal geometry."""
    return repr(target.shape)
