"""`data from-coco`, which generates referring expressions from a COCO instance file.

An outcome is the command's reason for keeping or dropping an annotation. A category is uncertain in
an image where one of its annotations is a crowd, is ignored or is empty.
"""

import json

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import load_dataset, masks
from hdc_venice.data.conversion import annotations as outcomes
from tests import support
from tests.data.benchmark_files import make_square

CATEGORY_NAMES = ["things", "cup", "teddy_bear", "bear", "person", "fork"]
CUP, TEDDY, BEAR, PERSON, FORK = range(1, 6)


@pytest.fixture
def run_from_coco(tmp_path, cli):
    """A function that runs `from-coco`, and returns its result and the written records.

    Each annotation is a tuple of an image id, a category id and the other COCO fields.
    """

    def run_command(annotations, images=({"file_name": "image.png"},) * 3, options=(), info=None):
        content = {
            "info": info,
            "images": [
                {"id": index, "height": 100, "width": 100} | image
                for index, image in enumerate(images, 1)
            ],
            "categories": [
                {"id": index, "name": name} for index, name in enumerate(CATEGORY_NAMES)
            ],
            "annotations": [
                {"id": index, "image_id": image, "category_id": category_id} | fields
                for index, (image, category_id, fields) in enumerate(annotations)
            ],
        }
        (tmp_path / "coco.json").write_text(json.dumps(content))
        Image.new("RGB", (100, 100)).save(tmp_path / "image.png")
        output_path = tmp_path / "out" / "dataset.jsonl"
        result = cli("data", "from-coco", tmp_path / "coco.json", tmp_path, output_path, *options)
        return result, list(load_dataset(output_path)) if output_path.exists() else []

    return run_command


def make_polygon_annotation(x, y, size, **extra_fields):
    return {"segmentation": [make_square(x, y, size)], "bbox": [x, y, size, size]} | extra_fields


def make_rle_crowd(x, y, size, **extra_fields):
    mask = np.zeros((100, 100), bool)
    mask[y : y + size, x : x + size] = True
    return {"segmentation": masks.encode(mask), "iscrowd": 1} | extra_fields


def get_areas_by_expression(records, image=1):
    return {
        record.expression: masks.compute_area(masks.draw(record.targets, record.size))
        for record in records
        if record.id.startswith(f"{image}:")
    }


def get_outcomes(result):
    """Map each outcome to its annotation ids, or to its count if no ids are listed."""
    summary = result.json()
    assert summary["annotations"] == sum(entry["count"] for entry in summary["outcomes"])
    return {entry["outcome"]: entry.get("ids", entry["count"]) for entry in summary["outcomes"]}


def test_from_coco_skips_uncertain_categories(run_from_coco):
    annotations = [
        (1, CUP, {"bbox": [0, 0, 10, 10]}),
        (1, CUP, {"bbox": [60, 2, 30, 10]}),
        (1, TEDDY, {"bbox": [40, 40, 5, 5]}),
        (1, PERSON, {"bbox": [0, 50, 9, 9]}),
        (1, PERSON, {"bbox": [20, 50, 30, 30], "iscrowd": True}),
        (2, BEAR, {"bbox": [0, 0, 5, 5]}),
        (2, FORK, {"bbox": [9, 9, 5, 5]}),
    ]
    result, records = run_from_coco(annotations)
    assert "1 images have no annotation" in result.err
    actual = get_areas_by_expression(records)
    expected = {
        "the leftmost cup": 100,
        "the rightmost cup": 300,
        "the largest cup": 300,
        "the smallest cup": 100,
        "every cup": 400,
        "the teddy bear": 25,
    }
    assert expected.items() <= actual.items()
    assert {area for expression, area in actual.items() if "fork" in expression} == {0}
    for excluded_name in ("person", "people", "bear", "things"):
        assert excluded_name not in " ".join(actual).replace("teddy bear", "")
    assert get_outcomes(result) == {
        outcomes.BOX: [0, 1, 2, 5, 6],
        outcomes.UNCERTAIN: [3],
        outcomes.CROWD: [4],
    }


def test_from_coco_rejects_an_existing_output(run_from_coco):
    annotations = [(1, CUP, {"bbox": [0, 0, 10, 10]})]
    run_from_coco(annotations)
    result, _ = run_from_coco(annotations)
    assert result.is_input_error("already exists")


def test_from_coco_keeps_crowds_if_all_masks_are_crowds(run_from_coco):
    result, records = run_from_coco(
        [
            (1, CUP, make_rle_crowd(0, 0, 9)),
            (1, CUP, make_rle_crowd(50, 0, 5)),
            (2, FORK, make_rle_crowd(9, 9, 4)),
        ]
    )
    assert get_areas_by_expression(records)["every cup"] == 106
    assert get_areas_by_expression(records, 2)["the fork"] == 16
    assert get_outcomes(result) == {outcomes.CROWD_AS_MASK: [0, 1, 2]}


