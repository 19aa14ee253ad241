"""`data to-coco`, which exports predictions as a COCO file, and importing that file again."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from hdc_venice.data import load_dataset, masks
from tests.support import read_lines, write_lines

RING_MASK, BOX_MASK = np.zeros((2, 128, 128), bool)
RING_MASK[10:50, 5:40] = True
RING_MASK[20:30, 15:25] = False
BOX_MASK[60:99, 70:120] = True


@pytest.fixture
def predictions_path(synthetic_directory, tmp_path):
    instances = [
        {"score": 0.9, "category": name, "mask": masks.encode(mask)}
        for name, mask in (("ring", RING_MASK), ("box", BOX_MASK))
    ]
    prediction = {
        "no_target": False,
        "mask": masks.encode(RING_MASK | BOX_MASK),
        "counts": {"a": 0.1, "box": 2},
    }
    lines = [
        prediction
        | {
            "image": str(synthetic_directory / "test/0.png"),
            "expression": "all",
            "instances": instances,
        },
        prediction | {"image": str(synthetic_directory / "test/0.png"), "expression": "again"},
        prediction | {"image": str(synthetic_directory / "train/0.png")},
        prediction | {"image": str(synthetic_directory / "train/1.png"), "no_target": True},
    ]
    return write_lines(tmp_path / "predictions.jsonl", lines)


def test_to_coco_writes_one_annotation_per_distinct_object(cli, predictions_path, tmp_path):
    output_path = tmp_path / "out.json"
    assert cli("data", "to-coco", predictions_path, output_path).json()["annotations"] == 4
    coco = COCO(output_path)
    file_names = [image["file_name"] for image in coco.imgs.values()]
    assert file_names == ["test/0.png", "train/0.png", "train/1.png"]
    categories = [coco.cats[entry["category_id"]]["name"] for entry in coco.anns.values()]
    assert categories == ["ring", "box", "box", "box"]
    ring = coco.anns[1]
    assert ring["bbox"] == [5, 10, 35, 40]
    assert ring["expressions"] == ["all", "again"]
    np.testing.assert_array_equal(coco.annToMask(ring), RING_MASK)


def test_to_coco_rejects_an_existing_output(cli, predictions_path, tmp_path):
    command = ("data", "to-coco", predictions_path, tmp_path / "out.json")
    assert cli(*command).status == 0
    assert cli(*command).is_input_error("already exists")


def test_to_coco_output_converts_to_a_dataset(cli, predictions_path, synthetic_directory, tmp_path):
    cli("data", "to-coco", predictions_path, tmp_path / "out.json")
    cli("data", "from-coco", tmp_path / "out.json", synthetic_directory, tmp_path / "again.jsonl")
    assert "the ring" in [record.expression for record in load_dataset(tmp_path / "again.jsonl")]


def test_to_coco_applies_category_and_rle_flags(cli, predictions_path, tmp_path):
    output_path = tmp_path / "out.json"
    result = cli("data", "to-coco", predictions_path, output_path, "--category", "x", "--rle")
    assert result.json()["categories"] == ["x"]
    coco = COCO(output_path)
    np.testing.assert_array_equal(coco.annToMask(coco.anns[2]), BOX_MASK)


def test_to_coco_finds_the_images_of_test_predictions(
    trained_run_directory, synthetic_directory, cli, tmp_path
):
    predictions_path = trained_run_directory / "inference/test/predictions.jsonl"
    assert cli("data", "to-coco", predictions_path, tmp_path / "a.json").json()["images"] == 4
    moved_path = write_lines(tmp_path / "moved.jsonl", read_lines(predictions_path.read_text()))
    assert cli("data", "to-coco", moved_path, tmp_path / "b.json").is_input_error(
        "line 1", "--dataset"
    )
    dataset_path = synthetic_directory / "test.jsonl"
    result = cli("data", "to-coco", moved_path, tmp_path / "b.json", "--dataset", dataset_path)
    assert result.status == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "there are no predictions"),
        ("[]", "line 1: expected an object"),
        ("{", "JSON"),
        ('{"image": "a.png", "mask": 5}', "line 1: `mask` must be an object"),
    ],
)
def test_to_coco_rejects_invalid_predictions(cli, tmp_path, text, cause):
    predictions_path = tmp_path / "wrong.jsonl"
    predictions_path.write_text(text)
    assert cli("data", "to-coco", predictions_path, tmp_path / "out.json").is_input_error(cause)


LEFT_CAT, RIGHT_CAT, DOG = np.zeros((3, 90, 120), bool)
LEFT_CAT[5:40, 5:50] = True
LEFT_CAT[10:35, 10:45] = False
LEFT_CAT[15:25, 20:30] = True  # A component inside the hole
RIGHT_CAT[10:30, 70:90] = RIGHT_CAT[35:45, 95:115] = True
DOG[60:80, 20:60] = True


@pytest.fixture
def export_predictions(cli, tmp_path):
    """Run `to-coco` on (image, expression, category, masks) tuples, and return the file."""

    def run_command(*predictions, has_instances=True):
        lines = []
        for image, expression, category, objects in predictions:
            Image.new("RGB", (120, 90)).save(tmp_path / image)
            instances = [{"category": category, "mask": masks.encode(mask)} for mask in objects]
            lines.append(
                {
                    "image": str(tmp_path / image),
                    "expression": expression,
                    "no_target": False,
                    "mask": masks.encode(np.any(objects, 0)),
                    "counts": {category: len(objects)},
                    "instances": instances if has_instances else [],
                }
            )
        output = tmp_path / "exported.json"
        assert cli("data", "to-coco", write_lines(tmp_path / "p.jsonl", lines), output).status == 0
        return output

    return run_command


@pytest.fixture
def import_records(cli, tmp_path):
    def run_command(path, *options):
        output = tmp_path / "out.jsonl"
        assert cli("data", "from-coco", path, tmp_path, output, *options).status == 0
        return {record.expression: record for record in load_dataset(output)}

    return run_command


def simulate_label_studio(path):
    """Rewrite a COCO file as an import into Label Studio and an export would.

    Each box and each polygon becomes its own annotation, and custom fields are lost.
    """
    content = json.loads(path.read_text())
    rectangles = []
    polygons = []
    for entry in content["annotations"]:
        shared_fields = {key: entry[key] for key in ("image_id", "category_id", "iscrowd")}
        rectangles.append(shared_fields | {"segmentation": [], "bbox": entry["bbox"]})
        polygons += [
            shared_fields | {"segmentation": [polygon]} for polygon in entry["segmentation"]
        ]
    annotations = [entry | {"id": index} for index, entry in enumerate(rectangles + polygons)]
    info = {"contributor": "Label Studio"}
    path.write_text(json.dumps(content | {"annotations": annotations, "info": info}))
    return path


def assert_objects(record, *expected):
    actual = [masks.decode(masks.draw([target], record.size)) for target in record.targets]
    np.testing.assert_array_equal(actual, expected)


CATS_AND_DOG = ("a.png", "every cat", "cat", [LEFT_CAT, RIGHT_CAT]), ("b.png", "dog", "dog", [DOG])


def test_to_coco_objects_survive_label_studio(export_predictions, import_records):
    records = import_records(simulate_label_studio(export_predictions(*CATS_AND_DOG)))
    assert_objects(records["every cat"], LEFT_CAT, RIGHT_CAT)
    assert_objects(records["the dog"], DOG)


@pytest.mark.parametrize("edit_file", [simulate_label_studio, lambda path: path])
def test_from_coco_claims_no_absence_from_predictions(
    export_predictions, import_records, edit_file
):
    records = import_records(edit_file(export_predictions(*CATS_AND_DOG)))
    assert {(bool(record.targets), record.image_categories) for record in records.values()} == {
        (True, None)
    }


def test_from_coco_exhaustive_flag_claims_absence(export_predictions, import_records):
    records = import_records(export_predictions(*CATS_AND_DOG), "--exhaustive")
    assert {record.image_categories for record in records.values() if not record.targets} == {
        ("cat",),
        ("dog",),
    }


def test_from_coco_does_not_generalize_a_restrictive_expression(export_predictions, import_records):
    records = import_records(export_predictions(("a.png", "the left cat", "cat", [LEFT_CAT])))
    assert list(records) == ["the left cat"]
    assert_objects(records["the left cat"], LEFT_CAT)


def test_to_coco_keeps_components_of_one_counted_object_together(export_predictions):
    path = export_predictions(("a.png", "the cat", "cat", [RIGHT_CAT]), has_instances=False)
    assert [entry["area"] for entry in COCO(path).anns.values()] == [RIGHT_CAT.sum()]


def test_to_coco_merges_two_predictions_of_one_object(export_predictions):
    shifted = np.roll(DOG, 5, axis=1)
    path = export_predictions(("a.png", "dog", "dog", [DOG]), ("a.png", "pet", "dog", [shifted]))
    assert [entry["expressions"] for entry in COCO(path).anns.values()] == [["dog", "pet"]]
