"""Generating unambiguous expressions, with and without targets, from an image's instances.

A negative is an expression without a target. A hard negative resembles a true expression, such as
"the cup on the left" where the only cup is on the right.

The order of the draws from `rng` determines the generated datasets.
"""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco

from hdc_venice.data import masks
from hdc_venice.data.categories import PresentCategories, normalize_category_name, split_at_spaces
from hdc_venice.data.coco import Instance
from hdc_venice.data.record import Size, Target

# An object is "the leftmost" only if its center is ahead of the next one's by this fraction of the
# image's size. Ranks and "nearest to" need the same margin.
MIN_DISTANCE_MARGIN = 0.1
MIN_AREA_RATIO = 2.0  # Between "the largest" or "the smallest" object and the next one.
# As a fraction of the image's area. Superlatives, ranks and "nearest to" skip smaller objects.
MIN_VISIBLE_AREA = 0.0005
# An object is "on the left" if its whole box is left of MAX_LEFT_X, and "on the right" if it is
# right of MIN_RIGHT_X. Both are fractions of the image's width.
MAX_LEFT_X = 0.45
MIN_RIGHT_X = 0.55
MAX_VARIED_EXPRESSIONS = 6  # Per image, from `_generate_varied_references`.
MAX_HARD_NEGATIVES = 2  # Per image.
SUPERLATIVE_TEMPLATES = {
    "leftmost": ("the {} on the left", "left {}", "the {} on the far left"),
    "rightmost": ("the {} on the right", "right {}", "the {} on the far right"),
    "topmost": ("the {} at the top", "top {}", "the upper {}"),
    "bottommost": ("the {} at the bottom", "bottom {}", "the lower {}"),
    "largest": ("the big {}", "biggest {}"),
    "smallest": ("the small {}", "the little {}"),
}
PROXIMITY_PHRASES = ("nearest to", "closest to")
OPPOSITE_DIRECTIONS = {"left": "right", "right": "left"}
NUMBER_WORDS = {2: "two", 3: "three", 4: "four", 5: "five"}
ORDINAL_WORDS = {2: "second", 3: "third"}
IRREGULAR_PLURALS = {"person": "people", "mouse": "mice", "knife": "knives", "sheep": "sheep"}


class Reference(NamedTuple):
    """An expression and the instances that it refers to."""

    expression: str
    instances: list[Instance]

    def to_targets(self) -> tuple[Target, ...]:
        return tuple(Target(instance.shape, instance.category) for instance in self.instances)


class CategoryGroup(NamedTuple):
    """All N instances of one category in an image, left to right, in fractions of the image."""

    name: str
    instances: list[Instance]
    top_left: np.ndarray  # (N, 2) x and y of each bounding box's top left corner
    bottom_right: np.ndarray  # (N, 2)
    areas: np.ndarray  # (N,) each mask's area

    @property
    def centers(self) -> np.ndarray:
        return (self.top_left + self.bottom_right) / 2

    def refer_to_all(self) -> Reference:
        determiner = "the" if len(self.instances) == 1 else "every"
        return Reference(f"{determiner} {self.name}", self.instances)


def generate_object_references(
    instances: Sequence[Instance],
    size: Size,
    supercategories: Mapping[str, str],
    rng: random.Random,
) -> list[Reference]:
    """Generate references with distinct expressions for the instances of one image.

    Args:
        supercategories: maps each category that is annotated exhaustively to its supercategory.
            The no-target expressions name those that are not among `instances`.
    """
    groups = list(_group_by_category(instances, size))
    references = [
        Reference(f"the {superlative} {group.name}", [group.instances[index]])
        for group in groups
        for superlative, index in _find_superlatives(group)
    ]
    references += [group.refer_to_all() for group in groups]
    if len(groups) > 1:
        first, second = rng.sample(groups, 2)
        references.append(_join_references(first.refer_to_all(), second.refer_to_all()))
    varied_references = list(_generate_varied_references(groups, rng))
    absent_names = _sample_absent_names(instances, supercategories, rng)
    hard_negatives = list(_generate_hard_negatives(groups, absent_names, rng))
    references += _sample_at_most(varied_references, MAX_VARIED_EXPRESSIONS, rng)
    negatives = [_sample_absent_expression(name, rng) for name in absent_names]
    negatives += _sample_at_most(hard_negatives, MAX_HARD_NEGATIVES, rng)
    references += [Reference(expression, []) for expression in negatives]
    return list({reference.expression: reference for reference in references}.values())


