"""`ms_deform_attn`, multi-scale deformable attention, against its reference in plain torch."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from hdc_venice.ops import ms_deform_attn, ms_deform_attn_reference
from tests.ops.cases import (
    ATTENTION_SIZES,
    AttentionSize,
    insert_extreme_locations,
    make_attention_inputs,
    run_with_gradients,
)
from tests.support import DEVICES

TOLERANCES = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", ATTENTION_SIZES)
def test_ms_deform_attn_matches_reference(size, device):
    inputs = make_attention_inputs(size, device=device)
    actual = run_with_gradients(ms_deform_attn, inputs)
    expected = run_with_gradients(ms_deform_attn_reference, inputs)
    assert_close(actual, expected, **TOLERANCES)


def test_ms_deform_attn_matches_reference_on_random_sizes():
    rng = random.Random(0)
    for seed in range(40):
        shapes = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(rng.randint(1, 4))]
        size = AttentionSize(
            batch_size=rng.randint(1, 3),
            num_queries=rng.randint(1, 9),
            num_heads=rng.randint(1, 4),
            channels=rng.randint(1, 70),
            num_points=rng.randint(1, 5),
            level_shapes=shapes,
        )
        inputs = make_attention_inputs(size, seed=seed)
        expected = run_with_gradients(ms_deform_attn_reference, inputs)
        assert_close(run_with_gradients(ms_deform_attn, inputs), expected, **TOLERANCES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ms_deform_attn_accumulates_half_precision_in_float32(dtype, device):
    inputs = make_attention_inputs(ATTENTION_SIZES[0], dtype, device)
    output, grad_output, gradients = run_with_gradients(ms_deform_attn, inputs)
    float32_inputs = [x.float() if x.is_floating_point() else x for x in inputs]
    expected = ms_deform_attn_reference(*float32_inputs)
    assert_close(output, expected.to(dtype))
    value, _, locations, weights = inputs
    assert_close(
        gradients, torch.autograd.grad(expected, [value, locations, weights], grad_output.float())
    )


@pytest.mark.parametrize("device", DEVICES)
def test_ms_deform_attn_samples_zeros_at_extreme_locations(device):
    extreme_inputs, outside_inputs = insert_extreme_locations(
        make_attention_inputs(ATTENTION_SIZES[0], device=device)
    )
    expected = run_with_gradients(ms_deform_attn_reference, outside_inputs)
    assert_close(run_with_gradients(ms_deform_attn, extreme_inputs), expected, **TOLERANCES)


def test_ms_deform_attn_passes_gradcheck_and_opcheck():
    inputs = make_attention_inputs(AttentionSize(1, 3, 2, 3, 2, [(2, 3), (4, 2)]), torch.float64)
    assert torch.autograd.gradcheck(ms_deform_attn, inputs)
    torch.library.opcheck(ms_deform_attn, tuple(inputs))


@pytest.mark.parametrize("shapes", [[(3, 4), (70, 5)], [(3, 4), (-7, -5)], [(47, 1)]])
def test_ms_deform_attn_rejects_inconsistent_shapes(shapes):
    value, _, locations, weights = make_attention_inputs(ATTENTION_SIZES[0])
    with pytest.raises(ValueError, match=r"add up|expected"):
        ms_deform_attn(value, torch.tensor(shapes), locations, weights)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ms_deform_attn_is_consistent_across_threads_and_forks():
    inputs = [x.detach() for x in make_attention_inputs(ATTENTION_SIZES[0])]
    expected = ms_deform_attn(*inputs)
    num_threads = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: ms_deform_attn(*inputs), range(40)))
    results += torch.utils.data.DataLoader(
        range(4),
        num_workers=2,
        collate_fn=lambda _: ms_deform_attn(*inputs),
        multiprocessing_context="fork",
    )
    assert all(torch.equal(result, expected) for result in results)
    assert torch.get_num_threads() == num_threads
