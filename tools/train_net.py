#!/usr/bin/env python
"""`hdc-venice train` as a script to copy and change. examples/custom_trainer.py shows how."""

import sys

from hdc_venice import engine
from hdc_venice.cli import main


class Trainer(engine.Trainer):
    """Override `build_hooks`, `build_optimizer`, `extra_losses` and the like here."""


if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], trainer=Trainer))
