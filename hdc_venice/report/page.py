"""The HTML report: one self-contained file, with its table and its plots beside it.

It has one section per test set, which compares the first run with the others. Venice is the
re-ranker that may replace a model's prediction by another candidate mask.
"""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from hdc_venice.data import Record
from hdc_venice.metrics.bootstrap import Estimate, bootstrap_mean
from hdc_venice.prediction import Prediction
from hdc_venice.report import drawing, glossary, plots, samples, tables
from hdc_venice.report.failures import MIN_CORRECT_IOU, OUTCOME_DESCRIPTIONS
from hdc_venice.report.html import require_replaceable_page, write_page
from hdc_venice.report.pairing import PairedResults, list_differences, read_paired_results
from hdc_venice.report.plot_files import PlotFiles
from hdc_venice.report.runs import Results, ScoredPredictions, TestResults, read_losses
from hdc_venice.utils.errors import InputError
from hdc_venice.venice import Cache
from hdc_venice.venice.analysis.summary import Analysis
from hdc_venice.visualization.overlay import format_data_uri

MAX_LEVEL_MAP_SAMPLES = 3
LEVEL_MAP_IMAGE_SIZE = 320
TABLE_LABEL_COLUMNS = ("run", "dataset")
WITHOUT_VENICE = "without Venice"


class CacheAnalysis(NamedTuple):
    """Venice's cached candidates with their true IoUs, and its analysis on them."""

    cache: Cache
    analysis: Analysis


class ModelRerun(NamedTuple):
    """The inputs of a report that a test does not store, and that need the model's weights."""

    predict: Callable[[Record], Prediction]
    venice_analysis: CacheAnalysis | None


type RerunModel = Callable[[TestResults], ModelRerun]


class _ModelPlots(NamedTuple):
    level_maps_uri: str | None = None
    gate_diagnostics_uris: Sequence[str] = ()
    error: str = ""  # Why the model could not be run.


class _Comparison(NamedTuple):
    """A paired comparison of a section's first run with other predictions on the same samples."""

    name: str
    column: int  # The index of those predictions in each `SampleEntry`.
    iou_difference: Estimate
    failure_difference: str
    wins: samples.Gallery  # The samples on which the first run has the higher IoU.
    losses: samples.Gallery  # The samples on which it has the lower IoU.
    # The remaining fields are set only for another run, not for the first run without Venice.
    differences: Sequence[str] = ()
    warnings: Sequence[str] = ()
    venice: tables.Metrics | None = None


class _Section(NamedTuple):
    """What report.html shows for one test set."""

    title: str
    run_name: str
    results: Results
    main_metric_name: str
    mean_iou: Estimate
    miscounted_count: int  # The samples that reach `MIN_CORRECT_IOU` but are not "right".
    metrics_table: tables.Table
    outcome_table: tables.Table
    venice_gains: str  # Empty without Venice.
    warnings: list[str]
    breakdown_tables: dict[str, tables.Table]
    outcome_galleries: dict[str, samples.Gallery]
    comparisons: list[_Comparison]  # The first run against each other run.
    # The first run against its own predictions without Venice.
    venice_comparison: _Comparison | None
    column_labels: list[str]  # For the predictions in each `SampleEntry`.
    samples: list[samples.SampleEntry]
    model_plots: _ModelPlots


