"""Reading and validating annotation files in COCO's instance segmentation format."""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from hdc_venice.data.codecs.shapes import parse_box, parse_segmentation
from hdc_venice.data.fields import JsonObject, get_field
from hdc_venice.data.record import Polygons, Rle, Size, check_expression
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, read_json

# In the order of their first appearance among COCO's categories.
SUPERCATEGORIES = (
    "person", "vehicle", "outdoor", "animal", "accessory", "sports",
    "kitchen", "food", "furniture", "electronic", "appliance", "indoor",
)  # fmt: skip
# The `info.description` of a file that the command `data to-coco` writes.
PREDICTIONS_DESCRIPTION = "Model-labelled by hdc_venice"
MIN_COCO_CROWD_ID = 900_000_000_000  # COCO's own crowd annotations have ids such as 900100000149.
Id = int | str


class ImageInfo(NamedTuple):
    file_name: str
    size: Size


class CategoryNames(NamedTuple):
    name: str
    supercategory: str


class Instance(NamedTuple):
    image_id: Id
    shape: Polygons | Rle
    category: str
    supercategory: str
    is_crowd: bool


class Instances:
    """A COCO instance file, indexed by id.

    An entry is validated only when it is read, so that an error names the record that uses it.

    Attributes:
        images, annotations, categories: the entries of each section of the file, by id.
        duplicate_ids: for each section, the ids of the entries that repeat an earlier one.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.duplicate_ids: dict[str, list[Id]] = defaultdict(list)
        content = read_json(path)
        self.images = self._index_section(content, "images")
        self.annotations = self._index_section(content, "annotations")
        self.categories = self._index_section(content, "categories")
        info = content.get("info")
        self._info = info if isinstance(info, dict) else {}

    @property
    def is_label_studio_export(self) -> bool:
        return self._info.get("contributor") == "Label Studio"

    @functools.cached_property
    def is_from_predictions(self) -> bool:
        """Whether `data to-coco` wrote the file, so that only queried objects are annotated."""
        has_expressions = any(
            {"expressions", "score"} <= entry.keys() for entry in self.annotations.values()
        )
        return has_expressions or self._info.get("description") == PREDICTIONS_DESCRIPTION

    @functools.cached_property
    def is_from_coco_dataset(self) -> bool:
        """Whether the annotations are those of the COCO dataset itself, or a subset of them."""
        urls = [self._info.get("url"), *(entry.get("coco_url") for entry in self.images.values())]
        if any(re.search(r"(cocodataset|mscoco)\.org", str(url)) for url in urls):
            return True
        return any(
            isinstance(key, int) and key >= MIN_COCO_CROWD_ID and entry.get("iscrowd")
            for key, entry in self.annotations.items()
        )

    @functools.cached_property
    def is_partly_labeled(self) -> bool:
        """Whether, as in LVIS, each image is annotated for only some of the categories."""
        lvis_keys = {"neg_category_ids", "not_exhaustive_category_ids"}
        return any(not lvis_keys.isdisjoint(entry) for entry in self.images.values())

    def photo(self, image_id: Id) -> ImageInfo:
        """Validate and return an entry of `images`."""
        with prefix_errors(f"image {image_id} of {self.path}"):
            entry = _get_entry(self.images, image_id)
            size = get_field(entry, "height", int), get_field(entry, "width", int)
            if min(size) < 1:
                raise InputError(f"`height` and `width` must be positive, got {size}")
            # LVIS has no `file_name`. Its URLs end in "<split>/<file name>".
            if entry.get("file_name") is None and "coco_url" in entry:
                url_segments = get_field(entry, "coco_url", str).split("/")
                return ImageInfo("/".join(url_segments[-2:]), size)
            return ImageInfo(get_field(entry, "file_name", str), size)

    def instance(self, annotation_id: Id) -> Instance:
        """Validate and return an annotation. Without a `segmentation`, its shape is its box."""
        with prefix_errors(f"annotation {annotation_id} of {self.path}"):
            entry = _get_entry(self.annotations, annotation_id)
            category = self.get_category_names(get_field(entry, "category_id", int, str))
            image_id = get_field(entry, "image_id", int, str)
            segmentation = entry.get("segmentation")
            shape = (
                parse_segmentation(segmentation) if segmentation else parse_box(entry.get("bbox"))
            )
            is_crowd = bool(get_field(entry, "iscrowd", int, bool, default=0))
            return Instance(image_id, shape, category.name, category.supercategory, is_crowd)

    def get_expressions(self, annotation_id: Id) -> list[str]:
        """Return the expressions for which a model predicted an annotation."""
        with prefix_errors(f"annotation {annotation_id} of {self.path}"):
            entry = self.annotations[annotation_id]
            expressions = get_field(entry, "expressions", list, default=())
            return [text for text in map(check_expression, expressions) if text.strip()]

    def get_listed_categories(self, image_id: Id, key: str) -> dict[str, str]:
        """Map the name of each category in an image's id list `key` to its supercategory."""
        with prefix_errors(f"`{key}` of image {image_id} of {self.path}"):
            category_ids = get_field(self.images[image_id], key, list, default=())
            return dict(map(self.get_category_names, category_ids))

    def get_image_categories(self, image_id: Id) -> tuple[str, ...]:
        """Return the sorted categories and supercategories of all annotations of an image."""
        entries = (self.categories.get(key, {}) for key in self._category_ids_by_image[image_id])
        names = (entry.get(key) for entry in entries for key in ("name", "supercategory"))
        return tuple(sorted({name for name in names if isinstance(name, str)}))

    def get_category_names(self, category_id: object) -> CategoryNames:
        with prefix_errors(f"category {category_id!r:.40}"):
            entry = _get_entry(self.categories, category_id)
            name = get_field(entry, "name", str)
            return CategoryNames(name, get_field(entry, "supercategory", str, default=name))

    @functools.cached_property
    def _category_ids_by_image(self) -> dict[Id, set[Id]]:
        category_ids = defaultdict(set)
        for entry in self.annotations.values():
            image_id = entry.get("image_id")
            category_id = entry.get("category_id")
            if isinstance(image_id, Id) and isinstance(category_id, Id):
                category_ids[image_id].add(category_id)
        return category_ids

    def _index_section(self, content: object, section: str) -> dict[Id, JsonObject]:
        entries: dict[Id, JsonObject] = {}
        with prefix_errors(f"{self.path}, {section}"):
            for entry in get_field(content, section, list):
                entry_id = get_field(entry, "id", int, str)
                if entry_id in entries:
                    self.duplicate_ids[section].append(entry_id)
                # Merged files contain identical entries, which are harmless.
                if entries.setdefault(entry_id, entry) != entry:
                    raise InputError(f"two different entries have the id {entry['id']}")
        return entries


def _get_entry(entries: dict[Id, JsonObject], entry_id: object) -> JsonObject:
    if isinstance(entry_id, float) and entry_id.is_integer():
        entry_id = int(entry_id)
    if not isinstance(entry_id, Id) or entry_id not in entries:
        raise InputError("there is no such entry")
    return entries[entry_id]
