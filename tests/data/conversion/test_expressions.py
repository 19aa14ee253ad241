"""Generated expressions against a reference interpreter that uses only their words and boxes."""

import math
import random
import re
from collections import Counter

from hdc_venice.data.coco import Instance
from hdc_venice.data.codecs.shapes import parse_box
from hdc_venice.data.conversion.expressions import generate_object_references

HEIGHT = 200
WIDTH = 300
PLURALS = {"cup": "cups", "person": "people", "box": "boxes", "berry": "berries", "dog": "dogs"}
NUMBER_WORDS = {"both": 2, "two": 2, "three": 3, "four": 4, "five": 5}


def get_center_x(box):
    x, _, width, _ = box
    return (x + width / 2) / WIDTH


def get_center_y(box):
    _, y, _, height = box
    return (y + height / 2) / HEIGHT


def get_area(box):
    _, _, width, height = box
    return width * height


# By the regular expression of each superlative, a sort key that puts the box that it means first.
SORT_KEYS = {
    "left": get_center_x,
    "right": lambda box: -get_center_x(box),
    "top|upper": get_center_y,
    "bottom|lower": lambda box: -get_center_y(box),
    "large|big": lambda box: -get_area(box),
    "small|little": get_area,
}


def sort_boxes(boxes, template):
    (sort_key,) = (key for pattern, key in SORT_KEYS.items() if re.search(pattern, template))
    return sorted(boxes, key=sort_key)


def interpret_expression(expression, scene):
    """Return the type of an expression, and the boxes that it refers to."""
    if " and " in expression:
        first, second = (
            interpret_expression(clause, scene)[1] for clause in expression.split(" and ")
        )
        return "pair", first + second
    names = [
        name for word in expression.split() for name in PLURALS if word in (name, PLURALS[name])
    ]
    boxes = scene[names[0]]
    template = re.sub(rf"\b{PLURALS[names[0]]}\b", "Xs", expression, count=1)
    template = re.sub(rf"\b{names[0]}\b", "X", template, count=1)
    if re.fullmatch(r"the X (nearest|closest) to the \w+", template):
        if not (boxes and scene[names[1]]):
            return "neighbor", []
        (anchor_box,) = scene[names[1]]
        center = get_center_x(anchor_box), get_center_y(anchor_box)
        return "neighbor", sorted(
            boxes, key=lambda x: math.dist((get_center_x(x), get_center_y(x)), center)
        )[:1]
    if match := re.fullmatch(r"the (second|third) X from the (\w+)", template):
        ordinal, direction = match.groups()
        index = {"second": 1, "third": 2}[ordinal]
        return "rank", sort_boxes(boxes, direction)[index : index + 1]
    if match := re.fullmatch(r"the two Xs on the (\w+)", template):
        assert len(boxes) > 2
        return "two", sort_boxes(boxes, match[1])[:2]
    if match := re.fullmatch(r"all Xs except the (\w+) one", template):
        return "exception", sort_boxes(boxes, match[1])[1:]
    if template == "the X in the middle":
        assert len(boxes) == 3
        return "middle", sort_boxes(boxes, "left")[1:2]
    if match := re.fullmatch(r"(?:the )?(both|two|three|four|five) Xs", template):
        assert len(boxes) in (0, NUMBER_WORDS[match[1]])
        return "number", boxes
    if re.fullmatch(r"every X|(all|all the|the) Xs", template):
        assert len(boxes) != 1
        return "all", boxes
    if template in ("X", "the X"):
        assert len(boxes) <= 1
        return "only", boxes
    if len(boxes) == 1:
        direction = re.fullmatch(r"the X on the (left|right)", template)[1]
        x, _, width, _ = boxes[0]
        assert not x < WIDTH / 2 < x + width
        return "side", boxes if (x < WIDTH / 2) == (direction == "left") else []
    return "superlative", sort_boxes(boxes, template)[:1]


def sample_box(rng):
    width = rng.randint(4, 70)
    height = rng.randint(4, 70)
    return [rng.randint(0, WIDTH - width), rng.randint(0, HEIGHT - height), width, height]


def test_generated_expressions_match_a_reference_interpreter():
    rng = random.Random(0)
    type_counts = Counter()
    for _ in range(400):
        scene = {
            name: [sample_box(rng) for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 3, 4, 6]))]
            for name in PLURALS
        }
        instances = [
            Instance(1, parse_box(box), name, "thing", False)
            for name, boxes in scene.items()
            for box in boxes
        ]
        supercategories = dict.fromkeys(PLURALS, "thing")
        for expression, targets in generate_object_references(
            instances, (HEIGHT, WIDTH), supercategories, rng
        ):
            expression_type, expected = interpret_expression(expression, scene)
            assert sorted(instance.shape.to_bbox() for instance in targets) == sorted(expected), (
                expression
            )
            type_counts[expression_type, bool(targets)] += 1
    types_with_no_target_cases = [
        "pair",
        "neighbor",
        "rank",
        "number",
        "all",
        "only",
        "side",
        "superlative",
    ]
    assert (
        min(
            type_counts[expression_type, True]
            for expression_type in [*types_with_no_target_cases, "two", "exception", "middle"]
        )
        >= 5
    )
    assert (
        min(type_counts[expression_type, False] for expression_type in types_with_no_target_cases)
        >= 5
    )
