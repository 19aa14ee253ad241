"""The benchmarks in RefCOCO's layout.

A ref is an entry that links annotation ids to the sentences that refer to them.
"""

import json
import pickle

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from hdc_venice import InputError
from hdc_venice.data import load_dataset, masks
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.predictions import format_prediction_line
from tests import support
from tests.data.benchmark_files import make_ref

CROWD_ID = 900100000001  # The `iscrowd` annotation in `benchmark_files.INSTANCES`.
# The counts of all, no-target and multi-target samples, from SOURCES.md of the sample data.
REAL_SPLITS = {
    "grefcoco_train": (1, 0, 1), "grefcoco_val": (39, 23, 16),
    "grefcoco_testA": (33, 7, 14), "grefcoco_testB": (78, 22, 30),
    "refcoco_train": (232, 0, 0), "refcoco_val": (36, 0, 0),
    "refcoco_testA": (12, 0, 0), "refcoco_testB": (26, 0, 0),
    "refcoco+_train": (215, 0, 0), "refcoco+_val": (39, 0, 0),
    "refcoco+_testA": (11, 0, 0), "refcoco+_testB": (24, 0, 0),
    "refcocog_val": (15, 0, 0), "refcocog_test": (9, 0, 0),
}  # fmt: skip


def compute_target_areas(name, protocol="original"):
    scorer = Scorer(load_dataset(name), protocol)
    return [masks.compute_area(scorer.draw_target_mask(record)) for record in scorer.dataset]


def test_read_refer_reads_grefcoco_with_empty_crowd_masks(benchmark_writer):
    refs = [
        make_ref(0, [1, 2, CROWD_ID], "All, of THEM", "b"),
        make_ref(5, [-1], "c"),
        make_ref(6, 1, "d"),
        make_ref(7, [1], "e", split="train"),
    ]
    benchmark_writer.write_benchmark("grefcoco", "grefs(unc).json", refs)
    records = list(load_dataset("hdc_grefcoco_val"))
    assert [record.id for record in records] == ["0:0", "0:1", "5:0", "6:0"]
    assert records[0].expression == "All, of THEM"
    assert records[0].count_categories() == {"animal": 1, "person": 2}
    assert compute_target_areas("hdc_grefcoco_val") == [250, 250, 0, 100]
    assert {record.image_categories for record in records} == {("animal", "dog", "person")}


@pytest.mark.parametrize(
    "image_directory",
    ["images/train2014", "train2014", "images/mscoco/images/train2014", "trainval2014"],
)
def test_read_refer_finds_images_in_every_layout(benchmark_writer, image_directory):
    benchmark_writer.write_benchmark(
        "refcoco",
        "refs(unc).p",
        [make_ref(0, 1, "a"), make_ref(1, 4, "b", image_id=2)],
        image_directory,
    )
    expected = [
        str(benchmark_writer.root / image_directory / name) for name in ("a.jpg", "b_2.jpg")
    ]
    assert load_dataset("hdc_refcoco_val").images == expected


def test_read_refer_warns_about_a_ref_without_sentences(benchmark_writer, cli):
    benchmark_writer.write_benchmark(
        "refcoco", "refs(unc).p", [make_ref(0, 1, "a", "a"), make_ref(1, 1), make_ref(2, 2, "c")]
    )
    result = cli("data", "check", "hdc_refcoco_val")
    assert result.json()["samples"] == 3
    assert "ref 1: has no sentences" in result.err


def test_read_refer_decodes_a_python_2_pickle(benchmark_writer):
    python_2_pickle = (
        b"(l(dS'ref_id'\nI0\nsS'ann_id'\nI1\nsS'image_id'\nI1\nsS'split'\nS'val'\n"
        b"sS'sentences'\n(l(dS'raw'\nS'caf\\xe9'\nsasa."
    )
    benchmark_writer.write_benchmark("refcocog", "refs(umd).p", python_2_pickle)
    assert load_dataset("hdc_refcocog_val")[0].expression == "café"


