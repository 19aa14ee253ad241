import pytest
import torch

from hdc_venice import InputError
from hdc_venice.venice import Candidates
from hdc_venice.venice.candidates import compute_mask_ious


def test_candidates_reject_mismatched_shapes():
    with pytest.raises(InputError, match="scores of shape"):
        Candidates(torch.zeros(2, 3, 4, 4), torch.zeros(2, 4))


def test_compute_mask_ious_is_zero_for_two_empty_masks():
    logits = torch.tensor([[[1.0, 1]], [[1, -1]], [[-1, -1]]])
    expected = [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 0]]
    assert compute_mask_ious(logits[:, None], logits).tolist() == expected