def test_from_coco_keeps_only_cvat_crowds_among_polygons(run_from_coco):
    cvat_mask = make_rle_crowd(50, 0, 5, attributes={"occluded": False})
    result, records = run_from_coco(
        [
            (1, CUP, make_polygon_annotation(0, 0, 9)),
            (1, CUP, cvat_mask),
            (1, FORK, make_rle_crowd(9, 9, 40)),
        ]
    )
    assert get_areas_by_expression(records)["every cup"] == 106
    assert get_outcomes(result) == {
        outcomes.MASK: 1,
        outcomes.CROWD_AS_MASK: [1],
        outcomes.CROWD: [2],
    }


def test_from_coco_falls_back_to_boxes(run_from_coco):
    circle = {"segmentation": [[70, 40, 85, 40]], "bbox": [55, 25, 30, 30]}
    rotated = {"segmentation": [], "bbox": [10, 70, 20, 10], "attributes": {"rotation": 90}}
    result, records = run_from_coco(
        [(1, CUP, make_polygon_annotation(0, 0, 9)), (1, CUP, circle), (1, FORK, rotated)]
    )
    actual = {record.expression: record.targets for record in records}
    assert [target.is_box for target in actual["every cup"]] == [False, True]
    assert get_areas_by_expression(records)["every cup"] == 981
    assert actual["the fork"][0].shape.to_bbox() == [15, 65, 10, 20]
    assert get_outcomes(result) == {
        outcomes.MASK: 1,
        outcomes.REPLACED: [1],
        outcomes.BOX: [2],
    }


def test_from_coco_reports_repeated_ignored_and_empty_annotations(run_from_coco):
    cup = 1, CUP, make_polygon_annotation(0, 0, 9)
    result, records = run_from_coco(
        [
            cup,
            cup,
            (1, CUP, make_polygon_annotation(0, 0, 9, id=0)),
            (1, FORK, make_polygon_annotation(20, 20, 9, ignore=1)),
            (1, PERSON, {"segmentation": [[5, 5]]}),
        ]
    )
    assert {len(record.targets) for record in records} == {0, 1}
    assert get_areas_by_expression(records)["the cup"] == 81
    assert not any(
        word in " ".join(get_areas_by_expression(records)) for word in ("fork", "person")
    )
    assert get_outcomes(result) == {
        outcomes.MASK: 1,
        outcomes.REPEATED: [1, 0],
        outcomes.IGNORED: [3],
        outcomes.EMPTY: [4],
    }


def test_from_coco_uses_lvis_category_lists_for_negatives(run_from_coco):
    url = {"coco_url": "http://images.cocodataset.org/val2017/image.png"}
    images = [
        url | {"neg_category_ids": [BEAR], "not_exhaustive_category_ids": [PERSON]},
        url | {"neg_category_ids": [], "not_exhaustive_category_ids": []},
        url | {"neg_category_ids": [float(CUP)], "not_exhaustive_category_ids": []},
    ]
    shape = make_polygon_annotation(0, 0, 9)
    result, records = run_from_coco([(1, CUP, shape), (1, PERSON, shape), (2, FORK, shape)], images)
    for image, expected in enumerate([{"cup", "bear"}, {"fork"}, {"cup"}], 1):
        text = " ".join(get_areas_by_expression(records, image)).replace("people", "person")
        assert {name for name in CATEGORY_NAMES if name in text} == expected
    assert {record.image_categories for record in records} == {None}
    assert get_outcomes(result) == {outcomes.MASK: 2, outcomes.NOT_EXHAUSTIVE: [1]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bbox": [0.1, 0.1, 0.3, 0.3]}, "fractions of the image"),
        (make_polygon_annotation(0.1, 0.1, 0.5, bbox=[10, 10, 50, 50]), "fractions of the image"),
        (make_polygon_annotation(80, 80, 200), "far outside"),
        ({"bbox": [5, 5, 9, 9], "iscrowd": 1}, "is a crowd"),
    ],
)
def test_from_coco_rejects_unusable_annotations(run_from_coco, fields, cause):
    result, records = run_from_coco([(1, CUP, fields)])
    assert result.is_input_error("nnotation 0", cause)
    assert not records


@pytest.mark.parametrize(
    "boxes",
    [
        [{"bbox": [50, 40, 80, 65]}],
        [{"bbox": [10, 10, 95, 70]}, {"bbox": [5, 5, 20, 20]}, {"bbox": [20, 8, 30, 30]}],
        [{"bbox": [10, 10, 30, 40], "area": 600}],
    ],
)
def test_from_coco_rejects_boxes_given_as_corners(run_from_coco, boxes):
    result, _ = run_from_coco([(1, CUP, box) for box in boxes])
    assert result.is_input_error("annotation 0", "x1, y1, x2, y2", "x, y, width, height")


def test_from_coco_keeps_an_overhanging_box_that_cannot_be_corners(run_from_coco):
    _, records = run_from_coco([(1, CUP, {"bbox": [80, 40, 35, 10]})])
    assert get_areas_by_expression(records)["the cup"] == 200


