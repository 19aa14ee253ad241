"""Formatting metrics as tables and text.

Venice is the re-ranker, and the host is the model whose candidate masks it chooses among. The tuned
rule, its baseline, is the best simple rule for choosing a candidate. A leak is a test image that a
model was trained on, or that was used to select its checkpoint.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from hdc_venice.data.registry import BENCHMARKS
from hdc_venice.metrics.bootstrap import Estimate
from hdc_venice.metrics.summary import beats_always_none
from hdc_venice.report.glossary import BENCHMARK_TITLES, METRIC_DESCRIPTIONS
from hdc_venice.report.overwriting import require_replaceable
from hdc_venice.utils.files import open_atomic

type Metrics = Mapping[str, Any]

LATEX_COMMENT = "% Written by hdc-venice. Needs the booktabs package."
# Maps each metric that counts leaked images to the verb in "trained on 3 of these images".
LEAK_VERBS = {"seen_images": "trained", "selection_images": "selected"}


class ColumnGroup(NamedTuple):
    title: str
    column_count: int


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    label_column_count: int  # The number of leading columns that identify a row.
    groups: Sequence[ColumnGroup] = ()  # Titles that span the value columns, from left to right.

    @property
    def flat_header(self) -> list[str]:
        """The header for formats with one header row: each name follows its group's title."""
        titles = [group.title for group in self.groups for _ in range(group.column_count)]
        header = self.header.copy()
        for index, title in enumerate(titles, self.label_column_count):
            header[index] = f"{title} {header[index]}"
        return header

    def to_text(self, table_format: str = "simple") -> str:
        """Format the table in one of `tabulate`'s formats."""
        value_column_count = len(self.header) - self.label_column_count
        alignments = ["left"] * self.label_column_count + ["right"] * value_column_count
        return tabulate(
            self.rows, self.flat_header, table_format, disable_numparse=True, colalign=alignments
        )

    def to_csv(self) -> str:
        # A spreadsheet would evaluate a cell that starts like a formula, so prefix it with a quote.
        rows = [self.flat_header, *self.rows]
        # The negative lookahead exempts negative numbers.
        formula_start = re.compile(r"^(?=\s*[=+@-])(?!-\d+\.\d+\Z)")
        escaped_rows = [[formula_start.sub("'", cell) for cell in row] for row in rows]
        buffer = io.StringIO()
        csv.writer(buffer).writerows(escaped_rows)
        return buffer.getvalue()

    def to_latex(self) -> str:
        body = self._replace(groups=()).to_text("latex_booktabs")
        # LaTeX would parse a row's leading bracket or star as part of the line break before it.
        begin, top_rule, *lines = re.sub(r"(?m)^ (?=[\[*])", " {}", body).split("\n")
        group_lines = self._format_latex_groups() if self.groups else []
        return "\n".join([LATEX_COMMENT, begin, top_rule, *group_lines, *lines, ""])

    def _format_latex_groups(self) -> list[str]:
        """Return the row of group titles, and the rules below them."""
        cells = [""] * self.label_column_count
        rules = []
        start = self.label_column_count + 1
        for group in self.groups:
            title = group.title.translate(str.maketrans(LATEX_ESCAPE_RULES))
            cells.append(rf"\multicolumn{{{group.column_count}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + group.column_count - 1}}}")
            start += group.column_count
        return [" & ".join(cells) + r" \\", " ".join(rules)]


def require_replaceable_table(stem: Path, label_columns: Sequence[str]) -> None:
    """Raise `InputError` if `<stem>.csv` or `<stem>.tex` exists and is not one of our tables."""
    header_pattern = r"\s*[,&]\s*".join([*label_columns, "samples"])
    pattern = rf"\A({LATEX_COMMENT}|(\\begin\{{tabular\}}.*\s+\\toprule\s+)?{header_pattern})"
    for path in (Path(f"{stem}.csv"), Path(f"{stem}.tex")):
        require_replaceable(path, pattern)


def write_table_files(stem: Path, combined_table: Table, paper_table: Table) -> None:
    """Write `combined_table` to `<stem>.csv` for programs, and `paper_table` to `<stem>.tex`."""
    require_replaceable_table(stem, combined_table.header[: combined_table.label_column_count])
    for suffix, text in ((".csv", combined_table.to_csv()), (".tex", paper_table.to_latex())):
        with open_atomic(f"{stem}{suffix}") as file:
            file.write(text.encode(errors="replace"))


