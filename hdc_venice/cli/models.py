"""`models`: the list of named models."""

import argparse

from hdc_venice.cli.common import Commands, add_command


def add_commands(commands: Commands) -> None:
    add_command(commands, "models", run_models, "models")


def run_models(args: argparse.Namespace) -> None:
    """List the models that --weights accepts by name."""
    from hdc_venice.hdc.checkpoint.model_zoo import DEFAULT_MODEL, MODELS

    for name, model in MODELS.items():
        print(f"{name} (the default)" if name == DEFAULT_MODEL else name)
        for field, text in model._asdict().items():
            print(f"  {field.title() + ':':9}{text}")
