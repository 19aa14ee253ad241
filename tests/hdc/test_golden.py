"""The model reproduces the outputs of the HDC authors' code (CoHD) for generated weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.d2 import load_model
from hdc_venice.hdc.checkpoint.convert_cohd import convert_key
from hdc_venice.hdc.losses.criteria import Targets
from tests.golden.golden_inputs import make_case, make_image, make_target
from tests.support import DEVICES, GOLDEN_DIRECTORY, convert_generated_checkpoint

EXPECTED = np.load(GOLDEN_DIRECTORY / "cohd_golden.npz")
TOLERANCE = 2e-3
LAST_SPECIAL_TOKEN_ID = 103
# The index of the case whose expression exceeds the maximum length, and so has no [SEP] token.
TRUNCATED_CASE_INDEX = 2


@pytest.fixture(scope="module", autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def swin_tiny_path(tmp_path_factory):
    path = convert_generated_checkpoint(tmp_path_factory.mktemp("tiny"), "tiny")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def swin_tiny_predictor(swin_tiny_path):
    return Predictor(swin_tiny_path, device="cpu")


def stack_fields(samples, device):
    """Stack each field of a list of tuples into a tensor."""
    return [torch.from_numpy(np.stack(field)).to(device) for field in zip(*samples, strict=True)]


def run_network(model, cases):
    images, token_ids, attention_mask = stack_fields(map(make_case, cases), model.device)
    images = model.normalize_images(images.permute(0, 3, 1, 2))
    return model.network(images, token_ids, attention_mask.bool())


def compute_losses(model, output, cases):
    masks, counts, no_target = stack_fields(map(make_target, cases), model.device)
    losses = model.criterion(output, Targets(masks, counts, no_target))
    return torch.stack(list(losses.values()))


def build_expression(case):
    token_ids = make_case(case).token_ids
    words = [f"w{token_id}" for token_id in token_ids if token_id > LAST_SPECIAL_TOKEN_ID]
    if case == TRUNCATED_CASE_INDEX:
        words += ["w2000"] * 5
    return " ".join(words)


def assert_output_matches(output, sample_index, case_name):
    actual_by_key = {
        "mask_logits": output.aggregated[-1],
        "no_target_logits": output.no_target_logits,
        "counts": output.counts,
    }
    for key, actual in actual_by_key.items():
        expected = EXPECTED[f"{case_name}_{key}"]
        np.testing.assert_allclose(actual[sample_index].cpu(), expected, rtol=0, atol=TOLERANCE)


def assert_prediction_matches(prediction, case_name):
    background, target = EXPECTED[f"{case_name}_mask_logits"]
    np.testing.assert_allclose(prediction.logits, target - background, rtol=0, atol=2 * TOLERANCE)
    counts = list(prediction.counts.values())
    np.testing.assert_allclose(counts, EXPECTED[f"{case_name}_counts"], rtol=0, atol=TOLERANCE)
    probability = torch.from_numpy(EXPECTED[f"{case_name}_no_target_logits"]).softmax(0)[1].item()
    assert prediction.no_target_prob == pytest.approx(probability, abs=TOLERANCE)
    assert prediction.no_target == (probability > 0.5)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_batch_outputs_and_losses_match_the_reference(swin_tiny_path, device):
    model = load_model(swin_tiny_path).to(device)
    cases = [0, 1, 2]
    output = run_network(model, cases)
    for case in cases:
        assert_output_matches(output, case, f"case{case}")
    losses = compute_losses(model, output, cases)
    np.testing.assert_allclose(losses.cpu(), EXPECTED["batch_losses"], rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_norms_match_the_reference(swin_tiny_path, device):
    model = load_model(swin_tiny_path).to(device)
    losses = compute_losses(model, run_network(model, [0]), [0])
    np.testing.assert_allclose(losses.detach().cpu(), EXPECTED["case0_losses"], rtol=1e-4)
    losses.sum().backward()
    for name, norm in zip(EXPECTED["case0_grad_names"], EXPECTED["case0_grad_norms"], strict=True):
        converted_key = convert_key(str(name))
        # The authors pack an attention's query, key and value projections into one parameter. This
        # model has three.
        keys = {converted_key.replace("packed", role) for role in ("query", "key", "value")}
        gradient = torch.cat([model.network.get_parameter(key).grad.flatten() for key in keys])
        assert gradient.double().norm().item() == pytest.approx(norm, rel=2e-3), name


@pytest.mark.parametrize("case", [0, TRUNCATED_CASE_INDEX])
def test_predictor_preprocesses_like_the_reference(swin_tiny_predictor, case):
    prediction = swin_tiny_predictor(make_case(case).image, build_expression(case))
    assert_prediction_matches(prediction, f"case{case}")
    assert prediction.lost_words == (case == TRUNCATED_CASE_INDEX)
    assert list(prediction.counts) == [str(index) for index in range(12)]


def test_predictor_resizes_with_the_bilinear_filter_of_pillow(swin_tiny_predictor):
    image = make_image(5, 700, 333)
    resized_image = Image.fromarray(image).resize((480, 480), Image.Resampling.BILINEAR)
    actual = swin_tiny_predictor(image, "w5000")
    assert actual.mask.shape == (700, 333)
    np.testing.assert_array_equal(actual.logits, swin_tiny_predictor(resized_image, "w5000").logits)


def test_zero_gates_run_the_backbone_once_per_image(tmp_path):
    """If the fusion gates are zero, the backbone's features do not depend on the expression."""
    path = convert_generated_checkpoint(tmp_path, "tiny", zero_gates=True)
    predictor = Predictor(path, device="cpu")
    path.unlink()
    batch_sizes = []
    predictor.model.network.backbone.register_forward_pre_hook(
        lambda _, args: batch_sizes.append(len(args[0]))
    )
    predictions = predictor(make_case(0).image, [build_expression(1), build_expression(0)])
    assert_prediction_matches(predictions[1], "zero_gates_case0")
    assert batch_sizes == [1]


@torch.no_grad()
def test_swin_base_imports_from_a_bare_state_dict_with_module_prefix(tmp_path):
    path = convert_generated_checkpoint(tmp_path, "base", prefix="module.")
    model = load_model(path)
    path.unlink()
    assert_output_matches(run_network(model, [0]), 0, "base_case0")
