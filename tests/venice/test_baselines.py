import torch

from hdc_venice.venice.baselines import ScalarFeatures, tune_rule
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.hosts import from_mask
from tests.venice.samples import make_bar_logits


def test_tune_rule_learns_that_small_masks_mean_no_target():
    widths = torch.tensor([1, 9] * 20)
    logits = torch.from_numpy(make_bar_logits(widths.numpy()))
    candidates = from_mask(logits, torch.full((40,), -2.0))
    ious = candidates.compute_ious(logits > 0, gt_no_target=widths == 1)
    scalars = ScalarFeatures.from_features(compute_features(candidates))
    assert tune_rule(scalars, ious).select_candidates(scalars).tolist() == [1, 0] * 20
