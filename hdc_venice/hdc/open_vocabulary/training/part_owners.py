"""The annotated objects whose parts are labelled (*owners*), and the parts of each category."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdc_venice.data import Target, masks
from hdc_venice.data.coco import Instance, Instances
from hdc_venice.data.images import read_image
from hdc_venice.utils.files import open_atomic

MIN_OWNER_FRACTION = 0.04  # An owner covers at least this fraction of its image.
# An owner has at least this fraction of the area of all objects with parts in its image, because
# the parts of the others stay unlabelled.
MIN_OWNER_DOMINANCE = 0.8
MAX_OWNERS_BY_CATEGORY = {"person": 40, "bird": 15}
DEFAULT_MAX_OWNERS = 10
CROP_MARGIN = 0.08  # The margin of an owner's crop, as a fraction of the longer side of its box.


class PartScheme(NamedTuple):
    """A partition of the objects of similar categories into regions."""

    categories: tuple[str, ...]
    area_fractions: dict[str, float]  # The approximate mean fraction of each region.
    # The regions of each part that is more than one region.
    unions: dict[str, tuple[str, ...]]
    unreliable_regions: tuple[str, ...]  # They take part in the partition, but give no label.

    @property
    def regions_by_part(self) -> dict[str, tuple[str, ...]]:
        regions = [x for x in self.area_fractions if x not in self.unreliable_regions]
        return {region: (region,) for region in regions} | self.unions


PART_SCHEMES = (
    PartScheme(
        ("person",),
        {
            "face": 0.09,
            "hair": 0.08,
            "hand": 0.05,
            "arm": 0.12,
            "leg": 0.17,
            "foot": 0.03,
            "torso": 0.44,
            "neck": 0.02,
        },
        {"head": ("face", "hair"), "arm": ("arm", "hand")},
        ("torso", "neck"),
    ),
    PartScheme(
        ("cat", "dog", "bear"),
        {
            "face": 0.17,
            "ear": 0.06,
            "nose": 0.02,
            "eye": 0.02,
            "tongue": 0.01,
            "paw": 0.06,
            "leg": 0.13,
            "tail": 0.04,
            "torso": 0.49,
        },
        {
            "face": ("face", "nose", "eye", "tongue"),
            "head": ("face", "nose", "eye", "tongue", "ear"),
            "leg": ("leg", "paw"),
        },
        ("torso", "tongue"),
    ),
    PartScheme(
        ("horse", "cow", "sheep", "zebra", "giraffe"),
        {
            "head": 0.11,
            "ear": 0.025,
            "neck": 0.14,
            "leg": 0.2,
            "tail": 0.025,
            "torso": 0.47,
            "mane": 0.03,
        },
        {"head": ("head", "ear")},
        ("torso", "mane", "neck"),
    ),
    PartScheme(
        ("elephant",),
        {"head": 0.17, "ear": 0.14, "trunk": 0.1, "tusk": 0.015, "leg": 0.22, "torso": 0.35},
        {},
        ("torso", "trunk", "head"),
    ),
    PartScheme(
        ("bird",),
        {"head": 0.12, "beak": 0.03, "wing": 0.35, "tail": 0.1, "leg": 0.05, "torso": 0.35},
        {"head": ("head", "beak")},
        ("torso",),
    ),
    PartScheme(
        ("airplane",),
        {"wing": 0.22, "tail": 0.18, "engine": 0.08, "wheel": 0.03, "fuselage": 0.49},
        {},
        ("fuselage",),
    ),
    PartScheme(
        ("car", "bus", "truck"),
        {
            "wheel": 0.07,
            "windshield": 0.12,
            "window": 0.14,
            "headlight": 0.03,
            "door": 0.15,
            "bumper": 0.1,
            "roof": 0.09,
            "body": 0.3,
        },
        {},
        ("windshield", "window", "door", "roof", "body"),
    ),
    PartScheme(
        ("bicycle", "motorcycle"),
        {
            "wheel": 0.33,
            "seat": 0.09,
            "handlebar": 0.08,
            "headlight": 0.04,
            "engine": 0.18,
            "body": 0.28,
        },
        {},
        ("seat", "headlight", "engine", "body"),
    ),
)
SCHEME_BY_CATEGORY = {name: scheme for scheme in PART_SCHEMES for name in scheme.categories}


class PartOwner(NamedTuple):
    image: str
    category: str
    mask: np.ndarray  # (H, W) bool
    box: tuple[int, int, int, int]  # The left, top, right and bottom of the crop around it.

    def write_crop(self, directory: Path) -> str:
        """Return the path of the crop's image file, which is written unless it exists."""
        path = directory / f"{Path(self.image).stem}.png"
        if not path.exists():
            with open_atomic(path) as file:
                read_image(self.image).crop(self.box).save(file, "PNG")
        return str(path)

    def crop_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the view of an (H, W) `mask` that lies in the crop."""
        left, top, right, bottom = self.box
        return mask[top:bottom, left:right]


def find_part_owners(instances_path: Path, image_directory: Path) -> list[PartOwner]:
    """Return at most one large object for each image of a COCO file, the largest images first."""
    instances = Instances(instances_path)
    objects_by_image = defaultdict(list)
    for instance in map(instances.instance, instances.annotations):
        if instance.category in SCHEME_BY_CATEGORY:
            objects_by_image[instance.image_id].append(instance)
    owners = []
    owner_counts: Counter[str] = Counter()
    for image_id in sorted(instances.images, key=lambda x: -np.prod(instances.photo(x).size)):
        file_name, size = instances.photo(image_id)
        owner = _find_dominant_owner(image_directory / file_name, size, objects_by_image[image_id])
        if owner is not None:
            owner_counts[owner.category] += 1
            max_owners = MAX_OWNERS_BY_CATEGORY.get(owner.category, DEFAULT_MAX_OWNERS)
            if owner_counts[owner.category] <= max_owners:
                owners.append(owner)
    return owners


def _find_dominant_owner(
    image_path: Path, size: tuple[int, int], objects: list[Instance]
) -> PartOwner | None:
    height, width = size
    rles = [masks.draw([Target(instance.shape)], size) for instance in objects]
    areas = [masks.compute_area(rle) for rle in rles]
    min_area = max(MIN_OWNER_FRACTION * height * width, MIN_OWNER_DOMINANCE * sum(areas))
    for instance, rle, area in zip(objects, rles, areas, strict=True):
        if area >= min_area and not instance.is_crowd:
            mask = masks.decode(rle)
            rows, columns = mask.nonzero()
            start = np.array([columns.min(), rows.min()])
            end = np.array([columns.max(), rows.max()]) + 1
            margin = round(CROP_MARGIN * (end - start).max())
            left, top = np.maximum(start - margin, 0).tolist()
            right, bottom = np.minimum(end + margin, (width, height)).tolist()
            return PartOwner(str(image_path), instance.category, mask, (left, top, right, bottom))
    return None
