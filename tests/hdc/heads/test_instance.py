"""The training targets of `InstanceHead`. Its loss is tested in tests/hdc/losses."""

import numpy as np
import pytest

from hdc_venice.d2 import ReferringMapper
from hdc_venice.data import Record, Target, load_dataset
from hdc_venice.data.codecs.shapes import parse_box


@pytest.mark.parametrize(
    ("num_queries", "expected_ids"), [(0, [1, 1, 1, 1]), (3, [1, 2, 3, 3]), (10, [1, 2, 3, 4])]
)
def test_mapper_caps_instance_ids_at_the_query_count(
    synthetic_directory, num_queries, expected_ids
):
    image = load_dataset(synthetic_directory / "test.jsonl")[0].image
    targets = tuple(Target(parse_box([32 * index, 0, 32, 128])) for index in range(4))
    mapper = ReferringMapper(image_size=64, max_instances=num_queries)
    (sample,) = mapper.map_image_records([Record(0, image, "all", targets)])
    assert sample["mask"][30].tolist() == np.repeat(expected_ids, 16).tolist()
