"""Comparisons with golden outputs of the Venice-H1 authors' code."""

import json
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

from hdc_venice.venice import Cache, Candidates, Venice
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.fitting.convert_released import convert_gate
from hdc_venice.venice.fitting.losses import gain_loss, gate_loss
from tests.support import GOLDEN_DIRECTORY

EXPECTED = np.load(GOLDEN_DIRECTORY / "venice_golden.npz")
RELEASED_CACHE = {
    key.removeprefix("cache_"): torch.from_numpy(array)
    for key, array in EXPECTED.items()
    if key.startswith("cache_")
}


def generate_state_dict():
    """Return the pseudo-random weights with which the golden outputs were computed."""
    state_dict = {}
    for key, shape in json.loads((GOLDEN_DIRECTORY / "venice_keys.json").read_text()).items():
        noise = 2 * np.random.default_rng(zlib.crc32(key.encode())).random(shape) - 1
        if len(shape) == 2:
            values = noise * np.sqrt(3 / shape[1])
        elif key.endswith("weight"):  # The scale of a LayerNorm.
            values = 1 + 0.1 * noise
        else:
            values = 0.1 * noise
        state_dict[key] = torch.from_numpy(values).float()
    return state_dict


@pytest.fixture
def content_importer(tmp_path, cli):
    """A function that saves `content`, and runs `import-weights` on it into `tmp_path`."""

    def import_content(content, target_name):
        torch.save(content, tmp_path / "released.pt")
        return cli("import-weights", tmp_path / "released.pt", tmp_path / target_name)

    return import_content


def test_import_weights_reproduces_the_authors_outputs(content_importer, tmp_path, cli):
    checkpoint = {
        "model": generate_state_dict(),
        "config": {"tau": 0.9, "n_heads": 8},
        "metrics": {"auc_fail": np.float64(0.778)},
    }
    assert content_importer(checkpoint, "venice.pth").status == 0
    assert content_importer(RELEASED_CACHE, "cache").status == 0
    venice_path = tmp_path / "venice.pth"
    venice = Venice.load(venice_path)
    cache = Cache.open(tmp_path / "cache")
    assert venice.gate == pytest.approx((0.9, 0.02, 0))

    features = cache.gather_features(torch.arange(8))
    assert_array_equal(features.values, EXPECTED["features"])
    assert_array_equal(features.default, EXPECTED["default"])

    selection = venice.select_from_features(features)
    assert_allclose(selection.failure, EXPECTED["gate"], rtol=0, atol=1e-4)
    assert_allclose(selection.gains, EXPECTED["gains"], rtol=0, atol=1e-4)
    for settings, expected in zip(EXPECTED["rules"].tolist(), EXPECTED["selected"], strict=True):
        gate = convert_gate(*settings)
        actual = gate.select_candidates(selection.failure, selection.gains, features)
        assert_array_equal(actual, expected)

    is_failure = cache.find_failures(margin=0)
    losses = [
        gate_loss(selection.failure.logit(), is_failure, positive_weight=5 / 3),
        gain_loss(selection.gains, cache.gt_gains, features.valid, is_failure, "regression", 0.1),
    ]
    assert_allclose(losses, EXPECTED["losses"], rtol=0, atol=1e-4)

    command = ["venice", "analyze", tmp_path / "cache", "--venice", venice_path]
    assert "8 samples" in cli(*command, "--output", tmp_path).out


@pytest.mark.parametrize("case", ["m48x48", "m37x53"])
def test_compute_features_matches_the_authors(case):
    logits = torch.from_numpy(EXPECTED[f"{case}_logits"])[None]
    scores = torch.rand(1, 6)
    embeddings = torch.rand(1, 6, 256)
    actual = compute_features(Candidates(logits, scores, embeddings)).values[0]
    expected = np.hstack(
        [embeddings[0], EXPECTED[f"{case}_stats"], scores.T, EXPECTED[f"{case}_signature"]]
    )
    assert_allclose(actual, expected, rtol=5e-4, atol=1e-5)  # The features are float16.


@pytest.mark.parametrize("case", ["m48x48", "m37x53"])
def test_compute_ious_matches_the_authors(case):
    logits = torch.from_numpy(EXPECTED[f"{case}_logits"])[None]
    gt_mask = torch.from_numpy(EXPECTED[f"{case}_gt"]).float()
    gt_masks = F.interpolate(gt_mask[None, None], logits.shape[2:])[0] > 0
    ious = Candidates(logits, torch.rand(1, 6)).compute_ious(gt_masks, torch.tensor([False]))
    assert_allclose(ious[0], EXPECTED[f"{case}_ious"], rtol=0, atol=1e-5)


def test_import_weights_rejects_a_missing_weight(content_importer):
    state_dict = generate_state_dict()
    del state_dict["gain_head.2.bias"]
    result = content_importer({"model": state_dict, "tau": 0.1}, "venice.pth")
    assert result.is_input_error("missing: gain_head.2.bias")


def test_import_weights_rejects_the_unpublished_architecture(content_importer):
    checkpoint = {"model": {"query_encoder.net.0.weight": torch.zeros(1)}}
    assert content_importer(checkpoint, "venice.pth").is_input_error("not their published one")


def test_import_weights_rejects_a_cache_with_a_wrong_shape(content_importer):
    content = RELEASED_CACHE | {"grid_max_8": RELEASED_CACHE["grid_max_4"]}
    assert content_importer(content, "cache").is_input_error("grid_max_8")
