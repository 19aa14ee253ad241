"""Turning COCO annotations into objects, and recording why each was kept or left out.

An annotation's outcome is one of the messages below, such as `MASK` or `CROWD`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from hdc_venice.data import masks
from hdc_venice.data.categories import normalize_category_name
from hdc_venice.data.coco import Id, Instance, Instances
from hdc_venice.data.codecs.contours import is_solid_region
from hdc_venice.data.codecs.shapes import parse_box
from hdc_venice.data.conversion.box_matching import BoxMode, match_boxes
from hdc_venice.data.fields import JsonObject
from hdc_venice.data.geometry import TargetBoundsChecker, require_box_area, require_pixel_units
from hdc_venice.data.record import Box, Polygons, Rle, Shape, Size, Target, ValidationReport
from hdc_venice.utils.errors import InputError

CrowdMode = Literal["keep", "drop"]

MAX_LISTED_IDS = 100  # Per outcome, in the summary.

# The outcomes, as `data from-coco` prints them.
MASK = "kept as a mask"
CROWD_AS_MASK = "kept as a mask: marked as a crowd, as some tools mark every run-length mask"
BOX = "kept as a box: it has no segmentation"
REPLACED = "replaced by its box: its segmentation covers no pixel"
MERGED = "merged into another annotation: both are components of the object in one box"
BOUNDING_BOX = "left out: it is the bounding box of another annotation's mask"
REPEATED = "left out: it repeats another annotation"
CROWD = "left out: it is a crowd"
IGNORED = "left out: it is marked `ignore`"
EMPTY = "left out: it covers no pixel"
NOT_EXHAUSTIVE = "left out: its category is in the photo's `not_exhaustive_category_ids`"
UNCERTAIN = (
    "left out: another of its category on the photo is a crowd, is ignored or covers no pixel"
)
# If an annotation has one of these outcomes, the image's objects of its category are not fully
# known, so no expression about that category is generated.
_UNCERTAIN_OUTCOMES = (CROWD, IGNORED, EMPTY, NOT_EXHAUSTIVE, UNCERTAIN)
# With these outcomes, another annotation already represents the object.
_REDUNDANT_OUTCOMES = (REPEATED, BOUNDING_BOX, MERGED)


class AnnotationOutcomes(defaultdict[str, list[Id]]):
    """The ids of annotations, by outcome."""

    def __init__(self) -> None:
        super().__init__(list)

    def to_summary(self) -> JsonObject:
        """Count each outcome, and list the annotation ids of the unusual ones.

        The normal outcome is `MASK`, or `BOX` in a file that has no other outcome.
        """
        normal_outcome = BOX if list(self) == [BOX] else MASK
        entries = []
        for outcome, ids in sorted(self.items()):
            entry: JsonObject = {"outcome": outcome, "count": len(ids)}
            if outcome != normal_outcome:
                entry["ids"] = ids[:MAX_LISTED_IDS]
            entries.append(entry)
        return {"annotations": sum(map(len, self.values())), "outcomes": entries}


class _ClassifiedInstance(NamedTuple):
    instance: Instance
    outcome: str


class ObjectReader:
    """Reads each image's objects, and records each annotation's outcome in `outcomes`.

    `box_mode` and `crowd_mode` are the values of the flags `--boxes` and `--crowds`.
    """

    def __init__(
        self,
        instances: Instances,
        report: ValidationReport,
        outcomes: AnnotationOutcomes,
        *,
        box_mode: BoxMode | None = None,
        crowd_mode: CrowdMode | None = None,
    ) -> None:
        self.instances = instances
        self.report = report
        self.outcomes = outcomes
        self._box_mode = box_mode
        self._crowd_mode = crowd_mode
        self._bounds_checker = TargetBoundsChecker()
        segmented_entries = [
            entry for entry in instances.annotations.values() if entry.get("segmentation")
        ]
        self._has_only_crowds = all(entry.get("iscrowd") for entry in segmented_entries)
        self._has_non_crowd_rle = any(
            isinstance(entry["segmentation"], dict) and not entry.get("iscrowd")
            for entry in segmented_entries
        )

    def read_objects(
        self, image_id: Id, annotations: Mapping[Id, Instance], size: Size
    ) -> dict[Id, Instance]:
        """Return an image's objects. Those that no expression may refer to are marked as crowds."""
        classified = self._classify_annotations(image_id, annotations, size)
        self._resolve_boxes(classified, size)
        uncertain_categories = {
            normalize_category_name(instance.category)
            for instance, outcome in classified.values()
            if outcome in _UNCERTAIN_OUTCOMES
        }
        objects = {}
        for annotation_id, (instance, outcome) in classified.items():
            is_kept = outcome not in _UNCERTAIN_OUTCOMES and outcome not in _REDUNDANT_OUTCOMES
            if is_kept and normalize_category_name(instance.category) in uncertain_categories:
                outcome = UNCERTAIN
            self.outcomes[outcome].append(annotation_id)
            if outcome not in _REDUNDANT_OUTCOMES:
                objects[annotation_id] = instance._replace(is_crowd=outcome in _UNCERTAIN_OUTCOMES)
        return objects

    def finish_file(self) -> None:
        """Record the errors and outcomes that concern the whole file, after the last image."""
        self._bounds_checker.report_errors(self.report)
        for annotation_id in self.instances.duplicate_ids["annotations"]:
            self.outcomes[REPEATED].append(annotation_id)

    def _classify_annotations(
        self, image_id: Id, annotations: Mapping[Id, Instance], size: Size
    ) -> dict[Id, _ClassifiedInstance]:
        non_exhaustive_categories = self.instances.get_listed_categories(
            image_id, "not_exhaustive_category_ids"
        )
        classified = {}
        signatures = set()
        for annotation_id, instance in annotations.items():
            location = f"annotation {annotation_id} of {self.instances.path}"
            with self.report.collect_errors(location):
                entry = self.instances.annotations[annotation_id]
                shape, outcome = self._classify_annotation(location, entry, instance, size)
                signature = (normalize_category_name(instance.category), repr(shape), outcome)
                if instance.category in non_exhaustive_categories:
                    outcome = NOT_EXHAUSTIVE
                elif signature in signatures and outcome not in _UNCERTAIN_OUTCOMES:
                    outcome = REPEATED
                signatures.add(signature)
                classified[annotation_id] = _ClassifiedInstance(
                    instance._replace(shape=shape), outcome
                )
        return classified

    def _resolve_boxes(self, classified: dict[Id, _ClassifiedInstance], size: Size) -> None:
        """In place, drop the boxes that only bound masks, and merge the components in each."""
        kept = {
            annotation_id: instance
            for annotation_id, (instance, outcome) in classified.items()
            if outcome in (MASK, CROWD_AS_MASK, BOX)
        }
        is_label_studio = self.instances.is_label_studio_export
        matches = match_boxes(kept, self._box_mode, is_label_studio=is_label_studio)
        for box_id, mask_ids in matches.items():
            classified[box_id] = _ClassifiedInstance(kept[box_id], BOUNDING_BOX)
            # A mask that lies in several boxes belongs to the first, which is the smallest.
            components = {mask_id: kept.pop(mask_id) for mask_id in mask_ids if mask_id in kept}
            if len(components) < 2 or self._box_mode == "drop":
                continue
            union = masks.draw([Target(component.shape) for component in components.values()], size)
            first_id, *other_ids = components
            classified[first_id] = _ClassifiedInstance(
                components[first_id]._replace(shape=union), MASK
            )
            for mask_id in other_ids:
                classified[mask_id] = _ClassifiedInstance(components[mask_id], MERGED)

    def _is_crowd_one_object(self, shape: Polygons | Rle, attributes: JsonObject) -> bool:
        """Return whether an annotation with `iscrowd` 1 is in fact a single object.

        Some labeling tools set `iscrowd` on every run-length encoded mask.
        """
        if isinstance(shape, Box):
            return False
        if self._crowd_mode:
            return self._crowd_mode == "keep"
        # CVAT exports brush masks as RLEs with the attribute `occluded`.
        if isinstance(shape, dict) and "occluded" in attributes:
            return True
        if self.instances.is_from_coco_dataset:
            return False
        if self._has_only_crowds:
            return True
        if isinstance(shape, list) or self._has_non_crowd_rle or not masks.compute_area(shape):
            return False
        if is_solid_region(masks.decode(shape)):
            return False
        raise InputError(
            "it has `iscrowd` 1 and a mask with holes or several components. In COCO that is a "
            "crowd, but supervision writes single objects that way. Pass `--crowds keep` if each "
            "such mask is one object, or `--crowds drop` if they are crowds"
        )

    def _classify_annotation(
        self, location: str, entry: JsonObject, instance: Instance, size: Size
    ) -> tuple[Polygons | Rle, str]:
        """Return the shape to use for one annotation, and its outcome."""
        attributes = entry.get("attributes")
        if not isinstance(attributes, dict):
            attributes = {}
        shape = instance.shape
        outcome = BOX if isinstance(shape, Box) else MASK
        if entry.get("ignore"):
            return shape, IGNORED
        if instance.is_crowd:
            if not self._is_crowd_one_object(shape, attributes):
                return shape, CROWD
            outcome = CROWD_AS_MASK
        require_pixel_units(shape)
        if isinstance(shape, Box):
            require_box_area(shape, entry.get("area"))
        if outcome != BOX and not _compute_shape_area(shape, size) and entry.get("bbox"):
            shape = parse_box(entry["bbox"])
            outcome = REPLACED
            require_pixel_units(shape)
        if isinstance(shape, Box) and attributes.get("rotation"):
            shape = _enclose_rotated_box(shape, attributes["rotation"])
        area = _compute_shape_area(shape, size)
        self._bounds_checker.check_target(location, shape, size, area)
        return shape, outcome if area else EMPTY


def _compute_shape_area(shape: Shape, size: Size) -> int:
    return masks.compute_area(masks.draw([Target(shape)], size))


def _enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned box around a rotated one, which CVAT stores as a box and an angle."""
    if type(degrees) not in (int, float) or not abs(degrees) <= 360:
        raise InputError(f"`rotation` must be an angle in degrees, not {degrees!r:.40}")
    x, y, width, height = box.to_bbox()
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    new_width = width * cos + height * sin
    new_height = width * sin + height * cos
    bbox = [x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height]
    return parse_box([round(value, 2) for value in bbox])
