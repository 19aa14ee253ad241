"""The `report` command, and the tables that `test` writes.

Venice is the re-ranker that selects among the masks of its host model. The verdict is a report's
summary in words. A run wins a sample if its IoU on it is clearly above the other run's.
"""

import csv
import json
import re
import shutil

import numpy as np
import pytest

from hdc_venice.data import Record, Target, masks
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import Box
from hdc_venice.report import runs, samples
from hdc_venice.utils.files import write_json
from hdc_venice.venice import Venice
from hdc_venice.venice.gate import Gate
from tests.report.run_files import LEFT, MARKUP, OUTCOME_CASES, write_outcome_run, write_run
from tests.support import read_lines, train_model, write_lines


def run_test_command(cli, tiny_overrides, weights, datasets, output_directory, venice=None):
    overrides = [*tiny_overrides, "MODEL.WEIGHTS", weights, "DATASETS.TEST", *datasets]
    overrides += ["OUTPUT_DIR", output_directory]
    if venice:
        overrides += ["MODEL.VENICE.WEIGHTS", venice]
    return cli("test", "--config-file", "base.yaml", *overrides)


def test_report_is_self_contained_and_escapes_expressions(
    trained_run_directory, synthetic_records, tiny_overrides, cli, tmp_path, nonempty_masks
):
    dataset_path = tmp_path / "custom.jsonl"
    write_jsonl(dataset_path, (record._replace(expression=MARKUP) for record in synthetic_records))
    weights = trained_run_directory / "model_final.pth"
    venice = trained_run_directory / "venice_final.pth"
    run_test_command(cli, tiny_overrides, weights, [dataset_path], tmp_path / "a", venice)
    other_metrics = train_model(
        tmp_path / "b", tiny_overrides, "DATASETS.TEST", str(dataset_path), "SEED", 5
    )["custom"]
    assert cli("report", tmp_path / "a", tmp_path / "b").status == 0
    page = (tmp_path / "a/report.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:", "#test"}
    for heading in (
        "By expression length",
        "By category",
        "Samples won",
        "map at each level</h3>",
        "gate behaves",
        "Loss curves",
    ):
        assert heading in page
    metrics = json.loads((tmp_path / "a/inference/custom/metrics.json").read_text())
    giou_difference = metrics["gIoU"] - other_metrics["gIoU"]
    assert abs(giou_difference) > 0.01
    assert f"<b>{giou_difference:+.2f} (" in page


def test_report_needs_test_results_but_not_weights(tiny_overrides, cli, tmp_path):
    train_model(tmp_path, tiny_overrides)
    (tmp_path / "model_final.pth").unlink()
    assert cli("report", tmp_path).status == 0
    assert "model_final.pth: no such file" in (tmp_path / "report.html").read_text()
    shutil.rmtree(tmp_path / "inference")
    assert cli("report", tmp_path).is_input_error("no test results")


@pytest.mark.parametrize("field", ["expression", "image"])
def test_report_pairs_only_runs_on_the_same_samples(synthetic_records, cli, tmp_path, field):
    run = write_run(tmp_path / "a", synthetic_records)
    assert cli("report", run, write_run(tmp_path / "b", synthetic_records)).status == 0
    first_record, *other_records = synthetic_records
    changed_record = first_record._replace(**{field: getattr(other_records[-1], field)})
    changed_run = write_run(tmp_path / "c", [changed_record, *other_records])
    assert cli("report", run, changed_run).is_input_error("paired")


@pytest.mark.parametrize("changes", [{"targets": ()}, {"expression": "another"}])
def test_report_rejects_results_of_a_changed_dataset(synthetic_records, cli, tmp_path, changes):
    run = write_run(tmp_path, synthetic_records, with_samples_hash="expression" in changes)
    write_jsonl(run / "custom.jsonl", [record._replace(**changes) for record in synthetic_records])
    assert cli("report", run).is_input_error("changed since this test")


