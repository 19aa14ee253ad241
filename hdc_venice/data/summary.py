"""The sample counts and the validation messages that the `data` commands print."""

import sys
from collections.abc import Iterable

from hdc_venice.data.record import Record, ValidationReport
from hdc_venice.data.registry import read_dataset
from hdc_venice.data.survey import validate_dataset
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import StrPath


def count_samples(records: Iterable[Record]) -> dict[str, int]:
    """Count the samples, their distinct images, and the samples of each special type."""
    image_paths = set()
    counts = dict.fromkeys(("samples", "images", "no_target", "multi_target", "with_boxes"), 0)
    for record in records:
        image_paths.add(record.image)
        counts["samples"] += 1
        if not record.targets:
            counts["no_target"] += 1
        if len(record.targets) > 1:
            counts["multi_target"] += 1
        if any(target.is_box for target in record.targets):
            counts["with_boxes"] += 1
    counts["images"] = len(image_paths)
    return counts


def summarize_dataset(name: StrPath, report: ValidationReport) -> dict[str, int]:
    """Validate a dataset into `report`, and return its sample counts and its error count."""
    dataset = read_dataset(name, report)
    validate_dataset(dataset, report)
    return count_samples(dataset) | {"faults": len(report.errors)}


def print_report_and_raise(report: ValidationReport, source: StrPath) -> None:
    """Print every warning and error to stderr, and raise `InputError` if there is an error."""
    for warning in report.warnings:
        print(f"note: {warning}", file=sys.stderr)
    for error in report.errors:
        print(f"fault: {error}", file=sys.stderr)
    if report.errors:
        noun = "fault" if len(report.errors) == 1 else "faults"
        raise InputError(f"{source}: has {len(report.errors)} {noun}")
