"""`FastLinear` against torch. Packing copies a layer's weights into oneDNN's memory layout."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hdc_venice.acceleration import linear
from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.hdc.layers import MLP
from tests.ops.cases import make_strided_tensor

ACTIVATIONS = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize(("has_bias", "num_rows"), [(True, 11), (False, 111)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("has_avx512", [False, True])
def test_onednn_linear_matches_torch(has_avx512, activation, has_bias, num_rows, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", has_avx512)
    monkeypatch.setattr(linear, "_should_use_onednn", lambda *_: True)
    shapes = [(2, 3, num_rows, 7), (13, 7)]
    if has_bias:
        shapes.append((13,))
    inputs = [
        make_strided_tensor(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)
    ]
    actual = linear.linear(*inputs, activation=activation)
    expected = ACTIVATIONS[activation](F.linear(*inputs))
    assert_close(actual, expected)
    grad_output = make_strided_tensor(actual.shape, 5)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(linear.linear(*inputs, activation=activation), expected)


@pytest.fixture
def fast_linear(monkeypatch):
    """A `FastLinear` that uses oneDNN even on a CPU where oneDNN is not faster."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch lacks oneDNN")
    monkeypatch.setattr(linear, "_ONEDNN_IS_FASTER", True)
    return linear.FastLinear(128, 96).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_packed_linear_matches_torch(fast_linear, dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bfloat16")
    x = make_strided_tensor((2, 5, 128), 0)
    expected = F.gelu(F.linear(x, fast_linear.weight, fast_linear.bias))
    linear.pack_linears(fast_linear, dtype)
    fast_linear.weight.zero_()  # Only the packed copy can now give the result.
    assert_close(
        linear.apply_with_activation(fast_linear, x, "gelu").float(),
        expected,
        atol=1e-5 if dtype == torch.float32 else 0.03,
        rtol=0,
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shift", [-9, 0, 9])
@torch.no_grad()
def test_int8_linear_matches_float32_within_quantization_error(fast_linear, activation, shift):
    x = make_strided_tensor((2, 5, 128), 0) + shift
    expected = ACTIVATIONS[activation](F.linear(x, fast_linear.weight, fast_linear.bias))
    linear.pack_linears(fast_linear, torch.int8)
    assert 0 < (fast_linear(x, activation) - expected).norm() < 0.025 * expected.norm()
    assert_close(fast_linear(0 * x), fast_linear.bias.expand(2, 5, 96))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@torch.no_grad()
def test_rotated_int8_linear_is_accurate_beside_an_outlier_row(fast_linear, activation):
    x = make_strided_tensor((2, 5, 128), 0)
    x[0, 0] *= 1000
    x[0, 1] = 0
    expected = ACTIVATIONS[activation](F.linear(x, fast_linear.weight, fast_linear.bias))
    linear.pack_linears(fast_linear, torch.int8, has_outliers=True)
    errors = (fast_linear(x, activation) - expected).norm(dim=2) / expected.norm(dim=2)
    assert 0 < errors.max() < 0.025


@pytest.mark.parametrize("num_threads", [1, 2])
@pytest.mark.parametrize("channel_count", [128, 136, 127])
@torch.no_grad()
def test_rotated_int8_linear_computes_rows_independently(channel_count, num_threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(num_threads)
    torch.manual_seed(0)
    layer = linear.FastLinear(channel_count, 96, bias=False)
    x = torch.randn(37, channel_count)
    expected = layer(x)
    linear.pack_linears(layer, torch.int8, has_outliers=True)
    assert 0 < (layer(x) - expected).norm() < 0.025 * expected.norm()
    assert_close(layer(x), torch.stack([layer(row) for row in x]))


@torch.no_grad()
def test_rotated_int8_linear_spreads_an_outlier_channel(fast_linear):
    x = make_strided_tensor((2, 5, 128), 0)
    x[..., 3] *= 100
    expected = fast_linear(x)
    errors = []
    for has_outliers in (False, True):
        linear.pack_linears(fast_linear, torch.int8, has_outliers=has_outliers)
        errors.append((fast_linear(x) - expected).norm())
    assert errors[1] < errors[0]


@pytest.mark.parametrize("has_outliers", [False, True])
@torch.no_grad()
def test_int8_linear_propagates_nan(fast_linear, has_outliers):
    linear.pack_linears(fast_linear, torch.int8, has_outliers=has_outliers)
    x = make_strided_tensor((2, 5, 128), 0)
    x[0, 0, 0] = torch.nan
    # One scale for the whole input spreads the NaN to every row.
    expected = x.isnan().any(2, keepdim=True) | (not has_outliers)
    assert fast_linear(x).isnan().equal(expected.expand(2, 5, 96))


def reload_state_dict(model):
    model.load_state_dict(model.state_dict())
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train().eval(),
        reload_state_dict,
        lambda model: model.double().float(),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["train", "load", "move", "copy", "pickle"],
)
@torch.no_grad()
def test_packed_weights_are_dropped_when_layer_changes(fast_linear, change):
    linear.pack_linears(fast_linear, torch.float32)
    assert fast_linear.packed
    fast_linear.weight.zero_()
    changed = change(torch.nn.Sequential(fast_linear))
    assert_close(changed(make_strided_tensor((2, 5, 128), 0)), fast_linear.bias.expand(2, 5, 96))


@pytest.fixture
def fast_mlp():
    torch.manual_seed(0)
    mlp = MLP(8, 8, 2, activation="gelu")
    install_fast_layers(mlp)
    return mlp


def test_forward_hook_receives_output_before_activation(fast_mlp):
    hidden_layer, output_layer = fast_mlp
    x = torch.randn(3, 8)
    hook_outputs = []
    hidden_layer.register_forward_hook(lambda layer, inputs, output: hook_outputs.append(output))
    pre_activation = F.linear(x, hidden_layer.weight, hidden_layer.bias)
    assert_close(fast_mlp(x), output_layer(F.gelu(pre_activation)))
    assert_close(hook_outputs, [pre_activation])


def test_wrapped_layer_runs_before_activation(fast_mlp):
    hidden_layer, output_layer = fast_mlp
    fast_mlp[0] = torch.nn.Sequential(hidden_layer, torch.nn.Threshold(9, 1.0))
    assert_close(fast_mlp(torch.randn(3, 8)), output_layer(F.gelu(torch.ones(3, 8))))


def test_batched_linear_matches_matmul():
    x = make_strided_tensor((2, 200, 210), 0)
    weight = make_strided_tensor((2, 220, 210), 1)
    assert_close(linear.batched_linear(x, weight), x @ weight.mT, atol=1e-4, rtol=1e-4)