def test_read_refer_rejects_a_pickle_with_code(benchmark_writer, cli):
    marker_path = benchmark_writer.root / "ran"
    benchmark_writer.write_benchmark(
        "refcoco", "refs(unc).p", f"cos\nmkdir\n(V{marker_path}\ntR.".encode()
    )
    assert cli("data", "check", "hdc_refcoco_val").is_input_error("refs(unc).p", "could run code")
    assert not marker_path.exists()


@pytest.mark.parametrize("name", ["Ref-ZOM(final).p", "refs(final).p"])
def test_read_refer_uses_refzom_source_and_keeps_crowd_masks(benchmark_writer, name):
    refs = [
        make_ref(0, 1, "a", source="zero"),
        make_ref(1, [], "b", source="zero"),
        make_ref(2, [1, CROWD_ID], "c", source="two"),
    ]
    benchmark_writer.write_benchmark("ref-zom", name, [entry | {"split": "test"} for entry in refs])
    assert compute_target_areas("hdc_refzom_test") == [0, 0, 140]


def test_read_refer_uses_the_exist_flag_of_each_sentence(benchmark_writer):
    sentences = "a", {"raw": "b", "exist": False}, {"raw": "c", "exist": True}
    benchmark_writer.write_benchmark("rrefcoco+", "refs(unc).p", [make_ref(3, 1, *sentences)])
    assert [(len(record.targets), record.ref) for record in load_dataset("hdc_rrefcoco+_val")] == [
        (1, 3),
        (0, 3),
        (1, 3),
    ]


def test_scorer_drops_polygon_overlaps_only_for_lavt_evaluators(benchmark_writer):
    benchmark_writer.write_benchmark("refcoco", "refs(unc).p", [make_ref(0, 2, "a")])
    benchmark_writer.write_benchmark(
        "ref-zom", "refs(final).p", [make_ref(0, 2, "a", split="test")]
    )
    assert compute_target_areas("hdc_refcoco_val") == [150]
    assert compute_target_areas("hdc_refcoco_val", "official") == [100 * 8 * 12]
    assert compute_target_areas("hdc_refzom_test", "official") == [150 * 8 * 12]


def test_read_refer_reports_every_invalid_ref(benchmark_writer, cli):
    refs = [
        make_ref(0, [1], "fine"),
        make_ref(1, [77], "a"),
        make_ref(2, [4], "b"),
        make_ref(3, [1], {"sent": "c"}),
        make_ref(0, [1], "d"),
        5,
    ]
    benchmark_writer.write_benchmark("grefcoco", "grefs(unc).json", refs)
    causes = (
        "ref 1: annotation 77",
        "another image",
        "ref 3, sentence 0: `raw`",
        "same `ref_id`",
        "entry 6",
    )
    assert cli("data", "check", "hdc_grefcoco_val").is_input_error(*causes)
    with pytest.raises(InputError, match="4 more faults"):
        load_dataset("hdc_grefcoco_val")


def test_read_refer_rejects_a_misspelled_split(benchmark_writer, cli):
    benchmark_writer.write_benchmark(
        "refcoco", "refs(unc).p", [make_ref(0, 1, "a"), make_ref(1, 1, "b", split="Val ")]
    )
    assert cli("data", "check", "hdc_refcoco_val").is_input_error("ref 1: `split`", "'Val '")


def test_data_check_reports_a_file_name_that_is_too_long(benchmark_writer, cli):
    benchmark_writer.write_benchmark("refcoco", "refs(unc).p", [make_ref(0, 1, "a")])
    instances = benchmark_writer.root / "refcoco/instances.json"
    instances.write_text(instances.read_text().replace("a.jpg", "a" * 300))
    assert cli("data", "check", "hdc_refcoco_val").is_input_error("ref 0", "1 fault")


def test_data_check_explains_a_missing_benchmark(benchmark_writer, cli):
    assert cli("data", "check", "hdc_grefcoco_val").is_input_error(
        "grefs(unc).json", "DETECTRON2_DATASETS"
    )


def test_data_check_suggests_a_similar_benchmark_name(cli):
    assert cli("data", "check", "hdc_grefcoco_testa").is_input_error(
        "Did you mean hdc_grefcoco_test"
    )


