"""Splitting masks into instances, and sorting them."""

import pytest
import torch

from hdc_venice.hdc.open_vocabulary.instances import (
    partition_objects,
    rank_instances,
    split_instances,
    suppress_duplicates,
)
from hdc_venice.ops.components import connected_components


def draw_columns(*ranges):
    """Return one (8, 24) mask for each range of columns."""
    columns = torch.arange(24).expand(8, 24)
    return torch.stack([(columns >= start) & (columns < stop) for start, stop in ranges])


@pytest.mark.parametrize(
    ("quality", "expected_ranges"),
    [(3.0, [(0, 6), (6, 10), (20, 23)]), (-3.0, [(0, 10), (20, 23)])],
)
def test_split_instances_divides_components_only_by_good_proposals(quality, expected_ranges):
    (components,) = connected_components(draw_columns((0, 10), (20, 23)).any(0, keepdim=True))
    object_logits = draw_columns((0, 6), (6, 10)).float() - 0.5
    instances = split_instances(components, object_logits, torch.full([2], quality))
    assert instances.equal(draw_columns(*expected_ranges))


@pytest.mark.parametrize("labels", [(1, 2, 3), (9, 5, 7)])
def test_split_instances_orders_equal_areas_by_position(labels):
    expected = draw_columns((0, 3), (8, 11), (20, 23))
    components = (expected * torch.tensor(labels)[:, None, None]).sum(0)
    assert split_instances(components, -torch.ones(2, 8, 24), torch.ones(2)).equal(expected)


def test_split_instances_returns_none_for_empty_mask():
    components = torch.zeros(8, 24, dtype=torch.int64)
    assert split_instances(components, torch.ones(2, 8, 24), torch.ones(2)).shape == (0, 8, 24)


def test_partition_objects_splits_overlaps_and_absorbs_nested_proposals():
    masks = draw_columns((0, 10), (8, 16), (2, 5))
    logits = torch.where(masks, torch.tensor([1.0, 2.0, 3.0])[:, None, None], -1)
    instances = partition_objects(logits, torch.tensor([3.0, 2.0, 1.0]))
    assert instances.equal(draw_columns((0, 8), (8, 16)))


def test_suppress_duplicates_keeps_one_of_equal_masks_with_equal_scores():
    masks = draw_columns((0, 6), (0, 6), (10, 16), (11, 16))
    is_kept = suppress_duplicates(masks, torch.tensor([1, 1, 2, 3]), torch.ones(4).bool())
    assert is_kept[:2].sum() == 1
    assert is_kept[2:].tolist() == [False, True]


@pytest.mark.parametrize(
    ("direction", "expected_order"),
    [("left", [1, 0, 2]), ("right", [2, 0, 1]), ("large", [0, 2, 1]), ("near", [2, 0, 1])],
)
def test_rank_instances_orders_by_direction(direction, expected_order):
    instances = draw_columns((8, 14), (0, 2), (18, 22))
    (anchor,) = draw_columns((22, 24))
    assert rank_instances(instances, [direction], anchor).argsort().tolist() == expected_order


@pytest.mark.parametrize("direction", ["left", "small", "middle"])
def test_rank_instances_ranks_padding_last(direction):
    instances = draw_columns((8, 14), (0, 2), (15, 19), (22, 23))
    expected = rank_instances(instances, [direction]).tolist()
    padded = torch.cat([torch.zeros_like(instances), instances])
    assert rank_instances(padded, [direction]).tolist() == [4, 5, 6, 7, *expected]