def generate_region_references(
    regions: Sequence[Instance], categories: Iterable[str], rng: random.Random
) -> list[Reference]:
    """Generate references for semantic labels, which do not separate instances.

    Each expression therefore refers to all of a category.

    Args:
        categories: the names of the categories that are labeled exhaustively.
    """
    regions_by_name = _index_by_category(regions)
    absent_names = _sample_absent_names(regions, {name: name for name in categories}, rng)
    references = [
        Reference(f"{determiner} {name}", regions_by_name.get(name, []))
        for name in [*regions_by_name, *absent_names]
        for determiner in ("the", "every")
    ]
    if len(regions_by_name) > 1:
        names = rng.sample(list(regions_by_name), 2)
        first, second = (Reference(f"the {name}", regions_by_name[name]) for name in names)
        references.append(_join_references(first, second))
    return references


def refers_to_whole_category(expression: str, category: str) -> bool:
    """Whether an expression such as "every cup" or "the cup" includes all objects of `category`."""
    name = normalize_category_name(category)
    noun = f"{re.escape(name)}|{re.escape(_pluralize_name(name))}"
    pattern = rf"((every|each|all|all of|both) )?(the )?({noun})|all|everything"
    return bool(re.fullmatch(pattern, " ".join(expression.lower().strip(" .").split())))


def _index_by_category(instances: Iterable[Instance]) -> dict[str, list[Instance]]:
    instances_by_name = defaultdict(list)
    for instance in instances:
        instances_by_name[normalize_category_name(instance.category)].append(instance)
    return instances_by_name


def _group_by_category(instances: Sequence[Instance], size: Size) -> Iterator[CategoryGroup]:
    """Yield a group per category, except those with a crowd, whose instances are not known."""
    height, width = size
    for name, members in _index_by_category(instances).items():
        if any(instance.is_crowd for instance in members):
            continue
        rles = [masks.draw([Target(instance.shape)], size) for instance in members]
        boxes = coco.toBbox(rles) / (width, height, width, height)
        top_left, extents = np.hsplit(boxes, 2)
        bottom_right = top_left + extents
        areas = np.array([masks.compute_area(rle) for rle in rles]) / (height * width)
        order = np.argsort((top_left + extents / 2)[:, 0], kind="stable")
        sorted_members = [members[index] for index in order]
        yield CategoryGroup(
            name, sorted_members, top_left[order], bottom_right[order], areas[order]
        )


def _find_superlatives(group: CategoryGroup) -> Iterator[tuple[str, int]]:
    """Yield (superlative, instance index) for each superlative that is unambiguous.

    Two measures must select the same instance: the box's center and its edge for a position, or the
    mask's area and the box's area for a size.
    """
    if len(group.instances) < 2:
        return
    left, top = group.top_left.T
    right, bottom = group.bottom_right.T
    center_x, center_y = group.centers.T
    log_areas = np.log(group.areas)
    box_areas = (right - left) * (bottom - top)
    # The primary scores, their required margin, and the secondary scores.
    measures = {
        "leftmost": (-center_x, MIN_DISTANCE_MARGIN, -left),
        "rightmost": (center_x, MIN_DISTANCE_MARGIN, right),
        "topmost": (-center_y, MIN_DISTANCE_MARGIN, -top),
        "bottommost": (center_y, MIN_DISTANCE_MARGIN, bottom),
        "largest": (log_areas, np.log(MIN_AREA_RATIO), box_areas),
        "smallest": (-log_areas, np.log(MIN_AREA_RATIO), -box_areas),
    }
    for superlative, (scores, margin, secondary_scores) in measures.items():
        index = _argmax_with_margin(scores, margin)
        if index is None or group.areas[index] < MIN_VISIBLE_AREA:
            continue
        if index == _argmax_with_margin(secondary_scores, 0):
            yield superlative, index


