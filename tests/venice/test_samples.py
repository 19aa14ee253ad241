import math

import pytest

from hdc_venice import InputError
from hdc_venice.data.survey import image_key
from hdc_venice.venice import label
from tests.venice.samples import make_candidates


def test_label_rejects_nan():
    candidates, gt_masks = make_candidates(60, seed=1)
    candidates.logits[:30, 1, 0, 0] = math.nan
    with pytest.raises(InputError, match=r"image 0: .*NaN"):
        label(candidates, gt_masks, range(60))


def test_label_identifies_a_path_by_its_content(tmp_path):
    paths = [tmp_path / "original.jpg", tmp_path / "copy.jpg"]
    for path in paths:
        path.write_bytes(b"same content")
    samples = label(*make_candidates(2), paths)
    assert samples.images.tolist() == [image_key(paths[0])] * 2