def write_report(
    run_paths: Sequence[Path],
    output_path: Path,
    rerun: RerunModel,
    dataset_source: str | None = None,
    protocol: str | None = None,
) -> None:
    """Write a report that compares the first run on each test set with the others.

    Args:
        run_paths: output directories of tested runs, predictions files, or directories of those.
        dataset_source, protocol: the dataset of the predictions files, and its scoring protocol.
            By default, those of the run whose sample ids match.
        rerun: loads the model of a test. If it raises `InputError`, the page shows the message
            instead of the plots that need the model.
    """
    require_replaceable_page(output_path, "report.html")
    table_stem = output_path.with_name(f"{output_path.stem}_table")
    tables.require_replaceable_table(table_stem, TABLE_LABEL_COLUMNS)
    groups = read_paired_results(run_paths, dataset_source, protocol)
    metrics_by_run: dict[str, dict[str, tables.Metrics]] = {str(path): {} for path in run_paths}
    for group in groups:
        for run_name, results in group.results_by_run.items():
            metrics_by_run[run_name][group.name] = results.metrics
    combined_rows = {
        (run_name, dataset_name): metrics
        for run_name, metrics_by_dataset in metrics_by_run.items()
        for dataset_name, metrics in metrics_by_dataset.items()
    }
    paper_rows = {(run_name,): row for run_name, row in metrics_by_run.items()}
    paper_table = tables.build_paper_table(paper_rows, ["run"])

    store = samples.SampleStore(group.test_set for group in groups)
    plot_files = PlotFiles(output_path.with_name(f"{output_path.stem}_plots"))
    sections = [_build_section(group, store, plot_files, rerun) for group in groups]
    run_directories = [path for path in run_paths if (path / "inference").exists()]
    losses_by_run = {str(path): read_losses(path) for path in run_directories}
    loss_curves = plots.plot_loss_curves(losses_by_run)
    loss_curve_uris = [_add_plot(plot_files, name, figure) for name, figure in loss_curves.items()]
    plot_files.require_replaceable()
    write_page(
        output_path,
        "report.html",
        run_name=str(run_paths[0]),
        paper_table=paper_table if len(combined_rows) > 1 else None,
        sections=sections,
        loss_curve_uris=loss_curve_uris,
        store=store,
        drawing=drawing,
        metric_descriptions=glossary.METRIC_DESCRIPTIONS,
        size_bands_description=glossary.SIZE_BANDS_DESCRIPTION,
        outcome_descriptions=OUTCOME_DESCRIPTIONS,
    )
    combined_table = tables.build_combined_table(combined_rows, TABLE_LABEL_COLUMNS)
    tables.write_table_files(table_stem, combined_table, paper_table)
    plot_files.write_files()


def _build_section(
    group: PairedResults, store: samples.SampleStore, plot_files: PlotFiles, rerun: RerunModel
) -> _Section:
    (run_name, results), *other_runs = group.results_by_run.items()
    metrics = results.metrics
    prediction_sets = [results.predictions]
    column_labels = _shorten_run_names(list(group.results_by_run))
    comparisons = []
    for other_name, other in other_runs:
        indices = results.test_set.match_samples(other.test_set)
        assert indices is not None
        prediction_sets.append(other.predictions.reorder_samples(indices))
        comparison = _compare_with_last(results, other_name, prediction_sets)._replace(
            differences=list_differences(results, other),
            warnings=tables.list_warnings(other.metrics),
            venice=other.metrics.get("venice"),
        )
        comparisons.append(comparison)
    venice_comparison = None
    if without_venice := results.read_predictions_without_venice():
        prediction_sets.append(without_venice)
        column_labels.append(f"{column_labels[0]} {WITHOUT_VENICE}")
        venice_comparison = _compare_with_last(results, WITHOUT_VENICE, prediction_sets)
    breakdowns = {
        "By number of targets": tables.get_target_count_rows(metrics),
        "By target size": metrics["by_size"],
        "By category": metrics["by_category"],
        "By expression length": results.compute_metrics_by_length(),
    }
    is_wrong = np.array(results.predictions.outcomes) != "right"
    return _Section(
        title=tables.format_dataset_title(group.name),
        run_name=run_name,
        results=results,
        main_metric_name=tables.get_main_metric_name(metrics),
        mean_iou=bootstrap_mean(results.ious, results.dataset.image_indices),
        miscounted_count=int((is_wrong & (results.ious >= MIN_CORRECT_IOU)).sum()),
        metrics_table=tables.build_metrics_table(tables.get_model_rows(metrics)),
        outcome_table=_build_outcome_table(column_labels, prediction_sets),
        venice_gains=tables.format_venice_gains(metrics) if "venice" in metrics else "",
        warnings=tables.list_warnings(metrics),
        breakdown_tables={
            title: tables.build_metrics_table(rows) for title, rows in breakdowns.items()
        },
        outcome_galleries=samples.select_outcome_galleries(results.predictions),
        comparisons=comparisons,
        venice_comparison=venice_comparison,
        column_labels=column_labels,
        samples=store.add_samples(results.test_set, prediction_sets),
        model_plots=_draw_model_plots(results, plot_files, rerun),
    )


