"""The arguments of the commands `train` and `test`."""

import argparse
import functools

from hdc_venice.cli.common import (
    Commands,
    add_cluster_arguments,
    add_command,
    add_import_argument,
    add_overrides_argument,
)


def add_commands(commands: Commands) -> None:
    config_flag = "--config-file configs/grefcoco/hdc_swin_tiny.yaml"
    for name, handler, example in (
        ("train", run_train, f"train {config_flag} --num-gpus 8 MODEL.VENICE.ENABLED True"),
        ("test", run_test, f"test {config_flag} MODEL.WEIGHTS output/model_final.pth"),
    ):
        parser = add_command(commands, name, handler, example)
        parser.add_argument(
            "--config-file",
            required=True,
            help="a YAML file, or the name of a packaged config, such as "
            "grefcoco/hdc_swin_tiny.yaml",
        )
        parser.add_argument(
            "--resume",
            action="store_true",
            help="resume training from the newest checkpoint in OUTPUT_DIR (no effect when "
            "testing)",
        )
        parser.add_argument(
            "--eval-only",
            action="store_true",
            help="test without training, as the `test` command does",
        )
        add_cluster_arguments(parser)
        add_import_argument(parser)
        add_overrides_argument(parser)


def run_train(args: argparse.Namespace) -> None:
    """Train HDC, fit Venice if MODEL.VENICE.ENABLED is True, and test."""
    _launch_command(args, eval_only=args.eval_only)


def run_test(args: argparse.Namespace) -> None:
    """Test MODEL.WEIGHTS, with MODEL.VENICE.WEIGHTS if set."""
    _launch_command(args, eval_only=True)


def _launch_command(args: argparse.Namespace, *, eval_only: bool) -> None:
    import torch

    from hdc_venice.engine.command import load_command_config, run_job
    from hdc_venice.engine.launch import launch_job
    from hdc_venice.utils.distributed import Cluster

    cfg = load_command_config(
        args.config_file, args.overrides, eval_only=eval_only, num_processes=args.num_gpus
    )
    job = functools.partial(
        run_job, cfg, eval_only=eval_only, resume=args.resume, trainer_class=args.trainer
    )
    launch_job(job, Cluster.from_args(args), torch.device(cfg.MODEL.DEVICE), args.modules)
