"""`venice cache`, `venice fit` and `venice analyze`.

Venice re-ranks the candidate masks of another model, the host. A cache holds the features and IoUs
of those masks, a recipe is Venice's training settings, and the gate is the set of thresholds above
which Venice replaces the host's prediction.
"""

import argparse
import functools
import sys
from pathlib import Path

from hdc_venice.cli.common import (
    DATASET_HELP,
    Commands,
    add_cluster_arguments,
    add_command,
    add_device_argument,
    add_group,
    add_import_argument,
    add_output_argument,
)
from hdc_venice.utils.errors import InputError


def add_commands(commands: Commands) -> None:
    example = "venice cache --weights model_final.pth --dataset held_out.jsonl --output cache"
    group = add_group(
        commands,
        "venice",
        "Fit and analyze Venice, which re-ranks the candidate masks of another model (the host).",
        example,
    )

    parser = add_command(group, "cache", run_venice_cache, example)
    host_options = parser.add_mutually_exclusive_group(required=True)
    host_options.add_argument("--weights", help="use this HDC model file as the host")
    host_options.add_argument(
        "--host",
        metavar="MODULE:FUNCTION",
        help="use your own function as the host. It takes a list of records and returns Candidates",
    )
    parser.add_argument("--dataset", required=True, help=DATASET_HELP)
    parser.add_argument(
        "--batch", type=int, default=8, help="the number of expressions per batch (default: 8)"
    )
    add_output_argument(parser, "the cache directory. An unfinished cache in it is resumed")
    add_device_argument(parser)
    add_cluster_arguments(parser)
    add_import_argument(parser)

    parser = add_command(group, "fit", run_venice_fit, "venice fit cache --output venice_final.pth")
    _add_cache_and_recipe_arguments(parser)
    add_output_argument(parser, "the .pth file for the fitted Venice")

    parser = add_command(
        group, "analyze", run_venice_analyze, "venice analyze cache --folds 4 --output analysis"
    )
    _add_cache_and_recipe_arguments(parser)
    mode_options = parser.add_mutually_exclusive_group()
    mode_options.add_argument(
        "--venice",
        help="analyze this fitted Venice file, on the cached images that it was not fitted on",
    )
    mode_options.add_argument(
        "--folds",
        type=int,
        default=4,
        help="without --venice, cross-validate the recipe in this many folds (default: 4)",
    )
    add_output_argument(parser, "the directory for analysis.json and the plots")


def _add_cache_and_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "caches",
        nargs="+",
        type=Path,
        metavar="cache",
        help="directories written by `venice cache`, all with the same host",
    )
    parser.add_argument(
        "--config-file",
        help="a YAML file with Venice's settings (its recipe), such as venice/paper.yaml",
    )
    parser.add_argument(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override one setting, as in --set MODEL.VENICE.EPOCHS 5 (repeatable)",
    )
    add_device_argument(parser)


def run_venice_cache(args: argparse.Namespace) -> None:
    """Run a host model over a dataset, and store the features and IoUs of its candidate masks."""
    if args.batch < 1:
        raise InputError(f"--batch must be at least 1, got {args.batch}")
    if args.host:
        _cache_host_function(args)
    else:
        _cache_hdc_model(args)


def _cache_host_function(args: argparse.Namespace) -> None:
    if args.device or args.num_gpus > 1 or args.num_machines > 1:
        raise InputError(
            "--host runs in one process, and your function chooses its device. Omit --device, "
            "--num-gpus and --num-machines"
        )
    from hdc_venice.venice.fitting.host_check import import_host_function
    from hdc_venice.venice.fitting.records import cache_dataset

    sys.path.insert(0, "")  # As with `python -m`, the module may be in the working directory.
    cache_dataset(import_host_function(args.host), args.dataset, args.output, batch_size=args.batch)


def _cache_hdc_model(args: argparse.Namespace) -> None:
    from hdc_venice.devices import choose_device
    from hdc_venice.engine import pipeline
    from hdc_venice.engine.launch import launch_job
    from hdc_venice.utils.distributed import Cluster

    device = choose_device(args.device)
    job = functools.partial(
        pipeline.cache_candidates, args.weights, args.dataset, args.output, args.batch, device
    )
    launch_job(job, Cluster.from_args(args), device, args.modules)


def run_venice_fit(args: argparse.Namespace) -> None:
    """Fit Venice on cached features, and tune its gate on held-out images."""
    from hdc_venice.devices import choose_device
    from hdc_venice.venice import Cache, Recipe, fit

    if args.output.exists():
        raise InputError(f"{args.output}: already exists. Remove it, or choose another name")
    recipe = Recipe.from_file(args.config_file, args.set)
    venice = fit(Cache.open(*args.caches), recipe, device=choose_device(args.device))
    venice.save(args.output)
    print(venice.summary)


def run_venice_analyze(args: argparse.Namespace) -> None:
    """Measure what Venice gains over the host and the baselines. Writes JSON and plots."""
    from hdc_venice.devices import choose_device
    from hdc_venice.report.plot_files import write_analysis
    from hdc_venice.report.tables import format_analysis
    from hdc_venice.venice import Cache, Recipe, Venice
    from hdc_venice.venice.analysis.summary import analyze_cache

    if args.venice and (args.config_file or args.set):
        raise InputError(
            "a fitted Venice stores its recipe, so --venice takes no --config-file or --set"
        )
    recipe = Recipe.from_file(args.config_file, args.set)
    cache = Cache.open(*args.caches)
    venice = Venice.load(args.venice) if args.venice else None
    analysis = analyze_cache(
        cache, venice, recipe=recipe, num_folds=args.folds, device=choose_device(args.device)
    )
    write_analysis(cache, analysis, args.output)
    print(format_analysis(analysis.metrics))
