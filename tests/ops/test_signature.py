"""`grid_signature`, which computes the Venice re-ranker's features of a mask's logits."""

import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hdc_venice.ops import grid_signature, grid_signature_reference
from tests.ops.cases import MASK_SHAPES, make_strided_tensor
from tests.support import DEVICES, GOLDEN_DIRECTORY


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", MASK_SHAPES)
def test_grid_signature_matches_reference(shape, dtype, device):
    logits = (6 * make_strided_tensor(shape, 0)).to(device, dtype)
    assert_close(grid_signature(logits), grid_signature_reference(logits), atol=1e-5, rtol=0)


def test_grid_signature_matches_reference_on_random_sizes_and_scales():
    rng = random.Random(0)
    for seed in range(60):
        logits = 10 ** rng.uniform(-2, 3) * make_strided_tensor(
            (2, rng.randint(1, 70), rng.randint(1, 70)), seed
        )
        expected = grid_signature_reference(logits.double()).float()
        assert_close(grid_signature(logits), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", ["m48x48", "m37x53"])
def test_grid_signature_matches_golden_features(size):
    golden = np.load(GOLDEN_DIRECTORY / "venice_golden.npz")
    expected = np.hstack([golden[f"{size}_stats"], golden[f"{size}_signature"]])
    actual = grid_signature(torch.from_numpy(golden[f"{size}_logits"]))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("logit", [3.0, math.inf, -math.inf])
def test_grid_signature_of_constant_mask_has_zero_std(logit, device):
    probability = torch.tensor(logit).sigmoid().item()
    # The mean and maximum probability, the fraction of positive logits, and the standard deviation.
    statistics = grid_signature(torch.full((480, 480), logit, device=device))[:4]
    assert statistics.tolist() == pytest.approx(
        [probability, probability, float(logit > 0), 0], abs=1e-6
    )


@pytest.mark.parametrize("device", DEVICES)
def test_grid_signature_propagates_nan_like_reference(device):
    logits = make_strided_tensor((2, 20, 20), 0).to(device)
    logits[1, 3, 7] = math.nan
    assert_close(grid_signature(logits), grid_signature_reference(logits), equal_nan=True)


def test_grid_signature_passes_gradcheck_and_opcheck():
    logits = make_strided_tensor((2, 5, 7), 0, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(grid_signature, logits, fast_mode=True)
    torch.library.opcheck(grid_signature, (logits,))


def test_grid_signature_rejects_mask_without_pixels():
    with pytest.raises(ValueError, match="H, W"):
        grid_signature(torch.zeros(2, 0, 4))
