import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hdc_venice.acceleration.functional import (
    attend_with_bias,
    softmax_short_rows,
    sum_with_dropout,
)
from tests.ops.cases import make_strided_tensor


def test_softmax_short_rows_matches_torch():
    x = make_strided_tensor((2, 200, 210), 0)[..., :12]
    assert_close(softmax_short_rows(x), x.softmax(-1))


def test_attend_with_bias_matches_torch_for_trainable_bias():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 4, 2, 9, 5)
    inputs = [x.requires_grad_() for x in (query, key, value, torch.randn(1, 2, 9, 9))]
    actual = attend_with_bias(*inputs)
    expected = F.scaled_dot_product_attention(*inputs)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
    )


def test_sum_with_dropout_has_binomial_moments():
    torch.manual_seed(0)
    sums = sum_with_dropout(torch.ones(1, 9, 100_001), 0.1)
    assert_close([sums.mean().item(), sums.var().item()], [9.0, 1.0], atol=0.02, rtol=0)


def test_sum_with_dropout_follows_torch_seed():
    ones = torch.ones(1, 9, 100_001)
    torch.manual_seed(0)
    first_sums = sum_with_dropout(ones, 0.1)
    assert not torch.equal(first_sums, sum_with_dropout(ones, 0.1))
    torch.manual_seed(0)
    assert torch.equal(first_sums, sum_with_dropout(ones, 0.1))
