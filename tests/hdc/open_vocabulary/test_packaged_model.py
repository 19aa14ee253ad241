"""The packaged open-vocabulary model `hdc-open`, with its real encoders."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from hdc_venice import Predictor
from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.hdc.checkpoint.model_zoo import SIGLIP_FILE
from tests.support import ROOT, compute_giou, get_sample_directory

pytestmark = pytest.mark.slow

EXAMPLE_PATH = ROOT / "hdc_venice/deploy/examples/cats.jpg"


@pytest.fixture(scope="module")
def default_predictor():
    return Predictor(device="cpu", clean_masks=False)


@pytest.mark.parametrize(
    ("sample_name", "file_name", "image_stride", "expected_giou"),
    [
        ("open", "ade20k/val_unseen.jsonl", 5, 60.2),
        ("open", "clothes/val.jsonl", 10, 70.3),
        ("real", "val.jsonl", 18, 60.1),
    ],
)
def test_default_model_reproduces_validation_giou(
    default_predictor, tmp_path, sample_name, file_name, image_stride, expected_giou
):
    dataset = load_dataset(get_sample_directory(sample_name) / file_name)
    images = dataset.images[::image_stride]
    subset_path = tmp_path / "subset.jsonl"
    write_jsonl(subset_path, (record for record in dataset if record.image in images))
    assert compute_giou(default_predictor, subset_path) == pytest.approx(expected_giou, abs=1)


def test_default_model_segments_names_outside_coco(default_predictor):
    expressions = ["the cat on the left", "both cats", "the collars", "the piano, the guitar"]
    predictions = default_predictor(EXAMPLE_PATH, expressions)
    assert [prediction.counts for prediction in predictions] == [
        {"cat": 1},
        {"cat": 2},
        {"collar": 2},
        {"piano": 0, "guitar": 0},
    ]


@pytest.mark.parametrize("expression", ["both cats", "the black cats", "the cats with collars"])
def test_default_model_segments_all_instances_of_a_plural(default_predictor, expression):
    actual, left, right = default_predictor(
        EXAMPLE_PATH, [expression, "the cat on the left", "the cat on the right"]
    )
    assert actual.count == 2
    assert actual.mask[left.mask | right.mask].mean() > 0.9


def test_sam_outlines_raise_the_giou_on_clothes(default_predictor, tmp_path):
    dataset = load_dataset(get_sample_directory("open") / "clothes/val.jsonl")
    images = dataset.images[1::20]
    subset_path = tmp_path / "subset.jsonl"
    write_jsonl(subset_path, (x for x in dataset if x.image in images and x.targets))
    sam_predictor = Predictor("hdc-open-sam", device="cpu", clean_masks=False)
    giou_with_sam = compute_giou(sam_predictor, subset_path)
    assert giou_with_sam > compute_giou(default_predictor, subset_path) + 2


def test_default_model_segments_parts_within_their_owner(default_predictor):
    expressions = ["both cats", "the heads", "the ears", "the wheels"]
    cats, heads, ears, wheels = default_predictor(EXAMPLE_PATH, expressions)
    assert heads.counts == {"head": 2}
    assert 0 < ears.mask.sum() < heads.mask.sum() < cats.mask.sum() / 2
    assert (heads.mask & cats.mask).sum() > 0.8 * heads.mask.sum()
    assert wheels.no_target


def test_int8_stream_is_close_to_float32(default_predictor):
    requests = [
        (EXAMPLE_PATH, ["the collars", "the cat on the left"]),
        (EXAMPLE_PATH.with_name("bathroom.jpg"), ["the wall", "the floor", "the toilet"]),
    ]
    int8_predictor = Predictor(device="cpu", dtype=torch.int8, clean_masks=False)
    pairs = zip(int8_predictor.stream(requests), default_predictor.stream(requests), strict=True)
    ious = [(x.mask & y.mask).sum() / (x.mask | y.mask).sum() for x, y in pairs]
    assert 0.9 < np.mean(ious) < 1


def test_sentencepiece_tokenizer_matches_transformers(default_predictor):
    reference = AutoTokenizer.from_pretrained(SIGLIP_FILE.repository, revision=SIGLIP_FILE.revision)
    for text in ("the fire extinguisher", "die tür,  der himmel", "天空 🎸"):
        assert default_predictor.model.encoder.tokenize_text(text) == reference.encode(text)


def test_packaged_venice_was_fitted_for_the_packaged_model():
    predictor = Predictor(venice="hdc-open", device="cpu")
    prediction = predictor(ROOT / "hdc_venice/deploy/examples/cats.jpg", "the cat on the left")
    assert predictor.reranking.model.host.fingerprint
    assert prediction.count == 1
    assert "the second object" in [rival.name for rival in prediction.rivals]
