"""Pairing runs and predictions files by their samples."""

import csv
import random
import shutil

import pytest

from hdc_venice.data import load_dataset, masks
from hdc_venice.report.pairing import read_paired_results
from hdc_venice.utils.errors import InputError
from tests.report.run_files import read_page_data, write_outcome_run, write_predictions, write_run


def draw_gt_masks(records):
    return [
        masks.draw(record.targets, (128, 128)) if record.targets else None for record in records
    ]


def test_predictions_file_is_compared_like_a_run(synthetic_directory, cli, tmp_path):
    run = tmp_path / "run"
    records = write_outcome_run(run, synthetic_directory / "test/0.png")
    predictions_path = write_predictions(tmp_path / "other.jsonl", records[::-1])
    assert cli("report", run, predictions_path).status == 0
    page = (run / "report.html").read_text()
    assert "it wins 5 and loses 1." in page
    rows = csv.DictReader((run / "report_table.csv").read_text().splitlines())
    assert [row["run"] for row in rows] == [str(run), str(predictions_path)]


def test_predictions_file_can_be_first(synthetic_directory, cli, tmp_path):
    records = write_outcome_run(tmp_path / "run", synthetic_directory / "test/0.png")
    predictions_path = write_predictions(tmp_path / "other.jsonl", records)
    assert cli("report", predictions_path, tmp_path / "run").status == 0
    assert "it wins 1 and loses 5." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_runs_pair_under_other_names_ids_and_order(synthetic_records, cli, tmp_path, seed):
    predicted_masks = draw_gt_masks(synthetic_records)[::-1]
    run = write_run(tmp_path / "a", synthetic_records, predicted_masks=predicted_masks)
    order = random.Random(seed).sample(range(len(synthetic_records)), len(synthetic_records))
    copies = []
    for new_id, index in enumerate(order):
        image_path = shutil.copy(synthetic_records[index].image, tmp_path / f"{new_id}.png")
        copies.append(synthetic_records[index]._replace(id=new_id, image=str(image_path)))
    reordered_masks = [predicted_masks[index] for index in order]
    other_run = write_run(tmp_path / "b", copies, name="copy", predicted_masks=reordered_masks)
    assert cli("report", run, other_run).status == 0
    test_set, _ = read_page_data(run / "report.html")
    pairs = [sample["predictions"] for sample in test_set["samples"]]
    assert len({first["iou"] for first, _ in pairs}) > 1
    assert all(first == second for first, second in pairs)


def test_predictions_file_finds_its_dataset_by_its_ids(synthetic_records, tmp_path):
    run = write_run(tmp_path, synthetic_records, name="all")
    write_run(run, synthetic_records[:3], name="subset")
    predictions_path = write_predictions(tmp_path / "other.jsonl", synthetic_records[:3])
    groups = read_paired_results([run, predictions_path])
    assert {group.name: len(group.results_by_run) for group in groups} == {"all": 1, "subset": 2}


def test_directory_of_predictions_files_is_one_model(synthetic_records, tmp_path):
    run = write_run(tmp_path / "run", synthetic_records, name="all")
    write_run(run, synthetic_records[:3], name="subset")
    (other := tmp_path / "other").mkdir()
    write_predictions(other / "a.jsonl", synthetic_records)
    write_predictions(other / "b.jsonl", synthetic_records[:3])
    groups = read_paired_results([run, other])
    assert [list(group.results_by_run) for group in groups] == [[str(run), str(other)]] * 2
    write_predictions(other / "c.jsonl", synthetic_records)
    with pytest.raises(InputError, match="several predictions files for all"):
        read_paired_results([run, other])


def test_dataset_option_decides_between_datasets_with_the_same_ids(synthetic_records, tmp_path):
    run = write_run(tmp_path, synthetic_records, name="test")
    write_run(run, [record._replace(expression="x") for record in synthetic_records], name="val")
    paths = [run, write_predictions(tmp_path / "other.jsonl", synthetic_records)]
    with pytest.raises(InputError, match=r"fit each of .* --dataset"):
        read_paired_results(paths)
    groups = read_paired_results(paths, str(run / "val.jsonl"))
    assert {group.name: len(group.results_by_run) for group in groups} == {"test": 1, "val": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "--dataset"),
        ('{"id": "unknown", "no_target": true}', "--dataset"),
        ('{"id": 0, "no_target": true}', "9 ids are missing"),
        ('{"no_target": true}', "line 1"),
        ("[1", "line 1"),
    ],
)
def test_invalid_predictions_file_is_named(synthetic_directory, cli, tmp_path, content, message):
    write_outcome_run(tmp_path, synthetic_directory / "test/0.png")
    (tmp_path / "other.jsonl").write_text(content)
    result = cli("report", tmp_path, tmp_path / "other.jsonl")
    assert result.is_input_error("other.jsonl")
    assert result.is_input_error(message)


def test_report_of_a_benchmark_needs_no_run(refer_sample, cli, tmp_path):
    predictions_path = write_predictions(
        tmp_path / "a.jsonl", list(load_dataset("hdc_refcoco_val"))
    )
    assert cli("report", predictions_path, "--dataset", "hdc_refcoco_val").status == 0
    latex = (tmp_path / "report_table.tex").read_text()
    assert r"\multicolumn{2}{c}{RefCOCO val}" in latex
    assert "gIoU" not in latex
