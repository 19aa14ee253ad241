"""HDC's trainer with a loss, a hook and a metrics writer of your own. It still resumes exactly.

python examples/custom_trainer.py --config-file base.yaml [--resume] [KEY VALUE ...]
"""

import csv
import sys

import hdc_venice.d2  # noqa: F401  # With torch 2.16 and later, this must precede detectron2.

# isort: split
import torch
from detectron2.engine import HookBase
from detectron2.utils.events import EventWriter, get_event_storage

from hdc_venice import engine
from hdc_venice.cli import main

UPDATE_RATE = 0.01  # The weight of the newest step in the moving average.
SMOOTHNESS_WEIGHT = 0.1


class WeightAverage(HookBase):
    """A moving average of the trained weights. Each checkpoint holds what `state_dict` returns."""

    def __init__(self, weights):
        self.weights = weights
        self.averages = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def after_step(self):
        for average, weight in zip(self.averages, self.weights, strict=True):
            average.lerp_(weight, UPDATE_RATE)

    def state_dict(self):
        return {"averages": self.averages}

    def load_state_dict(self, state):
        for average, stored_average in zip(self.averages, state["averages"], strict=True):
            average.copy_(stored_average)


class CsvWriter(EventWriter):
    """Appends the latest scalars to a CSV file. A writer for MLflow would have this interface."""

    def __init__(self, path):
        self.path = path

    def write(self):
        with self.path.open("a", newline="") as file:
            scalars = get_event_storage().latest().items()
            csv.writer(file).writerows((step, name, value) for name, (value, step) in scalars)


class Trainer(engine.Trainer):
    def extra_losses(self, output, batch):
        """Penalize the masks' total variation. `batch.truth` has the ground truth."""
        probabilities = output.logits.sigmoid()
        variation = sum(probabilities.diff(dim=axis).abs().mean() for axis in (1, 2))
        return {"loss_smooth": SMOOTHNESS_WEIGHT * variation}

    def build_hooks(self):
        return [WeightAverage(self.trained), *super().build_hooks()]

    def build_writers(self):
        return [*super().build_writers(), CsvWriter(self.folder / "scalars.csv")]


if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], trainer=Trainer))
