"""`sweep`: several configs over several seeds, and one table of their results."""

import argparse
from pathlib import Path

from hdc_venice.cli.common import (
    Commands,
    add_command,
    add_device_argument,
    add_import_argument,
    add_output_argument,
)


def add_commands(commands: Commands) -> None:
    example = "sweep baseline.yaml variant.yaml --seeds 0 1 2 --output output/sweep"
    parser = add_command(commands, "sweep", run_sweep, example)
    parser.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="a config file for each row of the table, or one .toml file that lists the rows, such "
        "as sweeps/hdc_table4.toml",
    )
    add_output_argument(parser, "the directory of the runs and the table. A sweep in it is resumed")
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[],
        metavar="SEED",
        help="run each row with these seeds (default: those of the .toml file, or 0 1 2)",
    )
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="set a config key in all rows, as in --set SOLVER.MAX_ITER 500 (repeatable)",
    )
    # The host is the model whose candidate masks the Venice re-ranker selects from. It is either
    # trained from a config, or represented by its cached outputs.
    host_options = parser.add_mutually_exclusive_group()
    host_options.add_argument(
        "--config-file", help="apply each row's changes to this config, instead of the file's own"
    )
    host_options.add_argument(
        "--cache",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="train no host, and fit only Venice on these directories from `venice cache`",
    )
    parser.add_argument(
        "--test-cache",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="with --cache, test on each of these (default: cross-validate in four folds)",
    )
    parser.add_argument(
        "--num-gpus",
        type=int,
        default=1,
        help="the number of processes of each training run, one per GPU (default: 1)",
    )
    add_device_argument(parser)
    add_import_argument(parser)


def run_sweep(args: argparse.Namespace) -> None:
    """Run several configs over several seeds, and write one table of means and spreads."""
    from hdc_venice.engine.sweep.command import run_sweep

    table = run_sweep(
        args.files,
        args.output,
        seeds=args.seeds,
        settings=dict(args.set),
        base_file=args.config_file,
        cache_directories=args.cache,
        test_directories=args.test_cache,
        device_name=args.device,
        num_processes=args.num_gpus,
        modules=args.modules,
        trainer_class=args.trainer,
    )
    print(table)
