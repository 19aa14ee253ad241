"""Datasets in detectron2's catalogs, where an entry is a record of the JSON Lines format."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.samplers import InferenceSampler
from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from hdc_venice.data import Dataset, Record, Target, load_dataset, masks
from hdc_venice.data.formats.jsonl import serialize_record
from hdc_venice.data.images import ImageSizeCache
from hdc_venice.data.record import UNCATEGORIZED, Size
from hdc_venice.data.registry import BENCHMARKS
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.hashing import hash_json


def register_dataset(name: str, source: StrPath) -> None:
    """Register a `.jsonl` file, or a benchmark's split, under `name`. The call is idempotent."""
    if name in DatasetCatalog:
        if MetadataCatalog.get(name).get("hdc_source") != str(source):
            raise InputError(
                f"another dataset is already registered as {name}. Choose another name"
            )
        return
    DatasetCatalog.register(name, functools.partial(_load_entries, name, source))
    MetadataCatalog.get(name).set(hdc_source=str(source), evaluator_type="referring")


def ensure_registered(name: str) -> str:
    """Return `name`. If it is not in the catalog, first register it as the path of a dataset."""
    if name not in DatasetCatalog:
        register_dataset(name, name)
    return name


def _load_entries(name: str, source: StrPath) -> list[dict[str, Any]]:
    """Return the records of `source` as dictionaries, with detectron2's standard fields added."""
    dataset = load_dataset(source)
    get_image_size = ImageSizeCache()
    metadata = MetadataCatalog.get(name)
    vars(metadata).pop("thing_classes", None)  # The file may have changed since its last load.
    metadata.set(thing_classes=dataset.categories)
    entries = []
    for index, record in enumerate(dataset):
        size = get_image_size(record)
        entry = serialize_record(record._replace(size=size))
        entry["file_name"] = record.image
        # One id for each expression, so that `COCOEvaluator` matches it only with its own targets.
        entry["image_id"] = index
        entry["dataset_name"] = name
        entry["annotations"] = [
            _build_annotation(target, size, dataset.categories) for target in record.targets
        ]
        entries.append(entry)
    return entries


def _build_annotation(target: Target, size: Size, categories: list[str]) -> dict[str, Any]:
    rle = masks.draw([target], size)
    annotation = {
        "bbox": mask_utils.toBbox(rle).tolist(),
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": categories.index(target.category),
        "iscrowd": 0,
    }
    if isinstance(target.shape, list) and target.shape:  # Polygons.
        annotation["segmentation"] = target.shape
    elif not target.is_box:
        annotation["segmentation"] = rle
    return annotation


def get_dataset_source(name: str) -> str:
    """Return the file or the benchmark split that `name` was registered for, or else `name`."""
    return MetadataCatalog.get(name).get("hdc_source", name) if name in DatasetCatalog else name


def hash_record(record: Record) -> str:
    """Hash a record to identify an entry without an `id`, as a mapper does not know its index."""
    entry = serialize_record(record)
    return hash_json([entry["image"], entry["expression"], entry["targets"]])


class SampleIndexLookup:
    """Finds each sample's index in the dataset, by its `content` hash or else by its `id`."""

    def __init__(self, dataset: Dataset) -> None:
        self.name = dataset.name
        self._unclaimed_indices: dict[Hashable, list[int]] = defaultdict(list)
        # Equal entries are interchangeable, so each process claims those of its own shard first,
        # in ascending order. `pop_index` takes indices from the end of a list.
        local_indices = set(InferenceSampler(len(dataset)))
        for index in sorted(range(len(dataset)), key=lambda i: (i in local_indices, -i)):
            record = dataset[index]
            self._unclaimed_indices["id", record.id].append(index)
            self._unclaimed_indices["content", hash_record(record)].append(index)

    def pop_index(self, sample: Mapping[str, Any]) -> int:
        """Return the dataset index of a mapped sample. Each index is returned only once."""
        field = "content" if "content" in sample else "id"
        indices = self._unclaimed_indices[field, sample[field]]
        if not indices:
            raise InputError(
                f"{self.name}: the sample with the id {sample['id']!r} is not in it, or came twice"
            )
        return indices.pop()


def collect_categories(datasets: Iterable[Dataset]) -> tuple[str, ...]:
    """Return the distinct categories of `datasets`, in order of first occurrence."""
    names = dict.fromkeys(name for dataset in datasets for name in dataset.categories)
    return tuple(names) or (UNCATEGORIZED,)


def choose_categories(
    stored_categories: tuple[str, ...], datasets: Iterable[Dataset]
) -> tuple[str, ...]:
    """Return the categories for fine-tuning: the stored ones, unless `datasets` have others."""
    data_categories = collect_categories(datasets)
    return stored_categories if set(data_categories) <= set(stored_categories) else data_categories


for _name in BENCHMARKS:
    register_dataset(_name, _name)