def test_from_coco_names_the_cause_of_swapped_sizes(run_from_coco, tmp_path):
    exif = Image.Exif()
    # The EXIF orientation tag, with the value for a rotation by 90 degrees.
    exif[0x0112] = 6
    Image.new("RGB", (100, 80)).save(tmp_path / "rotated.jpg", exif=exif)
    result, _ = run_from_coco(
        [(1, CUP, make_polygon_annotation(0, 0, 9))], [{"file_name": "rotated.jpg", "height": 80}]
    )
    assert result.is_input_error("rotated.jpg", "Label Studio", "EXIF orientation", "export again")


def make_ambiguous_crowd(name):
    """Return an `iscrowd` annotation of 96 pixels, with the shape `name`.

    The library `supervision` exports a mask that is not one solid region in this way, although it
    is a single object.
    """
    mask = np.zeros((100, 100), bool)
    if name == "hole":
        mask[50:60, 50:60] = True
        mask[54:56, 54:56] = False
    elif name == "components":
        mask[50:56, 50:58] = mask[70:76, 50:58] = True
    else:
        mask[50, :96] = True
    return {"segmentation": masks.encode(mask), "iscrowd": 1}


@pytest.mark.parametrize("name", ["hole", "components", "line"])
def test_from_coco_ambiguous_crowds_need_a_flag(run_from_coco, name):
    annotations = [(1, CUP, make_polygon_annotation(0, 0, 9)), (1, CUP, make_ambiguous_crowd(name))]
    result, _ = run_from_coco(annotations)
    assert result.is_input_error("annotation 1", "--crowds keep", "--crowds drop")
    _, records = run_from_coco(annotations, options=["--crowds", "keep"])
    assert get_areas_by_expression(records)["every cup"] == 81 + 96


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {"options": ["--crowds", "drop"]}),
        ({}, {"info": {"url": "http://cocodataset.org"}}),
        ({"id": 900100000149}, {}),
    ],
)
def test_from_coco_drops_real_crowds(run_from_coco, fields, arguments):
    annotations = [
        (1, FORK, make_polygon_annotation(0, 0, 9)),
        (1, CUP, make_ambiguous_crowd("hole") | fields),
    ]
    result, _ = run_from_coco(annotations, **arguments)
    assert get_outcomes(result) == {outcomes.MASK: 1, outcomes.CROWD: [fields.get("id", 1)]}


LABEL_STUDIO = {"contributor": "Label Studio"}
RECTANGLE = 1, CUP, {"segmentation": [], "bbox": [10, 10, 50, 50]}


def list_target_areas(records):
    """The areas of the objects in the record that has the most targets."""
    targets = max((record.targets for record in records), key=len)
    return sorted(masks.compute_area(masks.draw([target], (100, 100))) for target in targets)


@pytest.mark.parametrize(
    ("polygons", "expected"),
    [
        ([(10, 10, 50)], [2500]),
        ([(10, 10, 48)], [2304]),
        ([(10, 10, 20), (50, 50, 10)], [500]),
        ([(70, 70, 10)], [100, 2500]),
    ],
)
def test_from_coco_matches_rectangles_to_their_polygons(run_from_coco, polygons, expected):
    _, records = run_from_coco(
        [RECTANGLE, *((1, CUP, make_polygon_annotation(*square)) for square in polygons)]
    )
    assert list_target_areas(records) == expected


@pytest.mark.parametrize(
    ("mode", "expected"), [("drop", [100, 400]), ("merge", [500]), ("keep", [100, 400, 2500])]
)
def test_from_coco_ambiguous_rectangle_needs_a_flag(run_from_coco, mode, expected):
    annotations = [
        RECTANGLE,
        (1, CUP, make_polygon_annotation(12, 12, 20)),
        (1, CUP, make_polygon_annotation(45, 45, 10)),
    ]
    result, _ = run_from_coco(annotations, info=LABEL_STUDIO)
    assert result.is_input_error("annotation 0", f"--boxes {mode}")
    _, records = run_from_coco(annotations, info=LABEL_STUDIO, options=["--boxes", mode])
    assert list_target_areas(records) == expected


def test_from_coco_rejects_the_rectangle_of_a_relabeled_polygon(run_from_coco):
    result, _ = run_from_coco(
        [RECTANGLE, (1, FORK, make_polygon_annotation(10, 10, 50))], info=LABEL_STUDIO
    )
    assert result.is_input_error("annotation 0", "--boxes drop")


def test_from_coco_output_of_real_instances_is_trainable(tmp_path, cli, tiny_overrides):
    directory = support.get_sample_directory("coco_sample")
    output_path = tmp_path / "dataset.jsonl"
    counts = cli(
        "data", "from-coco", directory / "instances.json", directory / "images", output_path
    ).json()
    assert counts["images"] == 140
    assert min(counts["no_target"], counts["multi_target"]) > 100
    support.train_model(
        tmp_path / "run", tiny_overrides, "DATASETS.TRAIN", str(output_path), "DATASETS.TEST", ()
    )
    weights = support.read_weights(tmp_path / "run/model_final.pth")
    assert len(weights["network.counting.count.2.bias"]) > 70
