"""The object network can be captured in a CUDA graph. These checks need no GPU.

That network, which starter.yaml builds, proposes objects and then selects those that an expression
refers to.
"""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.data import load_dataset
from hdc_venice.engine.training.step import pad_objects, prepare_graph_inputs

# Operators that read a tensor's values on the CPU, or that copy CPU values into a tensor.
SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "lift_fresh")
}


class OperatorRecorder(TorchDispatchMode):
    """Collects the names of the ATen operators that run. Boolean indexing counts as `nonzero`."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.startswith(("index", "_index_put")) and isinstance(args[1], list):
            indices = [index for index in args[1] if index is not None]
            if any(index.dtype == torch.bool for index in indices):
                name = "nonzero"
        self.names.add(name)
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def model(tiny_starter_overrides):
    torch.manual_seed(0)
    return HDC(load_config("starter.yaml", tiny_starter_overrides))


@pytest.fixture
def samples(synthetic_directory):
    """Samples of two images, with a box annotation and an ignored region."""
    dataset = load_dataset(synthetic_directory / "test.jsonl")
    mapper = ReferringMapper(image_size=64, include_objects=True)
    samples = [
        sample
        for indices in ((0, 1), (6, 7))
        for sample in mapper.map_image_records([dataset[index] for index in indices])
    ]
    samples[0]["objects"].is_box[1] = True
    samples[-1]["ignore"] = samples[-1]["mask"] == 0
    return samples


@pytest.mark.parametrize("is_training", [False, True])
def test_object_network_does_not_synchronize(model, samples, is_training, monkeypatch):
    # `one_hot` reads its input to validate it, but only on a CPU, so replace it in this test.
    monkeypatch.setattr(torch.nn.functional, "one_hot", lambda x, size: torch.eye(size).long()[x])
    batch = model.train(is_training).collate_inputs(samples)

    def run_step():
        if is_training:
            sum(model(batch).values()).backward()
        else:
            model.run_network(batch)

    # A warm-up that caches constant tensors, like the eager call before a CUDA graph is recorded.
    run_step()
    with OperatorRecorder() as recorder:
        run_step()
    assert model.network.supports_cuda_graphs
    assert "argmax" in recorder.names
    assert not recorder.names & SYNCHRONIZING_OPERATORS


def test_graph_inputs_hold_no_python_values(model, samples):
    """Such a value is part of a graph's key, so no graph would be replayed."""
    leaves = tree_leaves(prepare_graph_inputs(model.train().collate_inputs(samples)))
    assert {type(leaf) for leaf in leaves} <= {torch.Tensor, type(None)}


def test_pad_objects_does_not_change_the_losses(model, samples):
    batch = model.train().collate_inputs(samples)
    padded_batch = pad_objects(batch, 32)
    assert padded_batch.truth.objects.masks.shape[1] == 32
    losses = []
    for inputs in (batch, padded_batch):
        torch.manual_seed(0)
        losses.append(model(inputs))
    assert_close(*losses)
