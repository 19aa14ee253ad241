"""Readers either read a damaged file or raise `InputError`. HDC_VENICE_FUZZ sets the rounds."""

import copy
import json
import os
import pickle
import random

import pytest

from hdc_venice import InputError
from hdc_venice.config.loading import merge_config
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.codecs.shapes import parse_rle
from hdc_venice.data.conversion.from_coco import convert_from_coco
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.registry import read_dataset
from hdc_venice.data.survey import validate_dataset
from hdc_venice.metrics import score_predictions
from tests.data.benchmark_files import INSTANCES, make_ref, make_square

NUM_ROUNDS = int(os.environ.get("HDC_VENICE_FUZZ", 150))
UNUSUAL_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2.5,
    10**30,
    10**400,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud800",
    "a" * 300,
    [],
    [[]],
    [-1],
    [None],
    {},
    {"size": 1},
]
RLE = {"size": [40, 60], "counts": [2360, 40]}
IMAGE_PATH = "images/train2014/a.jpg"
REFS = [
    make_ref(0, [1, 2], "a", {"raw": "b", "exist": False}),
    make_ref(1, [-1], "c"),
    make_ref(2, 900100000001, "d"),
]
JSONL_ENTRIES = [
    {
        "id": 1,
        "image": IMAGE_PATH,
        "expression": "a",
        "height": 40,
        "width": 60,
        "targets": [{"bbox": [1, 2, 3, 4], "category": "c"}],
    },
    {
        "id": 2,
        "image": IMAGE_PATH,
        "expression": "b",
        "targets": [{"segmentation": [make_square(1, 1, 5)]}, {"segmentation": RLE}],
    },
]
PREDICTIONS = [
    {"id": "0:0", "no_target": False, "mask": parse_rle(RLE), "counts": {"person": 1.2}},
    *(
        {"id": key, "no_target": True, "mask": RLE, "counts": [0] * 12}
        for key in ("0:1", "1:0", "2:0")
    ),
]
CSV_TEXT = f"image_path,text,x,y,w,h,image_height,image_width\n../{IMAGE_PATH},a,1,2,3,4,40,60\n"


def mutate_value(content, rng):
    """Return a copy of `content` with one random nested value deleted or replaced."""
    node = content = copy.deepcopy(content)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(UNUSUAL_VALUES)
    return content


def mutate_bytes(data, rng):
    offset = rng.randrange(len(data))
    return (
        data[:offset]
        + rng.choice([b"", rng.randbytes(1), b'"', b",", b"\n", b"9999"])
        + data[offset + rng.choice([0, 1, 1, 9999]) :]
    )


def dump_json(content):
    return json.dumps(content).encode()


def dump_json_lines(content):
    return b"\n".join(map(dump_json, content))


def validate_by_name(name):
    report = ValidationReport()
    dataset = read_dataset(name, report)
    validate_dataset(dataset, report)
    report.raise_if_errors()
    return dataset


def convert_coco_file(path):
    return list(convert_from_coco(path, path.parents[1] / "images/train2014", ValidationReport()))


def merge_config_file(path):
    merge_config({"A": {"B": 1.0, "C": ("x",)}, "D": "text"}, path, ())


# File name, valid content, serializer, and reader.
READERS = {
    "jsonl": ("dataset.jsonl", JSONL_ENTRIES, dump_json_lines, validate_by_name),
    "refs": (
        "grefcoco/grefs(unc).json",
        REFS,
        dump_json,
        lambda _: validate_by_name("hdc_grefcoco_val"),
    ),
    "pickle": (
        "refcoco/refs(unc).p",
        REFS,
        lambda refs: pickle.dumps(refs, 2),
        lambda _: validate_by_name("hdc_refcoco_val"),
    ),
    "instances": (
        "grefcoco/instances.json",
        INSTANCES,
        dump_json,
        lambda _: validate_by_name("hdc_grefcoco_val"),
    ),
    "from-coco": ("grefcoco/instances.json", INSTANCES, dump_json, convert_coco_file),
    "table": (
        "M3D-RefSeg-2D/m3d_2d_val.csv",
        None,
        lambda _: CSV_TEXT.encode(),
        lambda _: validate_by_name("hdc_m3d_val"),
    ),
    "predictions": (
        "p.jsonl",
        PREDICTIONS,
        dump_json_lines,
        lambda path: json.dumps(score_predictions("hdc_grefcoco_val", path), allow_nan=False),
    ),
    "config": (
        "c.yaml",
        {"_BASE_": [], "A": {"B": 2, "C": ["y"]}, "D": "z"},
        dump_json,
        merge_config_file,
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_raises_only_input_errors_for_damaged_files(benchmark_writer, reader):
    name, content, dump_content, read_file = READERS[reader]
    benchmark_writer.write_benchmark("grefcoco", "grefs(unc).json", REFS)
    benchmark_writer.write_benchmark("refcoco", "refs(unc).p", REFS)
    path = benchmark_writer.root / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(dump_content(content))
    read_file(path)
    rng = random.Random(0)
    rejection_count = 0
    for _ in range(NUM_ROUNDS):
        is_structural = content and rng.random() < 0.6
        path.write_bytes(
            dump_content(mutate_value(content, rng))
            if is_structural
            else mutate_bytes(dump_content(content), rng)
        )
        try:
            read_file(path)
        except InputError as error:
            assert str(benchmark_writer.root) in str(error) or "no samples" in str(error)
            rejection_count += 1
    assert 0 < rejection_count < NUM_ROUNDS


def test_read_jsonl_preserves_the_pixels_of_random_rles(benchmark_writer):
    benchmark_writer.write_benchmark("grefcoco", "grefs(unc).json", REFS)
    rng = random.Random(1)
    path = benchmark_writer.root / "dataset.jsonl"
    for _ in range(NUM_ROUNDS):
        transitions = sorted(rng.choices(range(2401), k=rng.randint(0, 9)) * rng.choice([1, 2]))
        counts = [
            end - start for start, end in zip([0, *transitions], [*transitions, 2400], strict=True)
        ]
        target = {"segmentation": {"size": [40, 60], "counts": counts}}
        path.write_bytes(
            dump_json_lines([{"image": IMAGE_PATH, "expression": "a", "targets": [target]}])
        )
        mask = masks.decode(masks.draw(load_dataset(path)[0].targets * 2, (40, 60)))
        assert mask.ravel("F").tolist() == [
            run_index % 2 == 1 for run_index, count in enumerate(counts) for _ in range(count)
        ]