def _shorten_run_names(run_names: list[str]) -> list[str]:
    """Return the last component of each path if those are distinct, and else the whole paths."""
    short_names = [Path(name).absolute().name for name in run_names]
    return short_names if len(set(short_names)) == len(run_names) else run_names


def _compare_with_last(
    results: Results, name: str, prediction_sets: Sequence[ScoredPredictions]
) -> _Comparison:
    """Compare `results` with the last of `prediction_sets`, which the page labels `name`."""
    other = prediction_sets[-1]
    image_indices = results.dataset.image_indices
    return _Comparison(
        name=name,
        column=len(prediction_sets) - 1,
        iou_difference=bootstrap_mean(results.ious - other.ious, image_indices),
        failure_difference=_describe_failure_difference(results.predictions, other),
        wins=samples.select_wins(results.predictions, other, image_indices),
        losses=samples.select_wins(other, results.predictions, image_indices),
    )


def _describe_failure_difference(predictions: ScoredPredictions, other: ScoredPredictions) -> str:
    counts = collections.Counter(predictions.outcomes)
    other_counts = collections.Counter(other.outcomes)
    failures = [outcome for outcome in OUTCOME_DESCRIPTIONS if outcome != "right"]
    failure = max(failures, key=lambda name: abs(counts[name] - other_counts[name]))
    if counts[failure] == other_counts[failure]:
        return ""
    return (
        f'The failure that differs most is "{failure}": {counts[failure]} against '
        f"{other_counts[failure]}."
    )


def _build_outcome_table(
    labels: Sequence[str], prediction_sets: Sequence[ScoredPredictions]
) -> tables.Table:
    rows = []
    for label, predictions in zip(labels, prediction_sets, strict=True):
        counts = collections.Counter(predictions.outcomes)
        rows.append([label, *(str(counts[outcome]) for outcome in OUTCOME_DESCRIPTIONS)])
    return tables.Table(["", *OUTCOME_DESCRIPTIONS], rows, label_column_count=1)


def _draw_model_plots(results: Results, plot_files: PlotFiles, rerun: RerunModel) -> _ModelPlots:
    if not isinstance(results, TestResults):
        return _ModelPlots()
    try:
        results.require_tested_weights()
        model = rerun(results)
    except InputError as error:
        return _ModelPlots(error=str(error))
    # The highest IoU first, and among equal IoUs the largest target. Each image is shown once.
    ranking = np.lexsort((results.rows["target_area"], results.ious))[::-1]
    indices_by_image: dict[int, int] = {}
    for index in ranking[results.rows["target_count"][ranking] > 0]:
        indices_by_image.setdefault(results.dataset.image_indices[index], index)
    level_maps = []
    for index in list(indices_by_image.values())[:MAX_LEVEL_MAP_SAMPLES]:
        record = results.dataset[index]
        image = np.asarray(drawing.read_thumbnail(record.image, LEVEL_MAP_IMAGE_SIZE))
        level_maps.append(plots.LevelMaps(record.expression, image, model.predict(record).levels))
    level_maps_uri = None
    if level_maps:
        figure = plots.plot_level_maps(level_maps)
        level_maps_uri = _add_plot(plot_files, f"{results.name}_levels", figure)
    diagnostics = plots.plot_diagnostics(*model.venice_analysis) if model.venice_analysis else {}
    diagnostics_uris = [
        _add_plot(plot_files, f"{results.name}_{name}", figure)
        for name, figure in diagnostics.items()
    ]
    return _ModelPlots(level_maps_uri, diagnostics_uris)


def _add_plot(plot_files: PlotFiles, name: str, figure: Figure) -> str:
    """Add `figure` to the files beside the page, and return its data URI for the page itself."""
    return format_data_uri(plot_files.add_figure(name, figure), "image/png")
