import json
import threading

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import load_dataset, masks, survey
from hdc_venice.data.formats.jsonl import write_jsonl
from tests.data.benchmark_files import make_square
from tests.support import write_lines

BOX = {"bbox": [0, 0, 3, 2]}
ENTRIES = [
    {
        "id": "a1",
        "image": "img/1.png",
        "expression": "both cups\u2028é",
        "targets": [
            {"segmentation": [make_square(10, 0, 4)], "category": "cup"},
            {"mask": "img/m.png", "category": "cup"},
        ],
    },
    {"image": "img/1.png", "expression": "nothing", "targets": [], "all_categories": ["cup "]},
    {
        "image": "img/1.png",
        "expression": "two",
        "targets": [BOX, {"segmentation": {"size": [10, 20], "counts": [195, 5]}}],
    },
]
PLAIN_TEXT = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)


@pytest.fixture
def dataset_path(tmp_path):
    (tmp_path / "img").mkdir()
    Image.new("RGB", (20, 10)).save(tmp_path / "img/1.png")
    Image.fromarray(np.eye(10, 20, dtype=np.uint8)).save(tmp_path / "img/m.png")
    Image.fromarray(np.eye(20, 10, dtype=np.uint8)).save(tmp_path / "img/transposed.png")
    return tmp_path / "dataset.jsonl"


def summarize_records(path):
    return [
        (
            record.id,
            record.expression,
            record.count_categories(),
            masks.compute_area(masks.draw(record.targets, (10, 20))),
        )
        for record in load_dataset(path)
    ]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TEXT,
        "\ufeff" + PLAIN_TEXT.replace("\n", "\r\n") + "\r\n",
        "\n" + PLAIN_TEXT.replace("\n", "\n \n"),
        PLAIN_TEXT.replace("img/", "img\\\\"),
    ],
)
def test_jsonl_round_trips_every_target_type_in_every_text_format(dataset_path, text, cli):
    dataset_path.write_bytes(text.encode())
    expected = [
        ("a1", "both cups\u2028é", {"cup": 2}, 26),
        (1, "nothing", {}, 0),
        (2, "two", {"object": 2}, 11),
    ]
    assert summarize_records(dataset_path) == expected
    counts = {"samples": 3, "images": 1, "no_target": 1, "multi_target": 2, "faults": 0}
    assert cli("data", "check", dataset_path).json() == counts | {"with_boxes": 1}
    copy_path = dataset_path.parent / "elsewhere" / "copy.jsonl"
    write_jsonl(copy_path, load_dataset(dataset_path))
    assert summarize_records(copy_path) == expected
    assert [record.image_categories for record in load_dataset(copy_path)] == [None, ("cup",), None]


def test_data_check_lists_every_error(dataset_path, cli):
    valid_entry = {"image": "img/1.png", "expression": "x", "targets": [BOX]}
    invalid_cases = [
        ({"image": "img/none.png"}, "No such file"),
        ({"expression": 5}, "`expression` must be a string"),
        ({"expression": "\ud800"}, "not valid Unicode"),
        ({"targets": None}, "`targets` must be a list"),
        ({"targets": [{"category": "cup"}]}, "target 1: it needs"),
        ({"targets": [BOX, {"bbox": [0, 0, -1, 1]}]}, "target 2: a bbox"),
        ({"targets": [{"mask": "img/transposed.png"}]}, "EXIF"),
        ({"targets": [{"segmentation": {"size": [2, 2], "counts": [4]}}]}, "the RLE is 2 wide"),
        ({"all_categories": "cup"}, "`all_categories` must be a list"),
        ({"all_categories": [{"name": "cup"}]}, "`all_categories` must list names"),
        ({"height": 11, "width": 20}, "11 high"),
        ({"expression": " \u200b"}, "empty of words"),
        ({"targets": [{"bbox": [0.1, 0.1, 0.3, 0.3]}]}, "fractions of the image"),
        ({"targets": [{"bbox": [0.2, 0.2, 0.8, 0.8]}]}, "fractions of the image"),
        ({"targets": [{"segmentation": [[0, 0, 1, 0, 1, 0.5]]}]}, "fractions of the image"),
        ({"targets": [BOX, {"bbox": [21, 2, 3, 3]}]}, "target 2: it spans x 21 to 24"),
        ({"targets": [{"segmentation": [make_square(5, 5, 90)]}]}, "far outside"),
        ({"targets": [{"mask": "img/m.png", "value": [1]}]}, "`value` must be"),
        ({"id": "0"}, "already belongs"),
    ]
    write_lines(dataset_path, [valid_entry, *(valid_entry | change for change, _ in invalid_cases)])
    dataset_path.write_text(dataset_path.read_text() + '{"image": \n' + "[" * 100_000)
    result = cli("data", "check", dataset_path)
    assert result.is_input_error("21 faults")
    for line_number, cause in enumerate(
        [*(cause for _, cause in invalid_cases), "not valid JSON", "nested"], 2
    ):
        assert any(
            f"line {line_number}" in message and cause in message
            for message in result.err.splitlines()
        )


