"""Synthetic scenes of colored shapes, with single-target, multi-target and no-target expressions.

The order of the draws from `rng` determines the generated datasets.
"""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import Record, Target

IMAGE_SIZE = 128
SUPERSAMPLING_FACTOR = 2  # For antialiasing.
COLORS = {
    "red": (220, 50, 50),
    "green": (50, 180, 70),
    "blue": (60, 90, 230),
    "yellow": (235, 215, 60),
    "purple": (165, 70, 200),
    "white": (235, 235, 235),
}
COLORS_PER_SCENE = 3
COLOR_JITTER = 15  # The maximum random offset of each RGB channel of a shape.
BACKGROUND_LEVEL_RANGE = (10, 60)  # Each RGB channel of the background is drawn from this range.
VERTEX_COUNTS = {"circle": 24, "square": 4, "triangle": 3}
RADIUS_RANGES = {"small": (12, 14), "large": (21, 25)}
POLYGON_RADIUS_FACTOR = 1.2  # Squares and triangles are enlarged, to look as large as circles.
# The axis (0 for x, 1 for y), and the sign of the offset from the image's center.
POSITIONS = {
    "on the left": (0, -1),
    "on the right": (0, 1),
    "at the top": (1, -1),
    "at the bottom": (1, 1),
}
ATTRIBUTE_VALUES = {
    "size": list(RADIUS_RANGES),
    "color": list(COLORS),
    "shape": list(VERTEX_COUNTS),
    "position": list(POSITIONS),
}
ATTRIBUTE_COUNT_CHOICES = (1, 2, 2, 3)  # An expression's number of attributes is drawn from these.
OBJECT_COUNT_RANGE = (3, 5)
# An object's center is this many pixels or more from the image's horizontal and vertical center
# lines, so that "left" and "top" are unambiguous.
MIN_CENTER_OFFSET = 10
# The minimum distance between two centers, as a multiple of the sum of the two radii.
MIN_DISTANCE_FACTOR = 1.15
MAX_PLACEMENT_ATTEMPTS = 200
MAX_QUERY_ATTEMPTS = 50
QUERIES_PER_TYPE = 2  # Expressions per scene for each of single-target, multi-target and no-target.


class _SceneObject(NamedTuple):
    size: str
    color: str
    shape: str
    center: tuple[float, float]
    radius: float

    def to_polygon(self) -> list[float]:
        """Return the outline's vertices as x1, y1, x2, y2, ..."""
        vertex_count = VERTEX_COUNTS[self.shape]
        radius = self.radius if self.shape == "circle" else self.radius * POLYGON_RADIUS_FACTOR
        center_x, center_y = self.center
        polygon = []
        for index in range(vertex_count):
            angle = math.pi * (0.5 + (2 * index + 1) / vertex_count)
            polygon.append(round(center_x + radius * math.cos(angle), 1))
            polygon.append(round(center_y + radius * math.sin(angle), 1))
        return polygon

    def is_at(self, position: str) -> bool:
        axis, sign = POSITIONS[position]
        return sign * (self.center[axis] - IMAGE_SIZE / 2) > 0


class _Query(NamedTuple):
    """The attributes that an expression requires. An empty field matches every object."""

    size: str = ""
    color: str = ""
    shape: str = ""
    position: str = ""

    def matches_object(self, scene_object: _SceneObject) -> bool:
        return (
            self.size in ("", scene_object.size)
            and self.color in ("", scene_object.color)
            and self.shape in ("", scene_object.shape)
            and (not self.position or scene_object.is_at(self.position))
        )

    def to_expression(self, is_plural: bool) -> str:
        noun = self.shape or "object"
        if is_plural:
            noun += "s"
        words = ["all" if is_plural else "the", self.size, self.color, noun, self.position]
        return " ".join(word for word in words if word)


class Scene(NamedTuple):
    """An image of shapes, and each shape's polygon as x1, y1, x2, y2, ..."""

    image: Image.Image
    polygons: list[list[float]]


def generate_scene(seed: int | str) -> Scene:
    """Return the `image` of a random scene of colored shapes, and the `polygons` of all shapes."""
    rng = random.Random(seed)
    objects = _sample_objects(rng)
    return Scene(_render_scene(objects, rng), [x.to_polygon() for x in objects])


