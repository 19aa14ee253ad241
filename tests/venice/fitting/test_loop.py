"""Fitting the Venice re-ranker. With a closed gate, it never replaces a model's prediction."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.venice import Cache, Venice, fit, label
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.loop import VeniceFitter
from hdc_venice.venice.gate import CLOSED_GATE
from hdc_venice.venice.hosts import from_mask
from hdc_venice.venice.recipe import OBJECTIVES
from tests.support import DEVICES
from tests.venice.samples import TINY_RECIPE, make_candidates, make_labeled_samples


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_fit_learns_a_signal_from_numpy_arrays(objective, device, tmp_path):
    recipe = dataclasses.replace(TINY_RECIPE, objective=objective, mixed_precision=True)
    fit(Cache([make_labeled_samples(600)]), recipe, device=device).save(tmp_path / "venice.pth")
    venice = Venice.load(tmp_path / "venice.pth")
    candidates, gt_masks = make_candidates(300, seed=1)
    ious = candidates.compute_ious(torch.from_numpy(gt_masks), torch.zeros(300, dtype=torch.bool))
    default_ious = gather_candidates(ious, candidates.default)
    gains = gather_candidates(ious, venice(candidates).choice) - default_ious
    oracle_gains = ious.amax(1) - default_ious
    assert gains.sum() > 0.7 * oracle_gains.sum()


def test_fit_closes_the_gate_without_a_signal():
    """benchmarks/venice_noise.py measures the false positive rate on many more seeds."""
    for seed in range(10):
        cache = Cache([make_labeled_samples(300, seed, has_signal=False)])
        venice = fit(cache, dataclasses.replace(TINY_RECIPE, seed=seed))
        assert venice.gate == CLOSED_GATE
        assert "no clear gain" in venice.summary


def test_fitter_assigns_each_image_to_exactly_one_split():
    cache = Cache([make_labeled_samples(300)])
    fitter = VeniceFitter(cache, TINY_RECIPE)
    for train_indices, tune_indices in zip(fitter.train_indices, fitter.tune_indices, strict=True):
        splits = (train_indices, tune_indices, fitter.audit_indices)
        image_keys = torch.cat([cache.images[indices].unique() for indices in splits])
        assert sorted(image_keys.tolist()) == list(range(100))


def test_fit_reports_the_gain_on_the_audit_samples(fitted_venice):
    cache = Cache([make_labeled_samples(600)])
    audit_indices = VeniceFitter(cache, TINY_RECIPE).audit_indices
    selection = fitted_venice.select_from_features(cache.gather_features(audit_indices))
    gains = gather_candidates(cache.gt_gains[audit_indices], selection.choice)
    assert str(bootstrap_mean(gains, cache.images[audit_indices])) in fitted_venice.summary


def test_fit_does_not_train_or_tune_on_the_audit_samples(fitted_venice):
    samples = make_labeled_samples(600)
    samples.ious[VeniceFitter(Cache([samples]), TINY_RECIPE).audit_indices] /= 2
    refitted_venice = fit(Cache([samples]), TINY_RECIPE)
    assert refitted_venice.gate == fitted_venice.gate != CLOSED_GATE
    assert_close(refitted_venice.state_dict(), fitted_venice.state_dict())


def test_fit_closes_the_gate_and_explains_insufficient_data():
    candidates, _ = make_candidates(300)
    default_masks = gather_candidates(candidates.logits, candidates.default) > 0
    samples_by_reason = {
        "one candidate": make_labeled_samples(300, num_candidates=1),
        "images to fit on": make_labeled_samples(12),
        "fails on 0": label(candidates, default_masks, range(300)),
    }
    for reason, samples in samples_by_reason.items():
        venice = fit(Cache([samples]), TINY_RECIPE)
        assert reason in venice.summary
        test_candidates, _ = make_candidates(9, num_candidates=samples.valid.shape[1])
        assert torch.equal(venice(test_candidates).choice, test_candidates.default)


@pytest.mark.parametrize(("repeats", "expected_no_target"), [(1, False), (5, True)])
def test_no_target_repeats_shifts_the_prior(repeats, expected_no_target):
    """All samples have the same features, and 30% of them have no target."""
    logits = torch.ones(600, 8, 8)
    has_target = torch.arange(600) % 10 >= 3
    candidates = from_mask(logits, torch.full((600,), -1.0))
    cache = Cache([label(candidates, (logits > 0) & has_target[:, None, None], range(600))])
    venice = fit(cache, dataclasses.replace(TINY_RECIPE, no_target_repeats=repeats))
    no_target = gather_candidates(candidates.no_target, venice(candidates).choice)
    assert (no_target == expected_no_target).all()
