"""Scoring: a few counts per sample, and each benchmark's metrics computed from them."""

from hdc_venice.metrics.predictions import score_predictions
from hdc_venice.metrics.scorer import RlePrediction, Scorer

__all__ = ["RlePrediction", "Scorer", "score_predictions"]
