"""`serve` and `export`. Each needs the pip extra of the same name.

`hdc-open` (open vocabulary) and `starter` (fixed categories) are the names of pretrained models.
"""

import argparse
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

from hdc_venice.cli.common import Commands, add_command, add_model_arguments, add_output_argument
from hdc_venice.cli.predict import add_predictor_arguments, load_predictor
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.gc import pause_gc_for_startup


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", run_serve, "serve --port 7860")
    add_predictor_arguments(parser)
    parser.add_argument(
        "--port", type=int, default=7860, help="the port to listen on (default: 7860)"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: this machine only)"
    )
    parser.add_argument(
        "--examples",
        metavar="DATASET",
        help="show this dataset's first images as the examples in the browser",
    )
    parser = add_command(
        commands, "export", run_export, 'export --output open.onnx "the sky" "the left window"'
    )
    parser.add_argument(
        "expressions",
        nargs="*",
        metavar="EXPRESSION",
        help="build these into the graph of hdc-open. Other models take expressions at run time",
    )
    add_model_arguments(parser, default_model="hdc-open with expressions, and starter without")
    parser.set_defaults(weights=None)
    add_output_argument(parser, "the .onnx file to write")


def run_serve(args: argparse.Namespace) -> None:
    """Start a demo that runs in the browser, and a JSON API. Prints their address."""
    _require_extra("serve", "fastapi_offline", "python_multipart", "uvicorn")
    from hdc_venice.deploy.examples import read_examples
    from hdc_venice.deploy.serve import build_app, run_server

    examples = read_examples(args.examples)
    model_name = "/".join(Path(args.weights).parts[-2:])  # Clients do not see the full path.
    run_server(build_app(load_predictor(args), model_name, examples), args.host, args.port)


def run_export(args: argparse.Namespace) -> None:
    """Export the model, with or without Venice, as one ONNX file."""
    if args.output.suffix != ".onnx":
        raise InputError(f"{args.output}: the output's name must end in .onnx")
    _require_extra("export", "onnxscript")
    from hdc_venice.deploy.export import export_model

    # The exporter warns about torch's internals, which a user cannot act on.
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with pause_gc_for_startup(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        export_model(args.weights, args.venice, args.output, args.expressions)
    print(args.output)


def _require_extra(extra: str, *modules: str) -> None:
    """Raise `InputError` that names the pip `extra` if any of its `modules` is not installed."""
    missing_modules = [name for name in modules if not find_spec(name)]
    if missing_modules:
        raise InputError(
            f"this command needs {', '.join(missing_modules)}. In the project's directory, run "
            f'`pip install ".[{extra}]"`'
        )
