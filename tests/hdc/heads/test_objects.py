"""The heads that propose objects and select among them, and the Muon optimizer.

These are options of starter.yaml, the config of the pretrained `starter` model.
"""

import pytest
import torch
from torch.testing import assert_close

from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.d2.muon import Muon, orthogonalize_matrices
from hdc_venice.data import load_dataset
from hdc_venice.hdc.heads.object_proposal import ObjectProposals, compute_box_features
from hdc_venice.hdc.heads.object_selection import ObjectSelection, merge_selected_masks

STARTER_VARIANTS = {
    "objects": [],
    "instances": ["MODEL.HDC.OBJECTS", 0, "MODEL.HDC.INSTANCES", 3, "MODEL.HDC.IMAGE_WIDTH", 96],
    "no_detail": ["MODEL.HDC.OBJECTS", 0, "MODEL.HDC.DETAIL_WIDTH", 0],
    "fusion": ["MODEL.HDC.OBJECTS", 0, "MODEL.HDC.FUSION", True],
}


@pytest.fixture
def starter_factory(tiny_starter_overrides):
    def build_starter(variant="objects"):
        torch.manual_seed(0)
        overrides = [*tiny_starter_overrides, *STARTER_VARIANTS[variant]]
        return HDC(load_config("starter.yaml", overrides))

    return build_starter


@pytest.fixture
def scene_dataset(synthetic_directory):
    return load_dataset(synthetic_directory / "test.jsonl")


def map_samples(model, dataset, indices_per_image):
    mapper = ReferringMapper(model.cfg)
    samples = []
    for indices in indices_per_image:
        samples += mapper.map_image_records([dataset[index] for index in indices])
    return samples


@pytest.mark.parametrize("variant", STARTER_VARIANTS)
def test_starter_trains_every_parameter_outside_the_encoders(
    starter_factory, scene_dataset, variant
):
    model = starter_factory(variant).train()
    sum(model(map_samples(model, scene_dataset, [(0, 2), (7, 8)])).values()).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert ".bert." not in name and ".encoder." not in name
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("variant", STARTER_VARIANTS)
@torch.no_grad()
def test_starter_result_is_independent_of_the_batch(starter_factory, scene_dataset, variant):
    model = starter_factory(variant).eval()
    samples = map_samples(model, scene_dataset, [(0, 2), (7, 8)])
    expected = [model([sample], instances=False)[0] for sample in samples]
    assert expected[0]["logits"].shape == tuple(size // 4 for size in model.input_size)
    for indices in ([0, 1, 2, 3], [2, 0, 1], [0, 1, 2]):
        actual = model([samples[index] for index in indices], instances=False)
        assert_close(actual, [expected[index] for index in indices], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_object_losses_are_finite_in_half_precision_with_and_without_targets(
    starter_factory, scene_dataset, dtype
):
    model = starter_factory().train()
    no_target_index = next(index for index, x in enumerate(scene_dataset) if not x.targets)
    for indices in ([0, 2], [no_target_index]):
        with torch.autocast("cpu", dtype):
            loss = sum(model(map_samples(model, scene_dataset, [indices])).values())
        loss.backward()
        assert loss.isfinite()


def test_merged_mask_has_the_top_object_or_all_with_a_similar_score():
    masks = torch.full((1, 3, 1, 4), -9.0)
    masks[0, [0, 1, 2], 0, [0, 1, 2]] = 9
    proposals = ObjectProposals._make(None for _ in ObjectProposals._fields)._replace(masks=masks)
    selection = ObjectSelection._make(None for _ in ObjectSelection._fields)._replace(
        scores=torch.tensor([[0.3, 0.2, 0.1]] * 2).logit(),
        multi_target_logits=torch.tensor([-1.0, 1.0]),
    )
    single_target, multi_target = (merge_selected_masks(proposals, selection)[:, 0] > 0).int()
    assert single_target.tolist() == [1, 0, 0, 0]
    assert multi_target.tolist() == [1, 1, 0, 0]


def test_box_features_use_coordinates_from_minus_one_to_one():
    masks = torch.zeros(1, 2, 8, 8)
    masks[0, 0, :4, 6:] = 1
    expected = [[-0.5, -0.875, -0.125, 0.75, 0.625, 0.875, 2 * (1 / 8) ** 0.5], [0] * 7]
    assert_close(compute_box_features(masks)[0], torch.tensor(expected), atol=1e-3, rtol=0)


def test_orthogonalize_matrices_gives_singular_values_near_one():
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(torch.randn(3, 40, 16)))
    assert (singular_values - 1).abs().max() < 0.35


def test_muon_matches_the_implementation_of_torch():
    torch.manual_seed(0)
    initial_weight = torch.randn(48, 32)
    actual = initial_weight.clone().requires_grad_()
    expected = initial_weight.clone().requires_grad_()
    bias = initial_weight[0].clone().requires_grad_()
    settings = {"lr": 0.1, "weight_decay": 0.05}
    groups = [{"params": [actual], "is_matrix": True}, {"params": [bias], "is_matrix": False}]
    optimizer = Muon([group | settings for group in groups], fused=True)
    reference_optimizer = torch.optim.Muon([expected], adjust_lr_fn="match_rms_adamw", **settings)
    for gradient in torch.randn(3, 48, 32):
        actual.grad = gradient.clone()
        expected.grad = gradient.clone()
        bias.grad = gradient[0].clone()
        optimizer.step()
        reference_optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - initial_weight).norm()
    assert not torch.equal(bias, initial_weight[0])
