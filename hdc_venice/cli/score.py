"""`score`: the metrics of a predictions file."""

import argparse
import json

from hdc_venice.cli.common import DATASET_HELP, Commands, add_command, add_import_argument


def add_commands(commands: Commands) -> None:
    example = "score --dataset hdc_grefcoco_val --predictions predictions.jsonl"
    parser = add_command(commands, "score", run_score, example)
    add_import_argument(parser)
    parser.add_argument("--dataset", required=True, help=DATASET_HELP)
    parser.add_argument(
        "--predictions",
        required=True,
        help="a .jsonl file with one prediction for each sample of the dataset",
    )
    parser.add_argument(
        "--protocol",
        choices=["official", "original"],
        help="compare masks as the benchmark's official evaluator does, or at the image's "
        "original size (default: official for benchmarks, original for custom datasets)",
    )


def run_score(args: argparse.Namespace) -> None:
    """Print the metrics of any model's predictions, as JSON."""
    from hdc_venice import metrics

    print(json.dumps(metrics.score_predictions(args.dataset, args.predictions, args.protocol)))
