"""Records from a COCO instance file, with expressions generated from its annotations."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hdc_venice.data import masks
from hdc_venice.data.categories import normalize_category_name
from hdc_venice.data.coco import Id, Instance, Instances
from hdc_venice.data.conversion.annotations import (
    BOUNDING_BOX,
    AnnotationOutcomes,
    CrowdMode,
    ObjectReader,
)
from hdc_venice.data.conversion.box_matching import BoxMode
from hdc_venice.data.conversion.expressions import (
    Reference,
    generate_object_references,
    refers_to_whole_category,
)
from hdc_venice.data.conversion.output import require_new_file
from hdc_venice.data.fields import JsonObject
from hdc_venice.data.formats.jsonl import resolve_path, write_jsonl
from hdc_venice.data.images import read_size
from hdc_venice.data.record import Record, Size, ValidationReport
from hdc_venice.data.summary import count_samples, print_report_and_raise
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import StrPath


class _AnnotatedImage(NamedTuple):
    id: Id
    path: str
    size: Size
    objects: dict[Id, Instance]  # By annotation id.


def write_dataset_from_coco(
    path: Path,
    image_directory: Path,
    output_path: Path,
    *,
    box_mode: BoxMode | None = None,
    crowd_mode: CrowdMode | None = None,
    is_exhaustive: bool = False,
) -> JsonObject:
    """Write the records of `convert_from_coco`, and return their counts and the outcomes."""
    require_new_file(output_path, ".jsonl")
    report = ValidationReport()
    outcomes = AnnotationOutcomes()
    records = list(
        convert_from_coco(
            path,
            image_directory,
            report,
            outcomes,
            box_mode=box_mode,
            crowd_mode=crowd_mode,
            is_exhaustive=is_exhaustive,
        )
    )
    print_report_and_raise(report, path)
    if not any(record.targets for record in records):
        causes = "".join(
            f". Annotation {format_list(ids)} is {outcome}" for outcome, ids in outcomes.items()
        )
        raise InputError(f"{path}: has no annotation to describe{causes}")
    write_jsonl(output_path, records)
    return count_samples(records) | outcomes.to_summary()


def convert_from_coco(
    path: StrPath,
    image_directory: StrPath,
    report: ValidationReport,
    outcomes: AnnotationOutcomes | None = None,
    *,
    box_mode: BoxMode | None = None,
    crowd_mode: CrowdMode | None = None,
    is_exhaustive: bool = False,
) -> Iterator[Record]:
    """Yield records for each annotated image of the instance file at `path`.

    Args:
        outcomes: receives the outcome of each annotation.
        box_mode, crowd_mode, is_exhaustive: the values of `--boxes`, `--crowds` and `--exhaustive`.
    """
    if outcomes is None:
        outcomes = AnnotationOutcomes()
    instances = Instances(path)
    annotations_by_image = _group_annotations(instances, report)
    # Keep only the categories in use: some tools add a parent category that they never annotate.
    supercategories = {
        instance.category: instance.supercategory
        for annotations in annotations_by_image.values()
        for instance in annotations.values()
    }
    reader = ObjectReader(instances, report, outcomes, box_mode=box_mode, crowd_mode=crowd_mode)
    images = []
    for image_id, annotations in annotations_by_image.items():
        with report.collect_errors(f"image {image_id}"):
            file_name, size = instances.photo(image_id)
            entry = instances.images[image_id]
            image_path = _find_image(Path(image_directory).resolve(), file_name, entry)
            masks.require_size(f"the annotation of {image_path}", size, read_size(image_path))
            objects = reader.read_objects(image_id, annotations, size)
            images.append(_AnnotatedImage(image_id, image_path, size, objects))
    reader.finish_file()
    # Label Studio drops the metadata of an imported file. Boxes that only bound a mask show that
    # annotations were imported, possibly from `data to-coco`.
    may_be_predictions = instances.is_from_predictions or BOUNDING_BOX in outcomes
    is_partial = may_be_predictions and not is_exhaustive
    if is_partial:
        report.warnings.append(
            "imported predictions mark only the objects that were queried, so no no-target "
            "expression is generated. If every object of the file's categories is marked, pass "
            "--exhaustive"
        )
    for image in images:
        with report.collect_errors(f"image {image.id}"):
            yield from _generate_records(instances, image, supercategories, is_partial=is_partial)


def _group_annotations(
    instances: Instances, report: ValidationReport
) -> dict[Id, dict[Id, Instance]]:
    """Return the valid annotations by image id, and then by annotation id."""
    annotations_by_image: dict[Id, dict[Id, Instance]] = defaultdict(dict)
    for annotation_id in instances.annotations:
        with report.collect_errors("annotations"):
            instance = instances.instance(annotation_id)
            annotations_by_image[instance.image_id][annotation_id] = instance
    for image_id, entry in instances.images.items():
        if entry.get("neg_category_ids"):
            annotations_by_image.setdefault(image_id, {})
    unannotated_count = len(instances.images.keys() - annotations_by_image.keys())
    if unannotated_count:
        report.warnings.append(
            f"{unannotated_count} images have no annotation. They may be unlabeled, so they get "
            "no expression"
        )
    return annotations_by_image


def _generate_records(
    instances: Instances,
    image: _AnnotatedImage,
    supercategories: Mapping[str, str],
    *,
    is_partial: bool,
) -> Iterator[Record]:
    objects = list(image.objects.values())
    rng = random.Random(str(image.id))
    image_categories = None
    if is_partial:
        references = _generate_prediction_references(instances, image, rng)
    elif instances.is_partly_labeled:
        absent_categories = instances.get_listed_categories(image.id, "neg_category_ids")
        references = generate_object_references(objects, image.size, absent_categories, rng)
    else:
        references = generate_object_references(objects, image.size, supercategories, rng)
        image_categories = tuple(sorted({instance.category for instance in objects}))
    for index, reference in enumerate(references):
        yield Record(
            f"{image.id}:{index}",
            image.path,
            reference.expression,
            reference.to_targets(),
            size=image.size,
            image_categories=image_categories,
        )


def _generate_prediction_references(
    instances: Instances, image: _AnnotatedImage, rng: random.Random
) -> list[Reference]:
    """Return references that stay true if the image has objects that were not queried.

    A category of which only some objects were queried gets only the original expressions.
    """
    objects_by_expression = defaultdict(list)
    complete_categories = set()
    for annotation_id, instance in image.objects.items():
        expressions = instances.get_expressions(annotation_id)
        for expression in dict.fromkeys(expressions):
            objects_by_expression[expression].append(instance)
        is_complete = any(refers_to_whole_category(text, instance.category) for text in expressions)
        # An annotation without expressions comes from a labeling tool, not from a model.
        if is_complete or not expressions:
            complete_categories.add(normalize_category_name(instance.category))

    def has_complete_category(instance: Instance) -> bool:
        return normalize_category_name(instance.category) in complete_categories

    complete_objects = list(filter(has_complete_category, image.objects.values()))
    references = {
        reference.expression: reference
        for reference in generate_object_references(complete_objects, image.size, {}, rng)
        if reference.instances
    }
    for expression, objects in objects_by_expression.items():
        has_crowd = any(instance.is_crowd for instance in objects)
        if not has_crowd and not all(map(has_complete_category, objects)):
            references[expression] = Reference(expression, objects)
    return list(references.values())


def _find_image(directory: Path, file_name: str, entry: JsonObject) -> str:
    """Return an image's path.

    A `file_name` that was derived from `coco_url` starts with a split, such as "val2017/".
    `directory` may be that split's directory or its parent.
    """
    path = resolve_path(directory, file_name)
    if entry.get("file_name") is not None or Path(path).is_file():
        return path
    return resolve_path(directory, file_name.split("/")[-1])
