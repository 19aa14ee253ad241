"""`predict`, and the predictor options that it shares with `serve`."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from hdc_venice.cli.common import (
    Commands,
    add_cluster_arguments,
    add_command,
    add_device_argument,
    add_model_arguments,
    add_output_argument,
)
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.gc import pause_gc_for_startup

if TYPE_CHECKING:
    from hdc_venice.predictor import Predictor


def add_commands(commands: Commands) -> None:
    example = 'predict --output masks photo.jpg "both dogs" "the cat"'
    parser = add_command(commands, "predict", run_predict, example)
    add_predictor_arguments(parser)
    add_output_argument(parser, "the directory for predictions.jsonl, masks and overlays")
    parser.add_argument(
        "--render",
        choices=["cutout", "blur", "overlay"],
        help="write the target on a transparent background, blurred or outlined. A video gives a "
        "video, with its audio (default: an overlay for each image or frame)",
    )
    parser.add_argument(
        "--invert",
        action="store_true",
        help="with --render cutout or blur, cut out or blur the background instead of the target",
    )
    parser.add_argument(
        "--no-pictures",
        action="store_true",
        help="write only predictions.jsonl and the files of --render",
    )
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        metavar="N",
        help="for a video, predict every Nth frame (default: 1)",
    )
    add_cluster_arguments(parser)
    parser.add_argument(
        "image", type=Path, help="an image, a directory, a video, a .jsonl file or a dataset's name"
    )
    parser.add_argument(
        "expressions",
        nargs="*",
        metavar="expression",
        help="the expressions, each in quotes. Omit for a dataset, which contains them",
    )


def add_predictor_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_device_argument(parser)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "int8"],
        default="float32",
        help="the precision. int8 is the fastest on a CPU, and bfloat16 on a GPU (default: "
        "float32)",
    )
    parser.add_argument(
        "--mask-threshold",
        type=float,
        default=0.5,
        metavar="P",
        help="a pixel is foreground if its probability is above P (default: 0.5)",
    )
    parser.add_argument(
        "--no-target-threshold",
        type=float,
        metavar="P",
        help="predict no target if its probability is above P, so 1 disables that "
        "(default: 0.5, which Venice may override)",
    )
    parser.add_argument(
        "--no-cleaning",
        action="store_true",
        help="keep small components, small holes and objects with a score near 0 in the masks",
    )


def load_predictor(args: argparse.Namespace) -> "Predictor":
    with pause_gc_for_startup():
        from hdc_venice.devices import DTYPES
        from hdc_venice.predictor import Predictor

        return Predictor(
            args.weights,
            args.venice,
            args.device,
            DTYPES[args.dtype],
            mask_threshold=args.mask_threshold,
            no_target_threshold=args.no_target_threshold,
            clean_masks=not args.no_cleaning,
        )


def run_predict(args: argparse.Namespace) -> None:
    """Segment what each expression refers to, and print one JSON line each. Rerun to resume."""
    from hdc_venice.inference.tasks import list_tasks

    if args.invert and args.render not in ("cutout", "blur"):
        raise InputError("--invert needs --render cutout or --render blur")
    task_list = list_tasks(
        args.image, args.expressions, args.every, includes_videos=bool(args.render)
    )
    with pause_gc_for_startup():
        from hdc_venice.devices import choose_device
        from hdc_venice.inference.runner import predict_tasks
        from hdc_venice.inference.visualizations import Rendering
        from hdc_venice.utils.distributed import Cluster, run_distributed

    args.device = choose_device(args.device)
    job = functools.partial(
        predict_tasks,
        functools.partial(load_predictor, args),
        task_list,
        args.output,
        saves_visualizations=not args.no_pictures,
        rendering=Rendering(args.render, args.invert) if args.render else None,
    )
    run_distributed(Cluster.from_args(args), job, args.device, args.modules)
