"""Predictions as a COCO instance file, to be corrected in a labeling tool."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco

from hdc_venice.data import Dataset, load_dataset, masks
from hdc_venice.data.coco import PREDICTIONS_DESCRIPTION
from hdc_venice.data.codecs.contours import join_polygons, label_components, trace_polygons
from hdc_venice.data.codecs.shapes import parse_rle
from hdc_venice.data.conversion.output import require_new_file
from hdc_venice.data.fields import JsonObject, get_field
from hdc_venice.data.images import ImageSizeCache
from hdc_venice.data.record import Rle, Size, get_top_category
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import (
    ORIGIN_FILE,
    open_atomic,
    parse_json,
    read_json,
    read_numbered_lines,
)

# Objects that were predicted for two expressions are merged if their mask IoU reaches the first
# threshold or, if they have the same category, the second.
MIN_DUPLICATE_IOU = 0.9
MIN_SAME_CATEGORY_DUPLICATE_IOU = 0.5


class _PredictedObject(NamedTuple):
    mask: Rle
    category: str
    score: float
    expressions: list[str]


class _PredictedImage(NamedTuple):
    size: Size
    objects: list[_PredictedObject]


def write_coco_file(
    predictions_path: Path,
    output_path: Path,
    *,
    dataset_name: str | None = None,
    image_directory: Path | None = None,
    category: str = "",
    as_rle: bool = False,
) -> JsonObject:
    """Convert a predictions file with `convert_to_coco`, and return a summary of the output.

    Args:
        dataset_name: by default, the dataset in the `ORIGIN_FILE` that `test` writes.
    """
    require_new_file(output_path, ".json")
    origin_path = predictions_path.with_name(ORIGIN_FILE)
    if not dataset_name and origin_path.is_file():
        dataset_name = get_field(read_json(origin_path), "dataset", str)
    content = convert_to_coco(
        _read_predictions(predictions_path),
        dataset=load_dataset(dataset_name) if dataset_name else None,
        image_directory=image_directory,
        category=category,
        as_rle=as_rle,
    )
    with open_atomic(output_path) as file:
        file.write(json.dumps(content).encode())
    return {
        "images": len(content["images"]),
        "annotations": len(content["annotations"]),
        "categories": [entry["name"] for entry in content["categories"]],
    }


def convert_to_coco(
    predictions: Iterable[tuple[str, Any]],
    *,
    dataset: Dataset | None = None,
    image_directory: Path | None = None,
    category: str = "",
    as_rle: bool = False,
) -> JsonObject:
    """Build the content of a COCO instance file.

    Args:
        predictions: pairs of a source location and a parsed JSON line, as the commands `predict`
            and `test` write them.
        dataset: needed for the lines of `test`, which have an `id` but no `image`.
        image_directory: the base of the file names. By default the deepest common directory.
        category: one name for all objects, instead of the predicted ones.
        as_rle: write RLEs instead of polygons.
    """
    images = _collect_objects(predictions, dataset, category)
    file_names = _make_file_names(list(images), image_directory)
    names = sorted({item.category for image in images.values() for item in image.objects})
    category_ids = {name: category_id for category_id, name in enumerate(names, 1)}
    image_entries = []
    annotations: list[JsonObject] = []
    for image_id, (file_name, image) in enumerate(zip(file_names, images.values(), strict=True), 1):
        height, width = image.size
        image_entries.append(
            {"id": image_id, "file_name": file_name, "height": height, "width": width}
        )
        for predicted_object in image.objects:
            ids = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[predicted_object.category],
            }
            annotations.append(ids | _serialize_object(predicted_object, as_rle))
    return {
        "info": {"description": PREDICTIONS_DESCRIPTION},
        "licenses": [],
        "categories": [
            {"id": category_ids[name], "name": name, "supercategory": name} for name in names
        ],
        "images": image_entries,
        "annotations": annotations,
    }


def _read_predictions(path: Path) -> Iterator[tuple[str, object]]:
    for line_number, line in read_numbered_lines(path):
        location = f"{path}, line {line_number}"
        with prefix_errors(location):
            prediction = parse_json(line)
        yield location, prediction


def _make_file_names(image_paths: list[str], image_directory: Path | None) -> list[str]:
    """Return the paths relative to `image_directory`, without resolving symbolic links."""
    paths = [PurePath(os.path.abspath(path)) for path in image_paths]  # noqa: PTH100
    common_directory = image_directory or os.path.commonpath([path.parent for path in paths])
    root = os.path.abspath(common_directory)  # noqa: PTH100
    for path in paths:
        if not path.is_relative_to(root):
            raise InputError(
                f"{path} is not in the directory {root}. Pass --images a directory that holds "
                "every image"
            )
    return [path.relative_to(root).as_posix() for path in paths]


def _collect_objects(
    predictions: Iterable[tuple[str, Any]], dataset: Dataset | None, category: str
) -> dict[str, _PredictedImage]:
    """Group the objects by image path, and merge those that several expressions refer to."""
    images: dict[str, _PredictedImage] = {}
    index_by_id = {str(record.id): index for index, record in enumerate(dataset or ())}
    get_image_size = ImageSizeCache()
    for location, prediction in predictions:
        with prefix_errors(location):
            if dataset and get_field(prediction, "image", str, default=None) is None:
                record_id = str(get_field(prediction, "id", str, int))
                if record_id not in index_by_id:
                    raise InputError(f"the id {record_id!r:.60} is not in {dataset.name}")
                record = dataset[index_by_id[record_id]]
                path = record.image
                expression = record.expression
                size = get_image_size(record)
            else:
                path = _get_image_path(prediction)
                expression = get_field(prediction, "expression", str, default="")
                size = tuple(parse_rle(get_field(prediction, "mask", dict))["size"])
            image = images.setdefault(path, _PredictedImage(size, []))
            masks.require_size("the mask", size, image.size)
            earlier_objects = image.objects.copy()  # One prediction's objects are all distinct.
            for mask, predicted_category, score in _parse_objects(prediction, size):
                current = _PredictedObject(
                    mask, category or predicted_category, score, [expression]
                )
                duplicate = _find_duplicate(current, earlier_objects)
                if duplicate is None:
                    image.objects.append(current)
                else:
                    duplicate.expressions.append(expression)
    if not images:
        raise InputError("there are no predictions")
    return images


def _find_duplicate(
    current: _PredictedObject, candidates: Iterable[_PredictedObject]
) -> _PredictedObject | None:
    for candidate in candidates:
        is_same_category = candidate.category == current.category
        min_iou = MIN_SAME_CATEGORY_DUPLICATE_IOU if is_same_category else MIN_DUPLICATE_IOU
        if coco.iou([candidate.mask], [current.mask], [0]) >= min_iou:
            return candidate
    return None


def _get_image_path(prediction: object) -> str:
    path = get_field(prediction, "image", str, default=None)
    if path is None:
        raise InputError("it has no `image`. Pass the dataset that was tested as --dataset")
    frame = get_field(prediction, "frame", int, default=None)
    return path if frame is None else f"{path}/frame_{frame:06}.png"  # As CVAT names frames.


def _parse_objects(prediction: JsonObject, size: Size) -> Iterator[tuple[Rle, str, float]]:
    """Yield the mask, category and score of each instance, or else of each connected component."""
    if get_field(prediction, "no_target", bool):
        return
    counts = prediction.get("counts")
    if not isinstance(counts, dict) or any(type(n) not in (int, float) for n in counts.values()):
        counts = {}
    default_category = get_top_category(counts)
    default_score = 1 - get_field(prediction, "no_target_prob", float, int, default=0)
    instances = get_field(prediction, "instances", list, default=())
    for instance in instances:
        mask = _parse_mask(instance, size)
        if masks.compute_area(mask):
            category = get_field(instance, "category", str, default=default_category)
            yield mask, category, get_field(instance, "score", float, int, default=default_score)
    if not instances:
        label_map = label_components(masks.decode(_parse_mask(prediction, size)))
        # If the predicted counts round to one object, all components belong to it.
        if 0.5 <= sum(counts.values()) < 1.5:
            label_map = label_map.clip(max=1)
        for label in range(1, int(label_map.max()) + 1):
            yield masks.encode(label_map == label), default_category, default_score


def _parse_mask(entry: object, size: Size) -> Rle:
    return masks.resize_rle(parse_rle(get_field(entry, "mask", dict)), size)


def _serialize_object(predicted_object: _PredictedObject, as_rle: bool) -> JsonObject:
    mask = predicted_object.mask
    segmentation: Rle | list[list[int]]
    if as_rle:
        segmentation = mask
        bbox = coco.toBbox(mask).tolist()
    else:
        # Labeling tools import each polygon as a separate object.
        polygon = join_polygons(trace_polygons(masks.decode(mask)))
        segmentation = [polygon.ravel().tolist()]
        bbox = polygon.min(0).tolist() + np.ptp(polygon, axis=0).tolist()
    return {
        "segmentation": segmentation,
        "area": masks.compute_area(mask),
        "bbox": bbox,
        "iscrowd": 0,
        "score": predicted_object.score,
        "expressions": predicted_object.expressions,
    }
