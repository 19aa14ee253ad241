"""Installing the fast layers, also with a torch release that lacks a private symbol.

The fast layers are drop-in replacements for `nn.Linear` and `nn.Conv2d`. They call torch's private
oneDNN operators if those exist.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hdc_venice import InputError
from hdc_venice.acceleration import linear
from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.acceleration.linear import FastLinear
from hdc_venice.acceleration.probes import has_torch_symbols
from hdc_venice.acceleration.winograd import WinogradConv2d
from hdc_venice.d2 import HDC, load_config
from hdc_venice.hdc.layers import MLP

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN"
)


class NamespaceWithoutSymbol(SimpleNamespace):
    """A proxy for `namespace` that lacks `hidden_name`. `torch.ops` would undo a `delattr`."""

    def __getattr__(self, name):
        if name == self.hidden_name:
            raise AttributeError(name)
        return getattr(self.namespace, name)


@pytest.fixture
def hide_symbol(monkeypatch):
    """A function that removes an operator, such as "mkldnn._linear_pointwise", from `torch.ops`."""

    def hide_operator(path):
        namespace_name, name = path.split(".")
        namespace = getattr(torch.ops, namespace_name)
        proxy = NamespaceWithoutSymbol(namespace=namespace, hidden_name=name)
        monkeypatch.setattr(torch.ops, namespace_name, proxy)
        has_torch_symbols.cache_clear()

    yield hide_operator
    has_torch_symbols.cache_clear()


@pytest.fixture
def plain_mlp(monkeypatch):
    """An MLP large enough for oneDNN and its packed weights, which are forced on any CPU."""
    monkeypatch.setattr(linear, "_ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)
    return MLP(256, 256, 256).eval()


def assert_same_outputs_and_gradients(actual_model, expected_model):
    x = torch.randn(128, 256)
    with torch.no_grad():
        assert_close(actual_model(x), expected_model(x))
    actual = torch.autograd.grad(actual_model(x).mean(), list(actual_model.parameters()))
    expected = torch.autograd.grad(expected_model(x).mean(), list(expected_model.parameters()))
    assert_close(actual, expected)


def test_install_keeps_parameters_and_random_state(plain_mlp):
    parameter_ids = [(name, id(x)) for name, x in plain_mlp.named_parameters()]
    random_state = torch.get_rng_state()
    assert {type(layer) for layer in plain_mlp} == {nn.Linear}
    install_fast_layers(plain_mlp)
    assert {type(layer) for layer in plain_mlp} == {FastLinear}
    assert [(name, id(x)) for name, x in plain_mlp.named_parameters()] == parameter_ids
    assert torch.equal(torch.get_rng_state(), random_state)


def test_install_skips_excluded_modules_and_unlisted_convolutions(plain_mlp):
    convolution = nn.Conv2d(8, 8, 3, padding=1, bias=False)
    install_fast_layers(nn.Sequential(plain_mlp, convolution), exclude=[plain_mlp])
    assert {type(layer) for layer in plain_mlp} == {nn.Linear}
    assert type(convolution) is nn.Conv2d


def test_built_model_has_fast_layers(tiny_overrides):
    network = HDC(load_config("base.yaml", tiny_overrides)).network
    assert nn.Linear not in {type(module) for module in network.modules()}
    assert type(network.pixel_decoder.smooth) is WinogradConv2d


@pytest.mark.parametrize(
    ("symbol", "dtype"),
    [
        ("mkldnn._linear_pointwise", torch.float32),
        ("mkldnn._reorder_linear_weight", torch.float32),
        ("mkldnn._is_mkldnn_bf16_supported", torch.bfloat16),
    ],
)
def test_install_without_symbol_keeps_results(plain_mlp, hide_symbol, symbol, dtype):
    hide_symbol(symbol)
    model = copy.deepcopy(plain_mlp)
    install_fast_layers(model, dtype)
    assert all(getattr(layer, "packed", None) is None for layer in model)
    assert_same_outputs_and_gradients(model, plain_mlp)


def test_installed_layers_run_without_symbol(plain_mlp, hide_symbol):
    """The symbol disappears after installation, as when another torch release unpickles a model."""
    model = copy.deepcopy(plain_mlp)
    install_fast_layers(model)
    hide_symbol("mkldnn._linear_pointwise")
    assert_same_outputs_and_gradients(model, plain_mlp)


@pytest.mark.parametrize(
    "symbol", ["onednn.qlinear_prepack", "onednn.qlinear_pointwise", "mkldnn._linear_pointwise"]
)
def test_int8_without_symbol_is_rejected(plain_mlp, hide_symbol, symbol):
    hide_symbol(symbol)
    with pytest.raises(InputError, match=f"int8 needs torch.ops.{symbol}"):
        install_fast_layers(plain_mlp, torch.int8)


@pytest.mark.usefixtures("hide_symbol")
@torch.no_grad()
def test_int8_runs_without_vnni_query(plain_mlp, monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_vnni_supported")
    has_torch_symbols.cache_clear()
    x = torch.randn(5, 256)
    expected = plain_mlp(x)
    install_fast_layers(plain_mlp, torch.int8)
    assert 0 < (plain_mlp(x) - expected).norm() < 0.05 * expected.norm()
