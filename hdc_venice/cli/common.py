"""Parser builders and arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
DATASET_HELP = "a .jsonl file, or a registered name, such as hdc_grefcoco_val"


def add_command(
    commands: Commands, name: str, handler: Callable[[argparse.Namespace], None], example: str
) -> argparse.ArgumentParser:
    """Add a command whose help text is the docstring of `handler`.

    Args:
        example: a command line for the help text, without the program's name.
    """
    parser = commands.add_parser(
        name,
        help=handler.__doc__,
        description=handler.__doc__,
        epilog=f"example:\n  hdc-venice {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=handler)
    return parser


def add_group(commands: Commands, name: str, help_text: str, example: str) -> Commands:
    """Add a command that has subcommands, and return the object to add those to."""
    parser = commands.add_parser(
        name, help=help_text, description=help_text, epilog=f"example: hdc-venice {example}"
    )
    return parser.add_subparsers(metavar="COMMAND", required=True)


def add_model_arguments(parser: argparse.ArgumentParser, default_model: str = "hdc-open") -> None:
    parser.add_argument(
        "--weights",
        default=default_model,
        help="a name from `hdc-venice models`, a model file, or hf://owner/repository "
        f"(default: {default_model})",
    )
    venice_group = parser.add_mutually_exclusive_group()
    venice_group.add_argument(
        "--venice",
        help="a Venice re-ranker file that was fitted for these weights, or hdc-open, starter "
        "or starter-sam for the one that ships with that model",
    )
    venice_group.add_argument(
        "--no-venice",
        dest="venice",
        action="store_const",
        const=False,
        help="use no Venice re-ranker (the default)",
    )
    add_import_argument(parser)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module or .py file first, to register your own parts, config keys "
        "or datasets (repeatable)",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus",
        type=int,
        default=1,
        help="the number of processes on each machine, one per GPU (default: 1)",
    )
    parser.add_argument(
        "--num-machines", type=int, default=1, help="the number of machines (default: 1)"
    )
    parser.add_argument(
        "--machine-rank", type=int, default=0, help="this machine's rank, from 0 (default: 0)"
    )
    parser.add_argument(
        "--dist-url",
        default="auto",
        help="tcp://HOST:PORT of the first machine, needed with several machines",
    )


def add_overrides_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY VALUE",
        help="config keys to override, such as SOLVER.BASE_LR 0.0001",
    )


def add_output_argument(
    parser: argparse.ArgumentParser, help_text: str, default: str | None = None
) -> None:
    """Add `--output`, which is required unless it has a `default`."""
    if default:
        help_text += f" (default: {default})"
    parser.add_argument(
        "--output", type=Path, default=default, required=not default, help=help_text
    )
