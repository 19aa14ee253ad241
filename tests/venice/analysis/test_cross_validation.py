import torch

from hdc_venice.venice.analysis.cross_validation import assign_folds


def test_assign_folds_splits_evenly_by_image():
    folds = assign_folds(torch.arange(120) // 3, num_folds=4).view(40, 3)
    assert (folds == folds[:, :1]).all()
    assert folds[:, 0].bincount().tolist() == [10] * 4
