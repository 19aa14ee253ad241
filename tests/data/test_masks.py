import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from hdc_venice import InputError
from hdc_venice.data import Target, masks
from hdc_venice.data.codecs.shapes import parse_box, parse_rle, parse_segmentation


@pytest.mark.parametrize("counts", [[5, 2, 2, 2, 9], "52207", b"52207", [5, 2, 1, 0, 1, 2, 9, 0]])
def test_parse_rle_accepts_every_format_of_counts(counts):
    rle = parse_rle({"size": [4, 5], "counts": counts})
    assert np.argwhere(masks.decode(rle)).tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]
    assert masks.compute_intersection_area(rle, rle) == 4


def test_rle_operations_match_pycocotools_and_dense_masks():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, output_size = (tuple(rng.integers(1, 90, 2).tolist()) for _ in range(2))
        first, second = rng.random((2, *size)) < rng.choice([0, 0.001, 0.5, 0.999, 1], (2, 1, 1))
        rle = masks.encode(first)
        assert rle["counts"].encode() == coco.encode(np.asfortranarray(first, np.uint8))["counts"]
        assert parse_rle(rle) == rle
        assert masks.compute_intersection_area(rle, masks.encode(second)) == (first & second).sum()
        expected = Image.fromarray(first).resize(output_size[::-1], Image.Resampling.NEAREST)
        assert masks.resize_rle(rle, output_size) == masks.encode(np.asarray(expected))


@pytest.mark.parametrize(
    "value",
    [
        {"size": [4, 5], "counts": [5, 2]},
        {"size": [4, 5], "counts": [25, -5]},
        {"size": [4, 5], "counts": "52208"},
        {"size": [4, 5], "counts": "5220o"},
        {"size": [4, 5], "counts": "é"},
        {"size": [10**6, 10**6], "counts": [10**12]},
        [[0, 0, 5, 0, 5]],
        [[0, 0, 5, 0, 5, float("nan")]],
        [[0, 0, 5, 0, 5, 1e12]],
        [[0, 0, 5, 0, 5, "5"]],
        [[0, 0], [5, 0], [5, 5]],
    ],
)
def test_parse_segmentation_rejects_invalid_values(value):
    with pytest.raises(InputError):
        parse_segmentation(value)


def test_draw_ignores_degenerate_polygons_and_fills_boxes():
    polygon = parse_segmentation([[1, 1, 30, 30], [], [2, 3, 6, 3, 6, 8, 2, 8]])
    first, second = (
        masks.draw([Target(shape)], (10, 10)) for shape in (polygon, parse_box([2, 3, 4, 5]))
    )
    assert first == second
    assert masks.decode(first)[3:8, 2:6].sum() == masks.compute_area(first) == 20


def test_draw_rejects_an_outline_that_is_too_long():
    with pytest.raises(InputError, match="outline"):
        masks.draw([Target([[0, 0, 1e6, 1e6] * 500])], (10, 10))
