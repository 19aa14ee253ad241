"""The re-ranker's losses: equation 11 of the Venice-H1 paper, and the objectives of its table 5.

The gate loss trains the prediction that the re-ranked model fails on a sample. The gain loss trains
the prediction of each candidate mask's IoU minus that of the model's own mask.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.venice.candidates import masked_argmax

FOCAL_GAMMA = 2
LISTNET_TEMPERATURE = 0.1
LABEL_SMOOTHING = 0.05
PADDING_LOGIT = -1e4  # Finite, so that a zero target times its log probability is 0 and not NaN.


def gate_loss(logits: Tensor, is_failure: Tensor, positive_weight: float) -> Tensor:
    """Return the focal loss between (B) failure `logits` and (B) bool labels."""
    signed_logits = torch.where(is_failure, logits, -logits)
    weights = torch.where(is_failure, positive_weight, 1.0)
    return (weights * (-signed_logits).sigmoid() ** FOCAL_GAMMA * F.softplus(-signed_logits)).mean()


def gain_loss(
    gains: Tensor, gt_gains: Tensor, valid: Tensor, is_failure: Tensor, objective: str, beta: float
) -> Tensor:
    """Return the loss between (B, N) predicted and true gains, over the `valid` candidates.

    Args:
        is_failure: (B) bool. The "cross_entropy" objective uses only these samples.
        objective: one of `recipe.OBJECTIVES`.
        beta: the error at which the smooth L1 loss becomes linear, for "regression".
    """
    if objective == "regression":
        errors = F.smooth_l1_loss(gains, gt_gains, reduction="none", beta=beta)
        return (errors * valid).sum() / valid.sum()
    log_probabilities = gains.masked_fill(~valid, PADDING_LOGIT).log_softmax(1)
    if objective == "listnet":
        targets = (gt_gains / LISTNET_TEMPERATURE).masked_fill(~valid, PADDING_LOGIT).softmax(1)
        return F.kl_div(log_probabilities, targets, reduction="batchmean")
    one_hot = F.one_hot(masked_argmax(gt_gains, valid), valid.shape[1])
    targets = (1 - LABEL_SMOOTHING) * one_hot + LABEL_SMOOTHING * valid / valid.sum(1, keepdim=True)
    sample_losses = -(targets * log_probabilities).sum(1)
    return (sample_losses * is_failure).sum() / is_failure.sum().clamp(min=1)
