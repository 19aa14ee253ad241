"""Compiled blocks give the same losses and gradients as eager ones."""

import contextlib
import functools
import pickle

import pytest
import torch

from hdc_venice import InputError
from hdc_venice.acceleration.compilation import CompiledBlocks
from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.data import load_dataset
from hdc_venice.devices import precision
from hdc_venice.engine.training.blocks import COMPILED_METHODS, compile_blocks
from tests.support import NO_DROPOUT, ON_GPU, read_lines, train_model

CPU = torch.device("cpu")
CONFIG = "grefcoco/cohd_swin_tiny.yaml"  # The architecture that HDC's authors released as CoHD.
OVERRIDES = ("MODEL.HDC.LAYERS", 1, *NO_DROPOUT)
MAX_RELATIVE_ERRORS = {torch.float32: 0.001, torch.bfloat16: 0.1}


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def traced_graphs(monkeypatch):
    """The graphs that `torch.compile` traces. They run eagerly, and a graph break is an error."""
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    compile_function = functools.partial(torch.compile, backend=record_graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_function)
    return graphs


def compile_layer_norms(*layers):
    return CompiledBlocks(layers, {torch.nn.LayerNorm: "forward"})


def compute_loss_and_gradient(model, samples, dtype, context):
    model.zero_grad()
    with context, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with precision(model.device, dtype):
            loss = sum(model(samples).values())
        loss.backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return loss.detach(), torch.cat(gradients)


def assert_compiled_step_matches_eager(model, blocks, synthetic_directory, dtype):
    dataset = load_dataset(synthetic_directory / "test.jsonl")
    mapper = ReferringMapper(image_size=64)
    samples = [mapper.map_image_records([dataset[index]])[0] for index in (0, 7)]
    expected = compute_loss_and_gradient(model, samples, dtype, contextlib.nullcontext())
    actual = compute_loss_and_gradient(model, samples, dtype, blocks.activate(model.device))
    for actual_value, expected_value in zip(actual, expected, strict=True):
        error = (actual_value - expected_value).norm() / expected_value.norm()
        assert error < MAX_RELATIVE_ERRORS[dtype]


@ON_GPU
@pytest.mark.parametrize("dtype", MAX_RELATIVE_ERRORS)
def test_compiled_step_matches_eager(tiny_overrides, synthetic_directory, dtype, device):
    torch.manual_seed(0)
    model = HDC(load_config(CONFIG, [*tiny_overrides, *OVERRIDES])).to(device)
    # The initial sampling offsets point at cell centers, where their gradient is discontinuous.
    offset_bias = model.network.pixel_decoder.layers[0].offsets.bias.detach()
    offset_bias += torch.rand_like(offset_bias) / 2 + 0.1
    blocks = compile_blocks(model.network)
    # Keep only the first block of each class, as each block takes seconds to compile.
    blocks.blocks = list({type(block): block for block in reversed(blocks.blocks)}.values())
    assert len(blocks.blocks) == len(COMPILED_METHODS)
    assert_compiled_step_matches_eager(model, blocks, synthetic_directory, dtype)


@pytest.mark.slow
def test_training_with_traced_blocks_gives_the_eager_metrics(
    tiny_overrides, tmp_path, traced_graphs
):
    metrics = []
    for is_compiled in (False, True):
        directory = tmp_path / str(is_compiled)
        settings = ("MODEL.HDC.TRAIN.COMPILE", is_compiled, "SOLVER.MAX_ITER", 1)
        train_model(directory, tiny_overrides, *OVERRIDES, *settings, config=CONFIG)
        assert bool(traced_graphs) == is_compiled
        line = read_lines((directory / "metrics.json").read_text())[0]
        metrics.append([line["total_loss"], line["gradient_norm"]])
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-3)


def test_blocks_of_equal_shape_share_a_graph(traced_graphs):
    layers = [torch.nn.LayerNorm(4) for _ in range(3)]
    with compile_layer_norms(*layers).activate(CPU):
        for layer in layers:
            layer(torch.ones(2, 4))
    assert len(traced_graphs) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_compiled_norm_returns_bfloat16_only_under_its_autocast(traced_graphs, dtype):
    layer = torch.nn.LayerNorm(4)
    with compile_layer_norms(layer).activate(CPU), precision(CPU, dtype):
        output = layer(torch.ones(2, 4))
    assert output.dtype == (dtype if dtype == torch.bfloat16 else torch.float32)


def test_block_is_eager_and_picklable_after_activation(traced_graphs):
    layer = torch.nn.LayerNorm(4)
    with compile_layer_norms(layer).activate(CPU):
        pass
    pickle.loads(pickle.dumps(layer))(torch.ones(2, 4))
    assert not traced_graphs


def test_compiler_failure_is_an_input_error(monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError("no compiler")

    compile_function = functools.partial(torch.compile, backend=raise_compiler_error)
    monkeypatch.setattr(torch, "compile", compile_function)
    layer = torch.nn.LayerNorm(4)
    with (
        pytest.raises(InputError, match=r"no compiler.*TRAIN\.COMPILE False"),
        compile_layer_norms(layer).activate(CPU),
    ):
        layer(torch.ones(2, 4))
