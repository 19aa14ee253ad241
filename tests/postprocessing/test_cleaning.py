"""Cleaning a mask, and partitioning it into objects."""

import cv2
import numpy as np
import pytest

from hdc_venice.postprocessing.cleaning import clean_logits
from tests.postprocessing.results import (
    SIZE,
    apply_venice,
    build_result,
    decode_result,
    draw_logits,
)

LARGE_BOX = [2, 2, 32, 38]
SMALL_BOX = [50, 5, 54, 9]
NO_OBJECTS = np.zeros((0, *SIZE), bool)


@pytest.mark.parametrize(("clean_masks", "expected"), [(True, LARGE_BOX), (False, [2, 2, 54, 38])])
def test_small_component_does_not_extend_the_box(clean_masks, expected):
    result = build_result([draw_logits(LARGE_BOX, SMALL_BOX)], [0.9], [0])
    assert decode_result(result, clean_masks=clean_masks).boxes.tolist() == [expected]


def test_cleaning_leaves_the_logits_field_unchanged():
    logits = draw_logits(LARGE_BOX, SMALL_BOX)
    np.testing.assert_array_equal(decode_result(build_result([logits], [0.9], [0])).logits, logits)


def test_cleaning_keeps_a_small_object_beside_a_large_one():
    result = build_result([draw_logits(LARGE_BOX), draw_logits(SMALL_BOX)], [0.9, 0.8], [0, 1])
    assert decode_result(result).boxes.tolist() == [LARGE_BOX, SMALL_BOX]


@pytest.mark.parametrize(("width", "value", "is_kept"), [(8, 1, True), (2, 5, True), (2, 1, False)])
def test_cleaning_keeps_a_large_or_confident_part_of_an_occluded_object(width, value, is_kept):
    logits = np.maximum(draw_logits(LARGE_BOX), draw_logits((40, 2, 40 + width, 38), value=value))
    assert (clean_logits(logits, logits[None] > 0)[20, 40] > 0) == is_kept


@pytest.mark.parametrize(("value", "is_kept"), [(1, False), (5, True)])
def test_cleaning_without_objects_keeps_only_confident_small_components(value, is_kept):
    logits = np.maximum(draw_logits(LARGE_BOX), draw_logits(SMALL_BOX, value=value))
    assert (clean_logits(logits, NO_OBJECTS)[6, 51] > 0) == is_kept


@pytest.mark.parametrize(("size", "value", "is_filled"), [(2, -1, 1), (2, -5, 0), (8, -1, 0)])
def test_cleaning_fills_only_small_uncertain_holes(size, value, is_filled):
    logits = draw_logits(LARGE_BOX)
    logits[10 : 10 + size, 10 : 10 + size] = value
    assert (clean_logits(logits, NO_OBJECTS)[10, 10] > 0) == is_filled


@pytest.mark.parametrize(("third_score", "expected_count"), [(0.001, 2), (0.1, 3)])
def test_object_with_a_score_near_zero_is_removed(third_score, expected_count):
    logits = [draw_logits((left, 5, left + 20, 35)) for left in (0, 20, 40)]
    result = build_result(logits, [0.9, 0.5, third_score], [0])
    prediction = decode_result(apply_venice(result, "the three likeliest objects"))
    assert prediction.count == expected_count
    assert prediction.mask.sum() == 600 * expected_count


@pytest.mark.parametrize(("no_target_threshold", "expected"), [(None, True), (1, False)])
def test_only_a_threshold_keeps_a_best_object_with_a_score_near_zero(no_target_threshold, expected):
    result = build_result([draw_logits(LARGE_BOX)], [0.001], [0])
    assert decode_result(result, no_target_threshold=no_target_threshold).no_target is expected


def test_object_is_counted_although_its_neighbors_mask_extends_over_it():
    first = np.maximum(draw_logits((0, 5, 30, 35)), draw_logits((30, 5, 42, 35), value=1))
    result = build_result([first, draw_logits((30, 5, 48, 35))], [0.9, 0.6], [0, 1])
    assert decode_result(result).boxes.tolist() == [[0, 5, 30, 35], [30, 5, 48, 35]]


def test_fragment_inside_another_object_joins_that_object():
    first = np.maximum(draw_logits((0, 5, 30, 35)), draw_logits((50, 20, 53, 23), value=9))
    result = build_result([first, draw_logits((30, 5, 60, 35))], [0.9, 0.6], [0, 1])
    assert decode_result(result).boxes.tolist() == [[0, 5, 30, 35], [30, 5, 60, 35]]


def test_cleaned_instances_partition_a_non_empty_mask():
    rng = np.random.default_rng(0)
    for _ in range(30):
        logits = [cv2.resize(x, SIZE[::-1]) for x in rng.normal(-4, 4, (4, 8, 12)).astype("f4")]
        prediction = decode_result(build_result(logits, rng.uniform(0.1, 1, 4).tolist(), [0, 1, 2]))
        assert prediction.mask.any()
        np.testing.assert_array_equal(sum(x.mask for x in prediction.instances), prediction.mask)
