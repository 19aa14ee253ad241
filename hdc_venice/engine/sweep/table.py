"""The table of a sweep: means and standard deviations over seeds, and paired changes.

A row's paired change is the mean per-sample difference in IoU from its control row, the row that it
is compared with.
"""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hdc_venice.engine.sweep.runs import RunResult, SplitResult
from hdc_venice.engine.sweep.specification import Sweep
from hdc_venice.metrics.bootstrap import Estimate, bootstrap_mean
from hdc_venice.report.overwriting import require_replaceable
from hdc_venice.report.tables import (
    LATEX_COMMENT,
    LEAK_VERBS,
    Metrics,
    Table,
    build_paper_table,
    list_benchmark_metrics,
)
from hdc_venice.utils.files import open_atomic

type Results = Mapping[str, Sequence[RunResult]]  # By row name, a result for each seed.
type Cells = dict[str, str]  # The text of a row's cells, by column name.
# By column name, a metric's value for each seed, or a paired change with its confidence interval.
type Statistics = dict[str, list[float] | Estimate]

CHANGE_COLUMN = "IoU change"
GAIN_COLUMN = "Venice gain"  # The change in mean IoU from re-ranking the model's masks with Venice.
AUC_COLUMN = "gate AUC"  # How well Venice detects the samples on which another mask is better.
CSV_DECIMALS = 4
# By file suffix, how a table that a sweep wrote begins. Any other existing file is not overwritten.
_HEADER_PATTERNS = {
    ".md": r"\A\| run .*\n\|:-",
    ".csv": r"\Arun,control,seeds,",
    ".tex": rf"\A{LATEX_COMMENT}",
}


def require_replaceable_files(stem: Path) -> None:
    for suffix, pattern in _HEADER_PATTERNS.items():
        require_replaceable(Path(f"{stem}{suffix}"), pattern)


def write_sweep_table(sweep: Sweep, results: Results, stem: Path) -> str:
    """Write `<stem>.md`, `<stem>.csv` and `<stem>.tex`, and return the Markdown."""
    summaries = {
        row.name: {
            name: _summarize_split(sweep, results, row.name, row.control, name)
            for name in results[row.name][0]
        }
        for row in sweep.rows
    }

    def build_table(label_count: int, format_cells: Callable[[Statistics], Cells]) -> Table:
        rows = {}
        for row in sweep.rows:
            labels = (row.name, row.control, " ".join(map(str, sweep.seeds)))
            rows[labels[:label_count]] = {
                name: format_cells(summary) | _count_leaked_images(results[row.name], name)
                for name, summary in summaries[row.name].items()
            }
        return build_paper_table(
            rows, ["run", "control", "seeds"][:label_count], str, _list_columns
        )

    has_one_control = len({row.control for row in sweep.rows}) == 1
    table = build_table(1 if has_one_control else 2, _format_text_cells)
    markdown = f"{_escape_markdown(table).to_text('pipe')}\n\n{_describe_cells(sweep)}"
    texts = {
        ".md": f"{markdown}\n",
        ".csv": build_table(3, _format_csv_cells).to_csv(),
        ".tex": table.to_latex().replace("±", r"$\pm$"),
    }
    for suffix, text in texts.items():
        with open_atomic(f"{stem}{suffix}") as file:
            file.write(text.encode(errors="replace"))
    return markdown


def _summarize_split(
    sweep: Sweep, results: Results, row_name: str, control_name: str, split_name: str
) -> Statistics:
    """Return the statistics of one row on the test set `split_name`.

    A metric is omitted if any seed lacks it. The paired change is omitted if the control row was
    tested on other samples.
    """
    splits = [result[split_name] for result in results[row_name]]
    values_by_seed = [_select_metrics(split.metrics, sweep.metric_names) for split in splits]
    summary: Statistics = {}
    for name in values_by_seed[0]:
        values = [seed_values.get(name) for seed_values in values_by_seed]
        if None not in values:
            summary[name] = [float(value) for value in values]  # type: ignore[arg-type]
    if row_name != control_name and split_name in results[control_name][0]:
        controls = [result[split_name] for result in results[control_name]]
        if len({split.samples_hash for split in splits + controls}) == 1:
            changes = _average_ious(splits) - _average_ious(controls)
            summary[CHANGE_COLUMN] = bootstrap_mean(changes, splits[0].image_keys)
    return summary


