import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from hdc_venice.venice.fitting.losses import gain_loss, gate_loss


def test_gain_loss_matches_torch():
    torch.manual_seed(0)
    gains = torch.randn(6, 4)
    gt_gains = torch.randn(6, 4)
    valid = torch.ones(6, 4, dtype=torch.bool)
    is_failure = torch.arange(6) < 4
    best_indices = gt_gains.argmax(1)[is_failure]
    divergences = kl_divergence(Categorical(logits=gt_gains / 0.1), Categorical(logits=gains))
    expected = {
        "cross_entropy": F.cross_entropy(gains[is_failure], best_indices, label_smoothing=0.05),
        "listnet": divergences.mean(),
    }
    actual = {
        objective: gain_loss(gains, gt_gains, valid, is_failure, objective, beta=1)
        for objective in expected
    }
    assert_close(actual, expected)


def test_gate_loss_stays_finite_in_float16():
    logits = torch.tensor([30.0, -30.0], dtype=torch.float16, requires_grad=True)
    loss = gate_loss(logits, torch.tensor([False, True]), positive_weight=3)
    loss.backward()
    assert loss.item() == pytest.approx(60)
    assert logits.grad.tolist() == pytest.approx([0.5, -1.5])
