"""`demo`: a whole run, from training to the report, on generated scenes.

The run also fits Venice, the re-ranker of the model's candidate masks. `starter` is a small
pretrained model that ships with the package.
"""

import argparse

from hdc_venice.cli import report
from hdc_venice.cli.common import (
    Commands,
    add_command,
    add_device_argument,
    add_output_argument,
    add_overrides_argument,
)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "demo", run_demo, "demo --output output/demo")
    add_output_argument(
        parser,
        "the output directory. If it already holds a run, that run is resumed",
        "output/demo",
    )
    parser.add_argument(
        "--scenes",
        type=int,
        default=10_000,
        help="the number of training scenes, unless they exist already (default: 10000)",
    )
    add_device_argument(parser)
    add_overrides_argument(parser)


def run_demo(args: argparse.Namespace) -> None:
    """Run the starter model on example images, then train and test a small HDC on drawn shapes."""
    from hdc_venice.devices import choose_device
    from hdc_venice.engine.demo import run_demo_pipeline
    from hdc_venice.engine.reporting import generate_report

    device = choose_device(args.device)
    overlay_directory = run_demo_pipeline(args.output, args.scenes, device, args.overrides)
    report_path = generate_report([args.output], None, str(device), report.DEFAULT_VENICE_SAMPLES)
    print(f"Overlays: {overlay_directory}\nReport: {report_path}")