def _select_metrics(metrics: Metrics, names: Sequence[str]) -> dict[str, float | None]:
    # A run that fits only Venice has the nested metrics of `venice analyze`, where "host" is the
    # model without re-ranking.
    if "gate" in metrics:
        return {
            "mIoU": metrics["host"]["mIoU"] + metrics["venice"]["change"],
            GAIN_COLUMN: metrics["venice"]["change"],
            "gain on failures": metrics["venice"]["change_on_failures"],
            "harmful switches": metrics["venice"]["harmful_switches"],
            AUC_COLUMN: metrics["gate"]["AUC"],
        }
    values = {name: metrics.get(name) for name in names or list_benchmark_metrics(metrics)}
    return values | {GAIN_COLUMN: metrics.get("venice", {}).get("gain")}


def _average_ious(splits: Sequence[SplitResult]) -> np.ndarray:
    """Return (N) each sample's IoU, averaged over the seeds."""
    return np.mean([split.ious for split in splits], axis=0)


def _count_leaked_images(results: Sequence[RunResult], split_name: str) -> dict[str, int]:
    """Count the test images that were used for training or model selection.

    Each count is the maximum over the seeds. Counts of 0 are omitted.
    """
    seed_metrics = [result[split_name].metrics for result in results]
    counts = {key: max(metrics.get(key, 0) for metrics in seed_metrics) for key in LEAK_VERBS}
    return {key: count for key, count in counts.items() if count}


def _list_columns(cells: Metrics) -> list[str]:
    return [name for name in cells if name not in LEAK_VERBS]


def _format_text_cells(summary: Statistics) -> Cells:
    cells = {}
    for name, values in summary.items():
        decimals = 3 if name == AUC_COLUMN else 2
        if isinstance(values, Estimate):
            cells[name] = str(values)
            continue
        cells[name] = f"{statistics.fmean(values):.{decimals}f}"
        if len(values) > 1:
            cells[name] += f" ± {statistics.stdev(values):.{decimals}f}"
    return cells


def _format_csv_cells(summary: Statistics) -> Cells:
    numbers: dict[str, float] = {}
    for name, values in summary.items():
        if isinstance(values, Estimate):
            numbers |= {f"{name} {field}": value for field, value in values._asdict().items()}
            continue
        numbers[f"{name} mean"] = statistics.fmean(values)
        if len(values) > 1:
            numbers[f"{name} std"] = statistics.stdev(values)
    return {name: f"{value:.{CSV_DECIMALS}f}" for name, value in numbers.items()}


def _escape_markdown(table: Table) -> Table:
    def escape_cells(cells: Sequence[str]) -> list[str]:
        # Markdown does not read an underscore inside a word as emphasis, so it needs no escape.
        return [re.sub(r"[\\|`*~$&<>\[\]]|\b_|_\b", r"\\\g<0>", cell) for cell in cells]

    rows = [escape_cells(row) for row in table.rows]
    return Table(escape_cells(table.flat_header), rows, table.label_column_count)


def _describe_cells(sweep: Sweep) -> str:
    seeds = ", ".join(map(str, sweep.seeds))
    if len(sweep.seeds) == 1:
        description = f"One run of each row, with seed {seeds}."
    else:
        description = f"Mean ± standard deviation over the seeds {seeds}."
    if len(sweep.rows) > 1:
        description += (
            f" {CHANGE_COLUMN}: the paired change in mean IoU from the control row, with its 95% "
            "interval over images."
        )
    return description
