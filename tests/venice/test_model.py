"""A fitted Venice re-ranker. The default candidate is the re-ranked model's own prediction."""

import math

import pytest
import torch
from torch.testing import assert_close

from hdc_venice import InputError
from hdc_venice.venice import Candidates, Venice
from tests.venice.samples import make_candidates


def test_venice_keeps_the_default_of_samples_with_nan(fitted_venice):
    candidates, _ = make_candidates(60, seed=1)
    expected = fitted_venice(candidates).choice
    assert (expected != candidates.default)[:30].any()
    expected[:30] = candidates.default[:30]
    candidates.logits[:30, 1, 0, 0] = math.nan
    assert torch.equal(fitted_venice(candidates).choice, expected)


def test_venice_ignores_padding(fitted_venice):
    unpadded, _ = make_candidates(60, seed=1)
    valid = torch.tensor([True, False, True]).expand(60, 3)
    candidates = Candidates(unpadded.logits, unpadded.scores, unpadded.embeddings, valid=valid)
    expected = fitted_venice(candidates)
    candidates.logits[:, 1] = math.nan
    candidates.embeddings[:, 1] = 99
    candidates.scores[:, 1] = 99
    modified = Candidates(candidates.logits, candidates.scores, candidates.embeddings, valid=valid)
    assert_close(fitted_venice(modified), expected)
    assert set(expected.choice.tolist()) == {0, 2}


def test_venice_rejects_another_number_of_candidates(fitted_venice):
    candidates, _ = make_candidates(2, num_candidates=5)
    message = "3 candidates and embeddings of size 4, but this one has 5 and 4"
    with pytest.raises(InputError, match=message):
        fitted_venice(candidates)


@pytest.mark.parametrize("is_stored_without_bounds", [False, True])
@pytest.mark.parametrize("field_name", ["embeddings", "scores"])
def test_venice_keeps_the_default_outside_the_input_range(
    fitted_venice, field_name, is_stored_without_bounds, tmp_path
):
    path = tmp_path / "venice.pth"
    fitted_venice.save(path)
    if is_stored_without_bounds:
        content = torch.load(path)
        del content["input_bounds"]
        torch.save(content, path)
    venice = Venice.load(path)
    candidates, _ = make_candidates(60, seed=1)
    expected = venice(candidates).choice
    assert (expected != candidates.default)[:30].any()
    expected[:30] = candidates.default[:30]
    getattr(candidates, field_name)[:30] += 30
    assert torch.equal(venice(candidates).choice, expected)


def test_input_range_covers_new_samples_of_the_fitted_distribution(fitted_venice):
    candidates, _ = make_candidates(1000, seed=2)
    assert (fitted_venice(candidates).failure > 0).float().mean() > 0.99
