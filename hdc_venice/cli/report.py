"""`report`: an HTML page about the results of one or more runs."""

import argparse
from pathlib import Path

from hdc_venice.cli.common import (
    DATASET_HELP,
    Commands,
    add_command,
    add_device_argument,
    add_import_argument,
)

# The number of samples per test set that are run again to plot the gate of the Venice re-ranker,
# which decides whether to replace the model's mask.
DEFAULT_VENICE_SAMPLES = 3000


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "report", run_report, "report output/demo other_model.jsonl")
    add_import_argument(parser)
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="the output directory of a tested run, any model's predictions file, or a directory "
        "with one such file for each split. The first is compared with the others",
    )
    parser.add_argument(
        "--dataset",
        help=f"the dataset of the predictions files: {DATASET_HELP} (default: the runs' dataset "
        "that has the same ids)",
    )
    parser.add_argument(
        "--protocol",
        choices=["official", "original"],
        help="how to score the predictions files on --dataset (default: as the runs on it were, "
        "or else as `score` does)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        help="the .html file to write (default: report.html in the first run's directory)",
    )
    parser.add_argument(
        "--venice-samples",
        type=int,
        default=DEFAULT_VENICE_SAMPLES,
        help="the number of samples of each test set to rerun for the plots of Venice's gate. 0 "
        f"skips those plots (default: {DEFAULT_VENICE_SAMPLES})",
    )
    add_device_argument(parser)


def run_report(args: argparse.Namespace) -> None:
    """Write an HTML page that compares runs or predictions files, with its tables and plots."""
    from hdc_venice.engine.reporting import generate_report

    output_path = generate_report(
        args.runs, args.output, args.device, args.venice_samples, args.dataset, args.protocol
    )
    print(output_path)
