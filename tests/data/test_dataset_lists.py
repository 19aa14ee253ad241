"""Naming several datasets on the command line."""

import pytest

from hdc_venice.config.loading import parse_overrides


@pytest.mark.parametrize(
    "arguments", [["a", "b+"], ["a,b+"], ["a,", "b+"], ["[a, b+]"], ["('a', 'b+')"]]
)
def test_parse_overrides_accepts_a_dataset_list_without_parentheses(arguments):
    pairs = parse_overrides(["DATASETS.TEST", *arguments, "OUTPUT_DIR", "c,d"])
    assert pairs == [("DATASETS.TEST", ["a", "b+"]), ("OUTPUT_DIR", "c,d")]