def _argmax_with_margin(scores: np.ndarray, margin: float) -> int | None:
    """Return the index of the maximum if it exceeds every other score by more than `margin`."""
    second, first = np.argsort(scores)[-2:]
    return int(first) if scores[first] - scores[second] > margin else None


def _generate_varied_references(
    groups: Sequence[CategoryGroup], rng: random.Random
) -> Iterator[Reference]:
    """Yield paraphrases, and references by rank, count, exception, proximity and conjunction."""
    single_references: list[Reference] = []
    for group in groups:
        instances = group.instances
        superlatives = list(_find_superlatives(group))
        for superlative, index in superlatives:
            template = rng.choice(SUPERLATIVE_TEMPLATES[superlative])
            single_references.append(Reference(template.format(group.name), [instances[index]]))
        if len(instances) == 1:
            expressions = [group.name]
            if direction := _find_direction(group):
                expressions.append(f"the {group.name} on the {direction}")
            single_references.append(Reference(rng.choice(expressions), instances))
        else:
            yield Reference(_sample_plural_expression(group.name, len(instances), rng), instances)
        if len(instances) > 2:
            yield from _generate_rank_references(group)
            for superlative, index in _sample_at_most(superlatives, 1, rng):
                expression = f"all {_pluralize_name(group.name)} except the {superlative} one"
                yield Reference(expression, instances[:index] + instances[index + 1 :])
    yield from single_references
    for group, anchor in itertools.permutations(groups, 2):
        if len(group.instances) > 1 and len(anchor.instances) == 1:
            nearest_index = _find_nearest_instance(group, anchor)
            if nearest_index is not None:
                expression = _sample_proximity_expression(group.name, anchor.name, rng)
                yield Reference(expression, [group.instances[nearest_index]])
    shuffled = rng.sample(single_references, len(single_references))
    for first, second in zip(shuffled, single_references[::2], strict=False):
        if first.instances != second.instances:
            yield _join_references(first, second)


def _generate_rank_references(group: CategoryGroup) -> Iterator[Reference]:
    """Yield references by horizontal rank, for a group of at least three instances."""
    # Whether each instance's center is clearly left of the next one's.
    is_separated = np.diff(group.centers[:, 0]) > MIN_DISTANCE_MARGIN
    for direction, step in (("left", 1), ("right", -1)):
        instances = group.instances[::step]
        is_first_separated, is_second_separated = is_separated[::step][:2]
        if is_second_separated and group.areas[::step][:2].min() >= MIN_VISIBLE_AREA:
            plural = _pluralize_name(group.name)
            yield Reference(f"the two {plural} on the {direction}", instances[:2])
            if is_first_separated:
                yield Reference(f"the second {group.name} from the {direction}", [instances[1]])
    if len(group.instances) == 3 and is_separated.all() and group.areas.min() >= MIN_VISIBLE_AREA:
        yield Reference(f"the {group.name} in the middle", [group.instances[1]])


def _find_nearest_instance(group: CategoryGroup, anchor: CategoryGroup) -> int | None:
    """Return the index of the instance nearest to `anchor`'s only one, by center and by box."""
    center_distances = np.hypot(*(group.centers - anchor.centers).T)
    index = _argmax_with_margin(-center_distances, MIN_DISTANCE_MARGIN)
    if index is None or min(group.areas[index], *anchor.areas) < MIN_VISIBLE_AREA:
        return None
    gaps = np.maximum(group.top_left - anchor.bottom_right, anchor.top_left - group.bottom_right)
    box_distances = np.hypot(*gaps.clip(0).T)
    return index if index == _argmax_with_margin(-box_distances, 0) else None


