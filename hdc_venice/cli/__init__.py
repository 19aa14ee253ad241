"""The `hdc-venice` program. A command's module imports torch and numpy only when it runs."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence

from hdc_venice import __version__
from hdc_venice.cli import (
    data,
    demo,
    deploy,
    import_weights,
    models,
    predict,
    report,
    score,
    sweep,
    train,
    venice,
)
from hdc_venice.utils.allocator import reuse_freed_memory
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.logging import set_up_logging, silence_closed_pipes
from hdc_venice.utils.modules import import_modules
from hdc_venice.utils.signals import StopRequested, handle_stop_signals, raise_stop

# Each module has `add_commands`. `--help` lists the commands in this order.
_COMMAND_MODULES = (
    predict,
    models,
    demo,
    train,
    sweep,
    score,
    data,
    venice,
    import_weights,
    report,
    deploy,
)
_INPUT_ERROR_STATUS = 2
_SIGPIPE_STATUS = 141  # What a shell reports for a process that SIGPIPE ended.


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hdc-venice",
        description="Segment everything that an expression refers to, with HDC and Venice-H1.",
        epilog="Start with `hdc-venice predict`. Each command's --help shows an example.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None, *, trainer: type | None = None) -> int:
    """Run a command and return its exit status.

    `train` and `test` use the class `trainer`, if given, instead of `Trainer`.
    """
    args = build_parser().parse_args(arguments, argparse.Namespace(trainer=trainer, modules=[]))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    set_up_logging()
    reuse_freed_memory()
    atexit.register(_skip_gc_at_exit)
    try:
        with handle_stop_signals(raise_stop):
            import_modules(args.modules)
            args.run(args)
        sys.stdout.flush()  # Raise `BrokenPipeError` here, and not at interpreter exit.
    except (InputError, OSError, ModuleNotFoundError) as error:
        if isinstance(error, BrokenPipeError) and silence_closed_pipes():
            return _SIGPIPE_STATUS
        print(f"error: {error}", file=sys.stderr)
        return _INPUT_ERROR_STATUS
    except StopRequested as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    return 0


def _skip_gc_at_exit() -> None:
    """Skip the final garbage collection, which takes about a second.

    With Triton loaded it must run, or Triton reports its objects as leaks.
    """
    if "triton" not in sys.modules:
        gc.freeze()
