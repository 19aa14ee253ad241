import numpy as np

from hdc_venice.utils.components import label_mask_components


def test_label_mask_components_joins_diagonal_pixels_only_with_connectivity_8():
    diagonal = np.eye(3, dtype=bool)
    assert label_mask_components(diagonal).max() == 1
    assert label_mask_components(diagonal, connectivity=4).max() == 3
