import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hdc_venice.acceleration.winograd import WinogradConv2d, winograd_conv3x3
from tests.ops.cases import make_strided_tensor


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (2, 8, 12, 5), (2, 13, 6, 17), (1, 7, 19, 2)])
def test_winograd_matches_conv2d_with_gradients(shape):
    x = make_strided_tensor(shape, 0).requires_grad_()
    weight = make_strided_tensor((4, shape[3], 3, 3), 1).requires_grad_()
    expected = F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1)
    grad_output = make_strided_tensor(expected.shape, 2)
    actual = winograd_conv3x3(x, weight)
    assert_close(actual, expected, atol=3e-4, rtol=1e-4)
    actual_gradients = torch.autograd.grad(actual, (x, weight), grad_output)
    expected_gradients = torch.autograd.grad(expected, (x, weight), grad_output)
    assert_close(actual_gradients, expected_gradients, atol=3e-4, rtol=1e-4)


def test_winograd_layer_runs_forward_hooks():
    torch.manual_seed(0)
    layer = WinogradConv2d(8, 8, 3, padding=1, bias=False)
    x = torch.randn(1, 256, 256, 8).permute(0, 3, 1, 2)
    layer.register_forward_hook(lambda layer, inputs, output: output + 1)
    assert_close(layer(x), F.conv2d(x, layer.weight, padding=1) + 1, atol=1e-4, rtol=0)
