"""Grouping runs and predictions files by test set, so that they can be compared per sample."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from hdc_venice.metrics.predictions import read_prediction_ids
from hdc_venice.report.runs import (
    LoadTestSet,
    Results,
    TestResults,
    TestSet,
    read_config_values,
    read_test_results,
)
from hdc_venice.report.tables import sort_dataset_names
from hdc_venice.utils.errors import InputError, format_list

# `list_differences` skips these keys. The first two say nothing about the model, and it compares
# the weights that each test recorded instead of the last two.
UNCOMPARED_CONFIG_KEYS = ("OUTPUT_DIR", "DATASETS.TEST", "MODEL.WEIGHTS", "MODEL.VENICE.WEIGHTS")


@dataclasses.dataclass
class PairedResults:
    """The results of one or more runs on the same samples, under the same protocol."""

    name: str  # The dataset's name in the first of these runs.
    test_set: TestSet
    results_by_run: dict[str, Results] = dataclasses.field(default_factory=dict)

    def is_pairable(self, test_set: TestSet) -> bool:
        return (
            self.test_set.scorer.protocol == test_set.scorer.protocol
            and self.test_set.dataset.evaluator == test_set.dataset.evaluator
            and self.test_set.match_samples(test_set) is not None
        )


def read_paired_results(
    run_paths: Sequence[Path], dataset_source: str | None = None, protocol: str | None = None
) -> list[PairedResults]:
    """Read and score everything. Within each group, the runs are in the order of `run_paths`.

    Args:
        run_paths: output directories of tested runs, predictions files, and directories that hold
            one model's predictions files.
        dataset_source: the dataset of the predictions files. By default, each is matched by its ids
            with a dataset of the runs.
        protocol: the scoring protocol for `dataset_source`, "official" or "original". By default
            that of the runs on the same samples, or else the dataset's default.
    """
    run_paths = list(dict.fromkeys(run_paths))
    load_test_set = functools.cache(TestSet)
    groups: list[PairedResults] = []
    predictions_files = []  # Pairs of a file's path and the name of its run.
    for path in run_paths:
        if file_paths := _list_predictions_files(path):
            predictions_files += [(file_path, str(path)) for file_path in file_paths]
        else:
            for results in read_test_results(path, load_test_set):
                _add_results(groups, str(path), results)
    if (dataset_source and not predictions_files) or (protocol and not dataset_source):
        raise InputError(
            "--dataset is for predictions files, and --protocol is for --dataset. A run's "
            "directory already names both"
        )
    for path, run_name in predictions_files:
        if dataset_source:
            test_set = _load_with_protocol_of_runs(groups, dataset_source, protocol, load_test_set)
        else:
            test_set = _find_test_set(groups, path)
        _add_results(groups, run_name, Results(test_set, path))
    for group in groups:
        run_names = [str(path) for path in run_paths if str(path) in group.results_by_run]
        group.results_by_run = {name: group.results_by_run[name] for name in run_names}
    dataset_names = sort_dataset_names(group.name for group in groups)
    return sorted(groups, key=lambda group: dataset_names.index(group.name))


def _list_predictions_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or its `.jsonl` files unless it is a run's directory."""
    if not path.exists():
        raise InputError(f"{path}: no such directory or predictions file")
    if not path.is_dir():
        return [path]
    return [] if (path / "inference").exists() else sorted(path.glob("*.jsonl"))


def _add_results(groups: list[PairedResults], run_name: str, results: Results) -> None:
    """Add `results` to the group with the same samples, preferring one of the same name."""
    for group in sorted(groups, key=lambda group: group.name != results.name):
        if run_name not in group.results_by_run and group.is_pairable(results.test_set):
            group.results_by_run[run_name] = results
            return
    for group in groups:
        if group.name == results.name and run_name in group.results_by_run:
            raise InputError(
                f"{run_name}: has several predictions files for {group.name}. Give each as its "
                "own argument"
            )
        if group.name == results.name:
            raise InputError(
                f"{format_list(group.results_by_run)} and {run_name} each have a dataset named "
                f"{group.name}, but they differ in images, expressions, targets or protocol, so "
                "they cannot be paired. Test both models on one dataset"
            )
    groups.append(PairedResults(results.name, results.test_set, {run_name: results}))


def _load_with_protocol_of_runs(
    groups: Sequence[PairedResults], source: str, protocol: str | None, load_test_set: LoadTestSet
) -> TestSet:
    test_set = load_test_set(source, protocol)
    for group in groups:
        if not protocol and group.test_set.match_samples(test_set) is not None:
            run_protocol = group.test_set.scorer.protocol
            if run_protocol == test_set.scorer.protocol:
                break
            return load_test_set(source, run_protocol)
    return test_set


def _find_test_set(groups: Sequence[PairedResults], predictions_path: Path) -> TestSet:
    """Return the runs' test set whose ids are closest to the file's. Scoring names any mismatch."""
    sample_ids = read_prediction_ids(predictions_path)

    def count_mismatches(test_set: TestSet) -> int:
        return len(sample_ids ^ test_set.indices_by_id.keys())

    test_sets = [
        min((results.test_set for results in group.results_by_run.values()), key=count_mismatches)
        for group in groups
    ]
    related_sets = [entry for entry in test_sets if sample_ids & entry.indices_by_id.keys()]
    if not related_sets:
        raise InputError(
            f"{predictions_path}: no given run was tested on a dataset with its ids, such as "
            f"{format_list(sorted(sample_ids), 2) or '(it has none)'}. Name its dataset with "
            "--dataset"
        )
    matching_names = [entry.source for entry in related_sets if not count_mismatches(entry)]
    if len(matching_names) > 1:
        raise InputError(
            f"{predictions_path}: its ids fit each of {format_list(matching_names)}. Name its "
            "dataset with --dataset"
        )
    return min(related_sets, key=count_mismatches)


def list_differences(results: Results, other: Results) -> list[str]:
    """Describe how two runs were set up differently. Nothing is known of a predictions file."""
    if not (isinstance(results, TestResults) and isinstance(other, TestResults)):
        return []
    differences = []
    if results.venice_weights != other.venice_weights:
        names = [entry.venice_weights or "off" for entry in (results, other)]
        differences.append(f"Venice ({' against '.join(names)})")
    if results.weights != other.weights:
        differences.append(f"the weights ({results.weights} against {other.weights})")
    digests = {results.weights_digest, other.weights_digest} - {None}
    if len(digests) > 1 and not differences:
        differences.append(f"the content of {results.weights}")
    config, other_config = (
        read_config_values(entry.directory.parent.parent) for entry in (results, other)
    )
    config_differences = [
        f"{key} ({value} against {other_config[key]})"
        for key, value in config.items()
        if other_config.get(key, value) != value and key not in UNCOMPARED_CONFIG_KEYS
    ]
    return config_differences + differences