def format_cell(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def build_paper_table[Labels: tuple[str, ...]](
    rows: Mapping[Labels, Mapping[str, Metrics]],
    label_columns: Sequence[str],
    format_value: Callable[[Any], str] = format_cell,
    list_metrics: Callable[[Metrics], Sequence[str]] | None = None,
) -> Table:
    """Lay results out as papers do: a row for each model, and a column group for each dataset.

    Each group has its benchmark's own metrics, except those that are None in every row.

    Args:
        rows: maps a row's cells in `label_columns` to its metrics by dataset name.
        format_value: formats a metric that is not None. It may be, say, a list over seeds.
        list_metrics: names the columns of one result, instead of `list_benchmark_metrics`.
    """
    list_metrics = list_metrics or list_benchmark_metrics
    groups = []
    columns = []
    for dataset_name in sort_dataset_names(name for row in rows.values() for name in row):
        results = [row[dataset_name] for row in rows.values() if dataset_name in row]
        metric_names = dict.fromkeys(name for metrics in results for name in list_metrics(metrics))
        groups.append(ColumnGroup(format_dataset_title(dataset_name), len(metric_names)))
        columns += [(dataset_name, metric_name) for metric_name in metric_names]
    cell_rows = []
    leak_notes = []
    for labels, row in rows.items():
        values = [row.get(dataset_name, {}).get(name) for dataset_name, name in columns]
        cells = [format_cell(None) if value is None else format_value(value) for value in values]
        cell_rows.append([*labels, *cells])
        notes = {format_dataset_title(name): _describe_leaks(row[name]) for name in row}
        leak_notes.append("; ".join(f"{title}: {note}" for title, note in notes.items() if note))
    header = [*label_columns, *(metric_name for _, metric_name in columns)]
    return _append_caution_column(Table(header, cell_rows, len(label_columns), groups), leak_notes)


def sort_dataset_names(names: Iterable[str]) -> list[str]:
    """Drop repeats, and put benchmarks first in the papers' order: val, testA, testB."""
    ranks = {name: rank for rank, name in enumerate(BENCHMARKS)}
    return sorted(dict.fromkeys(names), key=lambda name: ranks.get(name, len(ranks)))


def format_dataset_title(name: str) -> str:
    """Return "RefCOCO+ testA" for hdc_refcoco+_testA, and a custom dataset's name unchanged."""
    benchmark, _, split = name.removeprefix("hdc_").rpartition("_")
    return f"{BENCHMARK_TITLES.get(benchmark, benchmark)} {split}" if name in BENCHMARKS else name


def list_benchmark_metrics(metrics: Metrics) -> list[str]:
    """Return the names of the metrics that the benchmark's papers report, and that have a value."""
    if "mRR" in metrics:
        names = ["mIoU", "mRR", "rIoU"]
    elif "Acc" in metrics:
        names = ["oIoU", "mIoU", "Acc"]
    elif "mIoU" in metrics:
        names = ["oIoU", "mIoU"]
    elif metrics.get("N-acc") is None:
        names = ["gIoU", "cIoU"]
    else:
        names = ["gIoU", "cIoU", "N-acc", "T-acc", "C-acc"]
    return [name for name in names if metrics.get(name) is not None]


def build_combined_table[Labels: tuple[str, ...]](
    rows: Mapping[Labels, Metrics], label_columns: Sequence[str]
) -> Table:
    """Build a table of all metrics, with a row for each run and dataset.

    Args:
        rows: maps a row's cells in `label_columns` to its metrics.
    """
    leak_notes = [_describe_leaks(metrics) for metrics in rows.values()]
    return _append_caution_column(_build_table(rows, label_columns), leak_notes)


def build_metrics_table(rows: Mapping[str, Metrics]) -> Table:
    """Build a table with one label column. Rows without samples are omitted."""
    nonempty_rows = {(label,): metrics for label, metrics in rows.items() if metrics["samples"]}
    return _build_table(nonempty_rows, [""])


def _append_caution_column(table: Table, leak_notes: Sequence[str]) -> Table:
    """Add a column of `leak_notes`, if there are any, so that a copied table keeps them."""
    if not any(leak_notes):
        return table
    annotated_rows = [[*row, note] for row, note in zip(table.rows, leak_notes, strict=True)]
    return table._replace(header=[*table.header, "caution"], rows=annotated_rows)


def _describe_leaks(metrics: Metrics) -> str:
    return "; ".join(
        f"{verb} on {metrics[key]} of these images"
        for key, verb in LEAK_VERBS.items()
        if key in metrics
    )


def _build_table[Labels: tuple[str, ...]](
    rows: Mapping[Labels, Metrics], label_columns: Sequence[str]
) -> Table:
    visible_rows = {}
    for labels, metrics in rows.items():
        hidden_keys = ("gIoU", "cIoU") if _has_refcoco_aliases(metrics) else ()
        visible_rows[labels] = {key: metrics[key] for key in metrics if key not in hidden_keys}
    present_keys = {key for metrics in visible_rows.values() for key in metrics}
    metric_columns = [key for key in METRIC_DESCRIPTIONS if key in present_keys]
    cell_rows = []
    for labels, metrics in visible_rows.items():
        metric_cells = [format_cell(metrics.get(key)) for key in metric_columns]
        cell_rows.append([*labels, *metric_cells])
    return Table([*label_columns, *metric_columns], cell_rows, len(label_columns))


def _has_refcoco_aliases(metrics: Metrics) -> bool:
    """Whether mIoU and oIoU are other names for gIoU and cIoU.

    Ref-ZOM, which has `Acc`, and R-RefCOCO, which has `mRR`, define them differently.
    """
    return "mIoU" in metrics and not metrics.keys() & {"Acc", "mRR"}


def get_model_rows(metrics: Metrics) -> dict[str, Metrics]:
    """Return the model's metrics by row label. With Venice, add those of its baselines."""
    venice_metrics = metrics.get("venice")
    if not venice_metrics:
        return {"model": metrics}
    return {
        "model alone": venice_metrics["default"],
        "with a tuned rule": venice_metrics["rule"],
        "with Venice": metrics,
        "best candidate": venice_metrics["oracle"],
    }


def get_target_count_rows(metrics: Metrics) -> dict[str, Metrics]:
    """Return the breakdown by number of targets, by row label."""
    labels = {"none": "no target", "one": "one target", "several": "several targets"}
    return {labels[key]: row for key, row in metrics["by_targets"].items() if row["samples"]}


def get_main_metric_name(metrics: Metrics) -> str:
    return "mIoU" if _has_refcoco_aliases(metrics) else "gIoU"


def format_venice_gains(metrics: Metrics) -> str:
    venice_metrics = metrics["venice"]
    model_gain = Estimate(venice_metrics["gain"], *venice_metrics["gain_interval"])
    rule_gain = Estimate(
        venice_metrics["gain_over_rule"], *venice_metrics["gain_over_rule_interval"]
    )
    return (
        f"Venice's gain in {get_main_metric_name(metrics)}, with 95% intervals: {model_gain} over "
        f"the model, {rule_gain} over the rule."
    )


def list_warnings(metrics: Metrics) -> list[str]:
    """Return warnings about anything that makes the metrics misleading."""
    warnings = []
    if not beats_always_none(metrics):
        warnings.append("This model is no better than predicting no target for every expression.")
    if metrics.get("seen_images"):
        warnings.append(
            f"The model has learnt from {metrics['seen_images']} of these images, so its scores "
            "are too high."
        )
    if metrics.get("selection_images"):
        warnings.append(
            f"This checkpoint was selected by its score on {metrics['selection_images']} of these "
            "images, so its scores are too high."
        )
    if metrics.get("with_boxes"):
        warnings.append(
            f"{metrics['with_boxes']} samples have boxes for targets, so only their extent is "
            "scored."
        )
    return warnings


def format_results(dataset_name: str, metrics: Metrics) -> str:
    """Return the text that `test` prints for one dataset."""
    rows = get_model_rows(metrics)
    rows |= {f"- {label}": row for label, row in get_target_count_rows(metrics).items()}
    if "venice" in metrics:  # The breakdown is of Venice's predictions, so it follows that row.
        rows["best candidate"] = rows.pop("best candidate")
    lines = [
        f"{dataset_name} ({metrics['protocol']} protocol)",
        build_metrics_table(rows).to_text(),
        *list_warnings(metrics),
    ]
    if "venice" in metrics:
        lines.append(format_venice_gains(metrics))
    return "\n".join(lines)


def format_analysis(metrics: Metrics) -> str:
    """Return the text that `venice analyze` prints: a table, and whether to use Venice."""
    rate_columns = {
        "change_on_failures": "on failures",
        "interventions": "switched %",
        "harmful_switches": "harmful %",
        "gap_closed": "gap closed %",
    }
    rows = []
    for name, effect in {**metrics["baselines"], "Venice": metrics["venice"]}.items():
        iou_change = Estimate(effect["change"], *effect["intervals"]["change"])
        rows.append([name, iou_change, *map(effect.get, rate_columns)])
    header = ["", "change in mIoU (95%)", *rate_columns.values()]
    host = metrics["host"]
    summary = (
        f"{metrics['samples']} samples on {metrics['images']} images that Venice had not seen. "
        f"The host scores {host['mIoU']:.2f} mIoU and its best candidates {host['best']:.2f}. It "
        f"fails on {host['failure_rate']:.1f}%."
    )
    table = tabulate(rows, header, floatfmt=".2f", missingval="n/a")
    return "\n".join([summary, table, _format_recommendation(metrics)])


def _format_recommendation(metrics: Metrics) -> str:
    if not _is_above_zero(metrics["venice"]["intervals"]["change"]):
        return "Leave Venice off: it shows no clear gain."
    unbeaten_baselines = [
        name
        for name, effect in metrics["baselines"].items()
        if not _is_above_zero(effect["venice_lead_interval"])
    ]
    if unbeaten_baselines:
        return f"Venice gains, but is not clearly ahead of: {', '.join(unbeaten_baselines)}."
    return "Switch Venice on: it gains, and is clearly ahead of every baseline."


def _is_above_zero(interval: Sequence[float]) -> bool:
    low, _ = interval
    return low > 0
