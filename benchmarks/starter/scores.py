"""The shipped starter on the test files, and fine-tuning it and hdc-open in two other domains."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hdc_venice.data import Dataset, load_dataset
from hdc_venice.data.conversion.from_coco import convert_from_coco
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import ValidationReport
from hdc_venice.metrics import Scorer
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.metrics.predictions import score_predictions_file
from hdc_venice.metrics.summary import compute_ious, compute_metrics

TEST_DATASETS = ("val", "test_refcoco", "test_refcoco+", "test_refcocog", "test_grefcoco")
FINETUNING_DOMAINS = ("balloons", "aerial")


def convert_instances(instances_path: Path, output_path: Path) -> Path:
    """Generate expressions from a COCO file, unless `output_path` exists. Returns that path."""
    if not output_path.exists():
        image_directory = instances_path.parent / "images"
        records = convert_from_coco(instances_path, image_directory, ValidationReport())
        write_jsonl(output_path, records)
    return output_path


def score_run(dataset: Dataset, run_directory: Path) -> np.ndarray:
    """Return the per-sample pixel counts of a run's predictions on `dataset`."""
    predictions_path = run_directory / "inference" / dataset.name / "predictions.jsonl"
    return score_predictions_file(Scorer(dataset), predictions_path)


def _format_metrics(dataset: Dataset, run_directory: Path) -> dict[str, str]:
    sample_counts = score_run(dataset, run_directory)
    giou = bootstrap_mean(compute_ious(sample_counts), dataset.image_indices)
    metrics = compute_metrics(sample_counts, "grefcoco")
    cells = {"gIoU (95% interval)": f"{giou.mean:.1f} ({giou.low:.1f} to {giou.high:.1f})"}
    for name in ("N-acc", "T-acc"):
        cells[name] = "" if metrics[name] is None else f"{metrics[name]:.1f}"
    cells["always none"] = f"{100 * np.mean(sample_counts['target_count'] == 0):.1f}"
    return cells


def _run_once(
    command_name: str,
    config_file: str,
    run_directory: Path,
    test_paths: list[Path],
    overrides: Sequence[str],
) -> float:
    """Run `train` or `test`, unless that is done. Returns its time in seconds."""
    duration_path = run_directory / "seconds.txt"
    if not duration_path.exists():
        command = [sys.executable, "-m", "hdc_venice", command_name, "--config-file", config_file]
        command += ["OUTPUT_DIR", str(run_directory), "DATASETS.TEST", *map(str, test_paths)]
        command += overrides
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        duration_path.write_text(str(time.perf_counter() - start))
    return float(duration_path.read_text())


def generate_test_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    test_paths = [data_directory / f"{name}.jsonl" for name in TEST_DATASETS]
    run_directory = output_directory / "test"
    _run_once("test", "starter.yaml", run_directory, test_paths, ["MODEL.WEIGHTS", "starter"])
    for dataset in map(load_dataset, test_paths):
        yield {
            "file": dataset.name,
            "images": len(dataset.images),
            "expressions": len(dataset),
            **_format_metrics(dataset, run_directory),
        }


def generate_finetune_rows(
    data_directory: Path, output_directory: Path
) -> Iterator[dict[str, object]]:
    """Only a domain's first run spends time on the frozen features, if they are not cached yet."""
    for domain in FINETUNING_DOMAINS:
        source = data_directory / domain
        target = output_directory / domain
        train_path = convert_instances(source / "instances_train.json", target / "train.jsonl")
        test_path = convert_instances(source / "instances_test.json", target / "test.jsonl")
        train_overrides = ["DATASETS.TRAIN", str(train_path)]
        runs = [
            ("hdc-open", "test", "starter.yaml", ["MODEL.WEIGHTS", "hdc-open"]),
            ("fine-tuned hdc-open", "train", "finetune_open.yaml", train_overrides),
            ("starter", "test", "starter.yaml", ["MODEL.WEIGHTS", "starter"]),
            ("fine-tuned", "train", "finetune.yaml", train_overrides),
            (
                "fine-tuned at 512",
                "train",
                "finetune.yaml",
                [*train_overrides, "MODEL.HDC.IMAGE_SIZE", "512"],
            ),
            ("untrained heads", "train", "finetune.yaml", [*train_overrides, "MODEL.WEIGHTS", ""]),
        ]
        for run_name, command_name, config_file, overrides in runs:
            run_directory = target / run_name
            seconds = _run_once(command_name, config_file, run_directory, [test_path], overrides)
            yield {
                "domain": domain,
                "model": run_name,
                **_format_metrics(load_dataset(test_path), run_directory),
                "minutes": f"{seconds / 60:.1f}",
            }