def test_data_check_warns_about_an_empty_target(dataset_path, cli):
    write_lines(
        dataset_path,
        [{"image": "img/1.png", "expression": "x", "targets": [{"segmentation": [[1, 1, 5, 5]]}]}],
    )
    result = cli("data", "check", dataset_path)
    assert result.json()["no_target"] == 0
    assert "covers no pixel" in result.err


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n", "no samples"), (PLAIN_TEXT.encode("utf-16"), "UTF-8")]
)
def test_data_check_rejects_a_file_without_readable_samples(dataset_path, cli, content, cause):
    dataset_path.write_bytes(content)
    assert cli("data", "check", dataset_path).is_input_error("dataset.jsonl", cause)


def write_targets(dataset_path, targets):
    entry = {"image": "img/1.png", "expression": "x"}
    return write_lines(dataset_path, [entry | {"targets": [target]} for target in targets])


@pytest.mark.parametrize(
    ("suspicious_target", "cause"),
    [({"bbox": [4, 4, 0, 0]}, "covers no pixel"), ({"bbox": [10, 2, 15, 5]}, "well outside")],
)
def test_data_check_rejects_suspicious_targets_only_if_frequent(
    dataset_path, cli, suspicious_target, cause
):
    assert (
        cli("data", "check", write_targets(dataset_path, [suspicious_target, BOX, BOX])).status == 0
    )
    assert cli(
        "data",
        "check",
        write_targets(dataset_path, [BOX, suspicious_target, suspicious_target, suspicious_target]),
    ).is_input_error("line 2", cause, "3 of the 4")


def test_jsonl_round_trips_label_values(dataset_path, cli):
    labels = np.zeros((10, 20), np.uint8)
    labels[0] = 1
    labels[1:3] = 2
    Image.fromarray(labels).save(dataset_path.parent / "labels.png")
    target = {"mask": "labels.png"}
    assert cli("data", "check", write_targets(dataset_path, [target])).is_input_error(
        "line 1", "0, 1, 2", "value"
    )
    write_targets(dataset_path, [target | {"value": value} for value in (1, 2, [2, 2, 2])])
    copy_path = dataset_path.parent / "elsewhere" / "copy.jsonl"
    write_jsonl(copy_path, load_dataset(dataset_path))
    assert [area for *_, area in summarize_records(copy_path)] == [20, 40, 40]


def test_read_jsonl_merges_a_list_of_rles(dataset_path):
    first, last = ({"size": [10, 20], "counts": counts} for counts in ([0, 3, 197], [195, 5]))
    write_targets(dataset_path, [{"segmentation": [first]}, {"segmentation": [first, last]}])
    assert [area for *_, area in summarize_records(dataset_path)] == [3, 8]


def test_data_check_decodes_large_images_in_the_calling_thread(dataset_path, cli, monkeypatch):
    threads = {}
    read_image = survey.read_image

    def read_and_record_thread(path):
        threads[Image.open(path).width] = threading.current_thread()
        return read_image(path)

    monkeypatch.setattr(survey, "read_image", read_and_record_thread)
    monkeypatch.setattr(survey, "LARGE_IMAGE_PIXELS", 100)
    for size in (9, 11, 12):
        Image.new("L", (size, size)).save(dataset_path.parent / f"{size}.png")
    write_lines(
        dataset_path,
        [{"image": f"{size}.png", "expression": "x", "targets": []} for size in (9, 11, 12)],
    )
    assert cli("data", "check", dataset_path).json()["images"] == 3
    assert threads[11] is threads[12] is threading.current_thread() is not threads[9]