def _find_direction(group: CategoryGroup) -> str | None:
    """Return "left" or "right" if the group's only instance is entirely in that half."""
    if group.bottom_right[0, 0] < MAX_LEFT_X:
        return "left"
    if group.top_left[0, 0] > MIN_RIGHT_X:
        return "right"
    return None


def _generate_hard_negatives(
    groups: Sequence[CategoryGroup], absent_names: Sequence[str], rng: random.Random
) -> Iterator[str]:
    """Yield no-target expressions that name a present category, or several absent ones."""
    for group in groups:
        count = len(group.instances)
        if count == 1 and (direction := _find_direction(group)):
            yield f"the {group.name} on the {OPPOSITE_DIRECTIONS[direction]}"
        if count + 1 in ORDINAL_WORDS:
            direction = rng.choice(["left", "right"])
            yield f"the {ORDINAL_WORDS[count + 1]} {group.name} from the {direction}"
        if absent_names:
            name, anchor_name = rng.sample([group.name, rng.choice(absent_names)], 2)
            yield _sample_proximity_expression(name, anchor_name, rng)
    if len(absent_names) > 1:
        yield " and ".join(_sample_absent_expression(name, rng) for name in absent_names)


def _sample_absent_names(
    instances: Sequence[Instance], supercategories: Mapping[str, str], rng: random.Random
) -> list[str]:
    """Draw one absent category that shares a supercategory with a present one, and any other."""
    present = PresentCategories((instance.category for instance in instances), split_at_spaces)
    absent = [name for name in sorted(supercategories) if present.is_absent(name)]
    present_supercategories = {instance.supercategory for instance in instances}
    related = [name for name in absent if supercategories[name] in present_supercategories]
    names = [rng.choice(candidates) for candidates in (related, absent) if candidates]
    return list(dict.fromkeys(map(normalize_category_name, names)))


def _sample_absent_expression(name: str, rng: random.Random) -> str:
    """Use the templates of present categories, so that the wording does not reveal a negative."""
    superlative = rng.choice(list(SUPERLATIVE_TEMPLATES))
    expressions = [
        f"the {name}",
        f"every {name}",
        f"the {superlative} {name}",
        rng.choice(SUPERLATIVE_TEMPLATES[superlative]).format(name),
        _sample_plural_expression(name, rng.randint(2, 4), rng),
    ]
    return rng.choice(expressions)


def _sample_plural_expression(name: str, count: int, rng: random.Random) -> str:
    determiners = ["all", "all the", "the"]
    if count in NUMBER_WORDS:
        determiners += [f"the {NUMBER_WORDS[count]}", "both" if count == 2 else NUMBER_WORDS[count]]
    return f"{rng.choice(determiners)} {_pluralize_name(name)}"


def _sample_proximity_expression(name: str, anchor_name: str, rng: random.Random) -> str:
    return f"the {name} {rng.choice(PROXIMITY_PHRASES)} the {anchor_name}"


def _sample_at_most[T](items: Sequence[T], count: int, rng: random.Random) -> list[T]:
    return rng.sample(items, min(len(items), count))


def _join_references(first: Reference, second: Reference) -> Reference:
    expression = f"{first.expression} and {second.expression}"
    return Reference(expression, first.instances + second.instances)


def _pluralize_name(name: str) -> str:
    if name in IRREGULAR_PLURALS:
        return IRREGULAR_PLURALS[name]
    if name.endswith(("ss", "us", "x", "ch", "sh")):
        return f"{name}es"
    if name.endswith("y") and name[-2:-1] not in "aeiou":
        return f"{name[:-1]}ies"
    return name if name.endswith("s") else f"{name}s"