@pytest.mark.parametrize("file_name", ["x.jsonl", "x.html", "x_table.csv", "x_table.tex"])
def test_report_does_not_overwrite_an_unrelated_file(synthetic_records, cli, tmp_path, file_name):
    existing_path = tmp_path / file_name
    existing_path.write_text("user data")
    output_path = tmp_path / ("x.html" if "table" in file_name else file_name)
    run = write_run(tmp_path / "a", synthetic_records)
    assert cli("report", run, "--output", output_path).is_input_error(file_name)
    assert list(tmp_path.glob("x*")) == [existing_path]
    assert existing_path.read_text() == "user data"


def test_report_replaces_an_earlier_report(synthetic_records, cli, tmp_path):
    run = write_run(tmp_path, synthetic_records)
    assert [cli("report", run).status for _ in range(2)] == [0, 0]


def test_classify_prediction_identifies_each_outcome(synthetic_directory, tmp_path):
    write_outcome_run(tmp_path, synthetic_directory / "test/0.png")
    outcomes = runs.TestResults(tmp_path / "inference/custom").predictions.outcomes
    assert outcomes == [case.outcome for case in OUTCOME_CASES]


def test_report_counts_correct_improved_and_worsened_samples(synthetic_directory, cli, tmp_path):
    run = tmp_path / "a"
    records = write_outcome_run(run, synthetic_directory / "test/0.png")
    assert cli("report", run, write_run(tmp_path / "b", records)).status == 0
    page = (run / "report.html").read_text()
    assert "Samples won: 5 " in page
    assert "Samples lost: 1 " in page
    assert "It gets 2 of 10 expressions right" in page