def write_scenes(path: Path, *, num_scenes: int, seed: int) -> None:
    """Write a JSON Lines file, and its images in a directory of the same stem."""
    image_directory = path.with_suffix("").resolve()
    image_directory.mkdir(parents=True, exist_ok=True)

    def generate_records() -> Iterator[Record]:
        for scene_index in range(num_scenes):
            rng = random.Random(f"{seed} {scene_index}")
            objects = _sample_objects(rng)
            image_path = image_directory / f"{scene_index}.png"
            _render_scene(objects, rng).save(image_path, compress_level=1)
            categories = tuple(sorted({scene_object.shape for scene_object in objects}))
            for index, (expression, matches) in enumerate(_generate_expressions(objects, rng)):
                targets = tuple(Target([match.to_polygon()], match.shape) for match in matches)
                record_id = f"{scene_index}:{index}"
                yield Record(
                    record_id, str(image_path), expression, targets, image_categories=categories
                )

    write_jsonl(path, generate_records())


def _sample_objects(rng: random.Random) -> list[_SceneObject]:
    """Place objects by rejection sampling, so that they are apart."""
    objects: list[_SceneObject] = []
    palette = rng.sample(list(COLORS), COLORS_PER_SCENE)
    object_count = rng.randint(*OBJECT_COUNT_RANGE)
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        size = rng.choice(ATTRIBUTE_VALUES["size"])
        radius = rng.uniform(*RADIUS_RANGES[size])
        center = (_sample_coordinate(radius, rng), _sample_coordinate(radius, rng))
        is_apart = all(
            math.dist(center, other.center) > MIN_DISTANCE_FACTOR * (radius + other.radius)
            for other in objects
        )
        if is_apart:
            color = rng.choice(palette)
            shape = rng.choice(ATTRIBUTE_VALUES["shape"])
            objects.append(_SceneObject(size, color, shape, center, radius))
        if len(objects) == object_count:
            break
    return objects


def _sample_coordinate(radius: float, rng: random.Random) -> float:
    sign = rng.choice((-1, 1))
    return IMAGE_SIZE / 2 + sign * rng.uniform(MIN_CENTER_OFFSET, IMAGE_SIZE / 2 - radius)


def _render_scene(objects: list[_SceneObject], rng: random.Random) -> Image.Image:
    canvas_size = SUPERSAMPLING_FACTOR * IMAGE_SIZE
    background_color = tuple(rng.randint(*BACKGROUND_LEVEL_RANGE) for _ in range(3))
    image = Image.new("RGB", (canvas_size, canvas_size), background_color)
    for scene_object in objects:
        base_color = COLORS[scene_object.color]
        color = tuple(level + rng.randint(-COLOR_JITTER, COLOR_JITTER) for level in base_color)
        polygon = [SUPERSAMPLING_FACTOR * value - 0.5 for value in scene_object.to_polygon()]
        ImageDraw.Draw(image).polygon(polygon, color)
    return image.reduce(SUPERSAMPLING_FACTOR)


def _generate_expressions(
    objects: list[_SceneObject], rng: random.Random
) -> Iterator[tuple[str, list[_SceneObject]]]:
    """Yield up to `QUERIES_PER_TYPE` distinct expressions of each type, with their targets."""
    used_queries: set[_Query] = set()
    for min_targets, max_targets in [(1, 1), (2, len(objects)), (0, 0)]:
        for _ in range(QUERIES_PER_TYPE):
            for _ in range(MAX_QUERY_ATTEMPTS):
                query = _sample_query(objects, rng, is_negative=max_targets == 0)
                matches = list(filter(query.matches_object, objects))
                if min_targets <= len(matches) <= max_targets and query not in used_queries:
                    used_queries.add(query)
                    is_plural = len(matches) > 1 if matches else rng.random() < 0.5
                    yield query.to_expression(is_plural), matches
                    break


def _sample_query(objects: list[_SceneObject], rng: random.Random, *, is_negative: bool) -> _Query:
    """Take some attributes of a random object. With `is_negative`, resample one of them."""
    scene_object = rng.choice(objects)
    attributes = {
        "size": scene_object.size,
        "color": scene_object.color,
        "shape": scene_object.shape,
        "position": rng.choice(list(filter(scene_object.is_at, POSITIONS))),
    }
    selected_names = rng.sample(list(attributes), rng.choice(ATTRIBUTE_COUNT_CHOICES))
    if is_negative:
        attributes[selected_names[0]] = rng.choice(ATTRIBUTE_VALUES[selected_names[0]])
    return _Query(**{name: attributes[name] for name in selected_names})
