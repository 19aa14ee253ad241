"""Negatives: no-target samples that give an image the expression of another record, the donor."""

import logging
import random

import pytest
import torch

from hdc_venice.d2 import ReferringMapper, load_config
from hdc_venice.data import Record, Target, load_dataset
from hdc_venice.data.transforms.negatives import NegativeSampler, is_valid_negative, learn_synonyms
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.splits import load_validated_datasets

KITCHEN_CATEGORIES = ("cup", "kitchen", "wine glass", "person")


def make_record(expression, *targets, image_categories):
    return Record(
        0,
        "a.png",
        expression,
        tuple(Target([], category) for category in targets),
        image_categories=image_categories,
    )


@pytest.mark.parametrize(
    ("expression", "target", "present_categories", "expected"),
    [
        ("Both CUPS!", "kitchen", ("dog", "animal"), True),
        ("the wine glasses", "kitchen", (), True),
        ("the left one", "kitchen", ("dog", "animal"), False),
        ("the cup", "kitchen", ("bowl", "kitchen"), False),
        ("woman with a cup", "person", ("person",), False),
        ("the cup or the person", "kitchen", ("person",), False),
        ("the wine glass", "kitchen", ("Magnifying_Glass",), False),
        ("the cup", "kitchen", None, False),
    ],
)
def test_is_valid_negative_requires_a_mentioned_category_that_is_absent(
    expression, target, present_categories, expected
):
    donor = make_record(expression, target, image_categories=KITCHEN_CATEGORIES)
    assert (
        is_valid_negative(donor, make_record("", image_categories=present_categories)) is expected
    )


def test_learn_synonyms_finds_words_that_refer_to_one_category():
    def make_records(expression, category, images):
        return [
            make_record(expression, category, image_categories=())._replace(image=index)
            for index in images
        ]

    records = make_records("left guy", "person", range(9)) + make_records(
        "left one", "cup", range(9, 12)
    )
    synonyms = learn_synonyms(records + make_records("dude", "person", [0] * 20))
    assert synonyms == {"guy": "person"}
    assert is_valid_negative(records[0], make_record("", image_categories=("cup",)), synonyms)
    assert not is_valid_negative(
        records[0], make_record("", image_categories=("person",)), synonyms
    )


def test_is_valid_negative_counts_targets_as_present():
    donor = make_record("the cup", "cup", image_categories=("cup",))
    assert not is_valid_negative(donor, make_record("this", "cup", image_categories=("dog",)))


def test_negative_sampler_draws_absent_categories_with_its_probability():
    rng = random.Random(0)
    nouns = ["cup", "dog", "kite", "sofa", "tie"]
    records = []
    for index in range(300):
        present_categories = tuple(rng.sample(nouns, 2))
        records.append(
            make_record(
                f"left {present_categories[0]}",
                present_categories[0],
                image_categories=present_categories,
            )._replace(id=index)
        )
    sampler = NegativeSampler(records, 0.15, seed=0)
    pairs = [
        (record, sampler.sample_record(record, step)) for step in range(10) for record in records
    ]
    negatives = [sampled for original, sampled in pairs if sampled is not original]
    assert len(negatives) / len(pairs) == pytest.approx(0.15, abs=0.02)
    for record in negatives:
        assert not record.targets
        assert not any(noun in record.expression for noun in record.image_categories)


def test_batch_dataset_samples_negatives_by_step_and_only_in_training(synthetic_directory):
    cfg = load_config("demo.yaml", ["MODEL.HDC.TRAIN.NEGATIVES", 0.5, "DATALOADER.NUM_WORKERS", 0])
    records = SelectedRecords(load_validated_datasets([str(synthetic_directory / "train.jsonl")]))
    indices = range(120)

    def list_expressions(batch):
        return [sample["expression"] for sample in batch]

    (test_batch,) = BatchDataset(cfg, records).load([indices])
    first_batch, second_batch = BatchDataset(cfg, records, ReferringMapper(cfg)).load([indices] * 2)
    (resumed_batch,) = BatchDataset(cfg, records, ReferringMapper(cfg)).load(
        [indices], first_step=1
    )
    assert list_expressions(test_batch) == [records[index].expression for index in indices]
    assert (
        list_expressions(test_batch)
        != list_expressions(first_batch)
        != list_expressions(second_batch)
        == list_expressions(resumed_batch)
    )
    for original, sampled in zip(test_batch, first_batch, strict=True):
        if original["expression"] != sampled["expression"]:
            assert not (sampled["categories"] or torch.any(sampled["mask"]))


def test_negative_sampler_warns_if_negatives_are_infeasible(synthetic_directory, monkeypatch):
    warnings = []
    records = list(load_dataset(synthetic_directory / "train.jsonl"))
    monkeypatch.setattr(
        logging.getLogger("hdc_venice.data.transforms.negatives"), "warning", warnings.append
    )
    NegativeSampler(
        [record._replace(image_categories=None) for record in records], 0.15, 0
    ).warn_if_infeasible()
    assert "only about 0% of" in warnings.pop()
    NegativeSampler(records, 0, 0).warn_if_infeasible()
    assert not warnings
