import torch
from torch.testing import assert_close

from hdc_venice.hdc.losses.mask_losses import get_supervised_pixels


def make_logits_and_box():
    torch.manual_seed(0)
    box_mask = torch.zeros(9, 9)
    box_mask[2:7, 3:6] = 1
    return torch.randn(9, 9), box_mask


def test_box_supervises_its_exterior_and_the_peak_of_each_row_and_column():
    logits, box_mask = make_logits_and_box()
    expected = 1 - box_mask
    for row in range(2, 7):
        expected[row, 3 + logits[row, 3:6].argmax()] = 1
    for column in range(3, 6):
        expected[2 + logits[2:7, column].argmax(), column] = 1
    assert_close(get_supervised_pixels(logits, box_mask, is_box=torch.tensor(True)), expected)


def test_mask_supervises_every_pixel():
    logits, mask = make_logits_and_box()
    assert get_supervised_pixels(logits, mask, is_box=torch.tensor(False)).all()
