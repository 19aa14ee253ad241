"""Hooks of HDC's trainer. detectron2's `EvalHook` and `BestCheckpointer` cannot resume exactly."""

import logging
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from hdc_venice.d2.evaluator import select_scalar_metrics
from hdc_venice.engine.data.splits import DatasetSubset
from hdc_venice.engine.evaluation import evaluate_dataset
from hdc_venice.engine.output_directory import BEST_FILE
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.metrics.summary import beats_always_none
from hdc_venice.prediction import logits_to_mask
from hdc_venice.visualization.overlay import draw_outline

logger = logging.getLogger(__name__)

VISUALIZATION_PERIOD = 500  # In steps.
NUM_VISUALIZED_SAMPLES = 4
# Subtracted from the score of a collapsed model, which is no better than always predicting "no
# target". gIoU and cIoU are percentages, so such a model ranks below all others.
COLLAPSE_PENALTY = 100


class Validation(HookBase):
    """Evaluates every `period` steps, saves the best model, and stops training early.

    Checkpoints store this hook's state under its class name, so the class cannot be renamed.

    Args:
        patience: the number of consecutive validations without improvement that ends training.
            0 disables early stopping.
    """

    def __init__(self, subset: DatasetSubset, period: int, patience: int) -> None:
        self.subset = subset
        self.period = period
        self.patience = patience
        self.num_stale_validations = 0

    def after_step(self) -> None:
        trainer = self.trainer
        if not trainer.is_due(self.period):
            return
        trainer.write_metrics()  # Raises before non-finite weights could be saved as the best.
        with trainer.checkpoint_on_stop(self):
            metrics = evaluate_dataset(
                trainer.cfg, trainer.model, self.subset, None, trainer.features
            )
        metrics = comm.all_gather(metrics)[0]  # Only the main process has them.
        self._log_metrics(metrics)

        score = _compute_selection_score(metrics)
        metadata = trainer.model.metadata.mark_selected(self.subset.pixel_keys)
        self.num_stale_validations += 1
        if score > trainer.best_score:
            trainer.best_score = score
            self.num_stale_validations = 0
            if comm.is_main_process():
                model_file = ModelFile("", trainer.model.state_dict(), metadata)
                model_file.write(trainer.folder / BEST_FILE)
        if self.patience and self.num_stale_validations >= self.patience:
            logger.info(
                f"Stopping, as the last {self.num_stale_validations} validations were no better."
            )
            trainer.has_converged = True
            # Record that the validation images chose the step at which training stops.
            trainer.model.metadata = metadata

    def state_dict(self) -> dict[str, Any]:
        return {"stale": self.num_stale_validations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.num_stale_validations = state["stale"]

    def _log_metrics(self, metrics: dict[str, Any]) -> None:
        scalars = select_scalar_metrics(metrics)
        summary = ", ".join(f"{name} {value:.2f}" for name, value in scalars.items())
        logger.info(f"After step {self.trainer.iter + 1}, on {self.subset.dataset.name}: {summary}")
        for name, value in scalars.items():
            self.trainer.storage.put_scalar(f"validation/{name}", value, smoothing_hint=False)


def _compute_selection_score(metrics: dict[str, Any]) -> float:
    """Return the score that selects the best model: gIoU, or a penalized cIoU if it collapsed.

    gIoU is the mean IoU of the samples. cIoU is the total intersection over the total union.
    """
    if beats_always_none(metrics):
        return metrics["gIoU"]
    return (metrics["cIoU"] or 0) - COLLAPSE_PENALTY


class PredictionVisualizer(HookBase):
    """Writes the ground truth and the prediction of a few training samples to TensorBoard."""

    @torch.no_grad()
    def after_step(self) -> None:
        if (self.trainer.iter + 1) % VISUALIZATION_PERIOD != 0:
            return
        model = self.trainer.model
        samples = self.trainer.last_batch[:NUM_VISUALIZED_SAMPLES]
        results = model.eval()(samples, instances=False)
        model.train()
        columns = []
        for sample, result in zip(samples, results, strict=True):
            image = sample["image"].permute(1, 2, 0).numpy()
            gt_mask = logits_to_mask(sample["mask"].float() - 0.5, image.shape[:2])
            predicted_mask = logits_to_mask(result["logits"], gt_mask.shape)
            if result["no_target"]:
                predicted_mask = np.zeros_like(predicted_mask)
            overlays = [draw_outline(image, gt_mask, "truth"), draw_outline(image, predicted_mask)]
            columns.append(np.vstack(overlays))
        visualization = np.hstack(columns).transpose(2, 0, 1)
        self.trainer.storage.put_image("truth above, prediction below", visualization)
