import cv2
import numpy as np

from hdc_venice.data import Target, masks
from hdc_venice.data.codecs.contours import join_polygons, trace_polygons


def compute_iou(first, second):
    return np.sum(first & second) / np.sum(first | second)


def test_trace_polygons_reproduces_masks_with_holes_and_small_components():
    rng = np.random.default_rng(0)
    for _ in range(150):
        size = tuple(rng.integers(1, 70, 2).tolist())
        mask = cv2.GaussianBlur(rng.normal(size=size), (0, 0), rng.uniform(0.1, 5)) > 0
        rle = masks.draw(
            [Target([polygon.ravel().tolist() for polygon in trace_polygons(mask)])], size
        )
        if mask.any():
            assert compute_iou(masks.decode(rle), mask) >= 0.99
        else:
            assert not masks.compute_area(rle)


def test_trace_polygons_simplifies_a_disc():
    disc = np.hypot(*np.mgrid[-200:200, -200:200]) < 150
    assert len(trace_polygons(disc)[0]) < 70


def test_join_polygons_adds_no_pixels():
    rng = np.random.default_rng(0)
    for _ in range(30):
        polygons = trace_polygons(cv2.GaussianBlur(rng.normal(size=(60, 70)), (0, 0), 2) > 0.1)
        expected, actual = (
            masks.draw([Target([polygon.ravel().tolist() for polygon in shape])], (60, 70))
            for shape in (polygons, [join_polygons(polygons)])
        )
        assert actual == expected