def test_report_table_escapes_run_names(synthetic_records, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_names = ["=1+1", "50%_&", "[c]"]
    for name in run_names:
        write_run(tmp_path / name, synthetic_records)
    assert cli("report", *run_names, "--output", "all.html").status == 0
    rows = list(csv.DictReader((tmp_path / "all_table.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == ["'=1+1", "50%_&", "[c]"]
    no_target_fraction = np.mean([not record.targets for record in synthetic_records])
    assert rows[0]["gIoU"] == f"{100 * no_target_fraction:.2f}"
    latex = (tmp_path / "all_table.tex").read_text()
    assert r"50\%\_\&" in latex
    assert "{}[c]" in latex


def test_test_command_writes_one_table_for_several_datasets(
    trained_run_directory, synthetic_records, tiny_overrides, cli, tmp_path
):
    datasets = [tmp_path / "one.jsonl", tmp_path / "two.jsonl"]
    write_jsonl(datasets[0], synthetic_records[:9])
    write_jsonl(datasets[1], synthetic_records[9:])
    weights = trained_run_directory / "model_final.pth"
    stdout = run_test_command(cli, tiny_overrides, weights, datasets, tmp_path / "run").out
    assert [line.split()[:2] for line in stdout.splitlines()[-2:]] == [
        ["one", "9"],
        ["two", str(len(synthetic_records) - 9)],
    ]
    assert len((tmp_path / "run/inference/table.csv").read_text().splitlines()) == 3


def test_read_predictions_without_venice_recovers_the_host_predictions(
    trained_run_directory, synthetic_records, tiny_overrides, cli, tmp_path
):
    datasets = [tmp_path / "custom.jsonl"]
    write_jsonl(datasets[0], synthetic_records[9:])
    venice = Venice.load(trained_run_directory / "venice_final.pth")
    # With these thresholds, Venice always replaces the host's prediction.
    venice.gate = Gate(0, -99)
    venice_path = tmp_path / "venice.pth"
    venice.save(venice_path)
    weights = trained_run_directory / "model_final.pth"
    run_test_command(cli, tiny_overrides, weights, datasets, tmp_path / "host")
    run_test_command(cli, tiny_overrides, weights, datasets, tmp_path / "reranked", venice_path)
    host_results = runs.TestResults(tmp_path / "host/inference/custom")
    reranked_results = runs.TestResults(tmp_path / "reranked/inference/custom")
    recovered = reranked_results.read_predictions_without_venice()
    assert recovered.masks == host_results.predictions.masks
    assert recovered.ious.tolist() == host_results.ious.tolist() != reranked_results.ious.tolist()

    predictions_path = reranked_results.directory / "predictions.jsonl"
    entries = read_lines(predictions_path.read_text())
    write_lines(predictions_path, [entry | {"without_venice": None} for entry in entries])
    assert runs.TestResults(reranked_results.directory).read_predictions_without_venice() is None


def test_verdict_says_whether_venice_helped(synthetic_records, cli, tmp_path):
    run = write_run(tmp_path, synthetic_records)
    metrics_path = run / "inference/custom/metrics.json"
    metrics = json.loads(metrics_path.read_text())
    venice = {"default": metrics, "rule": metrics, "oracle": metrics, "gain": 0.0}
    venice |= {"gain_over_rule": 0.0, "gain_over_rule_interval": [-1, 1]}
    for interval, verdict in (([1, 2], "helped"), ([-2, -1], "hurt"), ([-1, 1], "made no clear")):
        write_json(metrics_path, metrics | {"venice": venice | {"gain_interval": interval}})
        assert cli("report", run).status == 0
        assert f"Venice {verdict}" in (run / "report.html").read_text()


def test_verdict_names_the_settings_that_differ(synthetic_records, cli, tmp_path):
    for name, lr in (("a", 0.1), ("b", 0.2)):
        config = f"OUTPUT_DIR: {name}\nSEED: 1\nSOLVER:\n  BASE_LR: {lr}\n"
        (write_run(tmp_path / name, synthetic_records) / "config.yaml").write_text(config)
    assert cli("report", tmp_path / "a", tmp_path / "b").status == 0
    page = (tmp_path / "a/report.html").read_text()
    assert "The runs differ in SOLVER.BASE_LR (0.1 against 0.2)." in page


def test_verdict_counts_the_samples_that_reach_the_iou_but_are_not_right(
    synthetic_directory, cli, tmp_path
):
    write_outcome_run(tmp_path, synthetic_directory / "test/0.png")
    assert cli("report", tmp_path).status == 0
    assert "2 more reach an IoU of 50" in (tmp_path / "report.html").read_text()


def test_box_targets_are_classified_by_extent_as_they_are_scored(synthetic_directory, tmp_path):
    diagonal = np.zeros((128, 128), bool)
    diagonal[10:30, 40:60] = np.eye(20)
    boxes = [Box([[left, 10, left + 20, 10, left + 20, 30, left, 30]]) for left in (0, 40)]
    record = Record(0, str(synthetic_directory / "test/0.png"), "both", tuple(map(Target, boxes)))
    mask = masks.compute_union(LEFT, masks.encode(diagonal))
    write_run(tmp_path, [record], predicted_masks=[mask])
    assert runs.TestResults(tmp_path / "inference/custom").predictions.outcomes == ["right"]


def test_report_stores_each_image_once(synthetic_records, cli, tmp_path):
    run = write_run(tmp_path, synthetic_records)
    write_run(run, synthetic_records[:3], name="subset")
    assert cli("report", run).status == 0
    image_count = len({record.image for record in synthetic_records})
    assert (run / "report.html").read_text().count("data:image/") == image_count


def test_gallery_of_wins_shows_each_kind_and_each_image_once():
    winner = runs.ScoredPredictions(None, np.array([1.0] * 20 + [0.6, 0.5]), [], ["right"] * 22)
    outcomes = ["false alarm"] * 20 + ["poor outline", "right"]
    loser = runs.ScoredPredictions(None, np.array([0.0] * 20 + [0.4, 0.5]), [], outcomes)
    gallery = samples.select_wins(winner, loser, [index // 2 for index in range(22)])
    assert gallery == (21, [0, 20, 2, 4, 6, 8, 10, 12])


def test_report_writes_each_plot_as_png_and_pdf(synthetic_records, cli, tmp_path):
    run = write_run(tmp_path, synthetic_records)
    write_lines(run / "metrics.json", [{"iteration": 1, "loss/../$a^": 2.0}])
    assert [cli("report", run).status for _ in range(2)] == [0, 0]
    pdf_path, png_path = sorted((run / "report_plots").iterdir())
    assert pdf_path.read_bytes().startswith(b"%PDF")
    assert png_path.read_bytes().startswith(b"\x89PNG")
    pdf_path.write_text("user data")
    assert cli("report", run).is_input_error(pdf_path.name)
    assert pdf_path.read_text() == "user data"