def draw_reference_masks(root, name):
    """Yield each expression's 480 x 480 mask, computed as the benchmarks' own loaders do."""
    family, split = name.split("_")
    (path,) = (root / family).glob("*refs*")
    refs = json.loads(path.read_text()) if family == "grefcoco" else pickle.loads(path.read_bytes())
    instances = json.loads((root / family / "instances.json").read_text())
    images, annotations = (
        {entry["id"]: entry for entry in instances[section]}
        for section in ("images", "annotations")
    )
    for entry in (entry for entry in refs if entry["split"] == split):
        height, width = (images[entry["image_id"]][key] for key in ("height", "width"))
        if family == "grefcoco":
            mask = np.zeros((480, 480), bool)
            annotation_ids = [key for key in entry["ann_id"] if key != -1]
            polygons = [
                polygon for key in annotation_ids for polygon in annotations[key]["segmentation"]
            ]
            for polygon in polygons:
                scaled = np.reshape(polygon, (-1, 2)) * [480 / width, 480 / height]
                mask |= (
                    coco.decode(coco.frPyObjects([scaled.ravel().tolist()], 480, 480))[..., 0] > 0
                )
        else:
            layers = coco.decode(
                coco.frPyObjects(annotations[entry["ann_id"]]["segmentation"], height, width)
            )
            full_size_mask = Image.fromarray((layers.sum(2) == 1).astype(np.uint8))
            mask = np.asarray(full_size_mask.resize((480, 480), Image.Resampling.NEAREST)) > 0
        yield from [mask] * len(entry["sentences"])


@pytest.mark.parametrize("name", REAL_SPLITS)
def test_score_gives_100_for_the_ground_truth_of_real_splits(name, refer_sample, cli, tmp_path):
    counts = cli("data", "check", f"hdc_{name}").json()
    assert (counts["samples"], counts["no_target"], counts["multi_target"]) == REAL_SPLITS[name]
    dataset = load_dataset(f"hdc_{name}")
    predictions_path = tmp_path / "predictions.jsonl"
    gt_masks_by_protocol = {
        "official": map(masks.encode, draw_reference_masks(refer_sample, name)),
        "original": (masks.draw(record.targets, record.size) for record in dataset),
    }
    for protocol, rles in gt_masks_by_protocol.items():
        pairs = zip(dataset, rles, strict=True)
        predictions_path.write_bytes(
            b"".join(
                format_prediction_line(
                    record, RlePrediction(rle, not record.targets, record.count_categories())
                )
                for record, rle in pairs
            )
        )
        metrics = cli(
            "score",
            "--dataset",
            f"hdc_{name}",
            "--predictions",
            predictions_path,
            "--protocol",
            protocol,
        ).json()
        assert [metrics[key] for key in ("gIoU", "cIoU", "T-acc", "Pr@0.9", "C-acc")] == [100] * 5


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_SPLITS)
def test_train_runs_on_real_splits(name, refer_sample, tiny_overrides, tmp_path):
    overrides = ["DATASETS.TRAIN", f"hdc_{name}", "DATASETS.TEST", f"hdc_{name}"]
    overrides += ["SOLVER.MAX_ITER", 1]
    metrics = support.train_model(tmp_path, tiny_overrides, *overrides)[f"hdc_{name}"]
    assert metrics["samples"] == REAL_SPLITS[name][0]
    assert metrics["protocol"] == "official"


def test_read_refer_includes_every_test_split_of_refzom(benchmark_writer):
    splits = ["train", "test", "testA", "test_zero"]
    refs = [make_ref(index, 1, "a dog", split=split) for index, split in enumerate(splits)]
    benchmark_writer.write_benchmark("ref-zom", "refs(final).p", refs)
    assert [record.ref for record in load_dataset("hdc_refzom_test")] == [1, 2, 3]
    assert [record.ref for record in load_dataset("hdc_refzom_train")] == [0]


def test_data_check_accepts_empty_expressions_and_targets_in_a_benchmark(benchmark_writer, cli):
    benchmark_writer.write_benchmark(
        "grefcoco", "grefs(unc).json", [make_ref(0, [CROWD_ID], "", "?", "people")]
    )
    assert cli("data", "check", "hdc_grefcoco_val").json()["samples"] == 3
