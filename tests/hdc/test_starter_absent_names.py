"""The pretrained `starter` model on nouns that are outside its categories and not in the image.

It should predict "no target", and the Venice re-ranker should keep that default candidate.
"""

import pytest

from benchmarks.starter.default_venice import write_absent_names
from hdc_venice import Predictor
from hdc_venice.data import load_dataset
from tests.support import ROOT, get_sample_directory

pytestmark = pytest.mark.slow


def test_starter_predicts_no_target_for_absent_names(tmp_path):
    source_path = get_sample_directory("real") / "val.jsonl"
    dataset = load_dataset(write_absent_names(source_path, tmp_path / "absent.jsonl"))
    expressions_by_image = {image: [] for image in dataset.images}
    for record in dataset:
        expressions_by_image[record.image].append(record.expression)
    predictions = Predictor("starter").stream(expressions_by_image.items())
    assert sum(prediction.no_target for prediction in predictions) >= 0.9 * len(dataset)


def test_starter_venice_keeps_the_default_candidate_for_unknown_names():
    predictor = Predictor("starter", venice="starter")
    expressions = ["a tiger", "a guitar", "the rabbit", "the piano", "a helicopter"]
    for file_name in ("pizza.jpg", "bathroom.jpg", "cats.jpg"):
        for prediction in predictor(ROOT / "hdc_venice/deploy/examples" / file_name, expressions):
            (selected,) = (candidate for candidate in prediction.rivals if candidate.is_chosen)
            assert selected.is_default
