"""`import-weights`: converting the files that the authors of HDC and Venice-H1 released."""

import argparse
from pathlib import Path

from hdc_venice.cli.common import Commands, add_command


def add_commands(commands: Commands) -> None:
    example = "import-weights CoHD_grefcoco_swin_tiny.pth cohd_tiny.pth"
    parser = add_command(commands, "import-weights", run_import_weights, example)
    parser.add_argument(
        "source", type=Path, help="an HDC (CoHD) or Venice checkpoint, or a Venice cache"
    )
    parser.add_argument(
        "target", type=Path, help="the file to write (a directory for a Venice cache)"
    )
    parser.add_argument(
        "--text-encoder", help="a directory with bert-base-uncased's tokenizer, for offline use"
    )


def run_import_weights(args: argparse.Namespace) -> None:
    """Convert a checkpoint or a feature cache of the HDC or Venice authors to our format."""
    from hdc_venice.deploy.import_weights import convert_released_file

    print(convert_released_file(args.source, args.target, args.text_encoder))
