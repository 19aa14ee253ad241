"""No-target records for the referring head, from other images' expressions."""

import random

from hdc_venice.data import Record
from hdc_venice.data.transforms.negatives import COLORS, NegativeSampler, build_attribute_negative
from hdc_venice.hdc.open_vocabulary.training.features import group_records

# An image's expressions would probably mention one of these, unlike "shirt", if it were there.
DISTINCTIVE_GARMENTS = frozenset({
    "apron", "beard", "cap", "dress", "glasses", "hat", "helmet", "hoodie", "scarf", "skirt",
    "suit", "sunglasses", "tie", "vest",
})  # fmt: skip
# The probabilities of generating a record with a wrong attribute, and one with an absent category.
ATTRIBUTE_PROBABILITIES = {COLORS: 0.14, DISTINCTIVE_GARMENTS: 0.04}
ABSENT_CATEGORY_PROBABILITY = 0.05


def add_negatives(all_records: list[Record]) -> list[Record]:
    """Return `all_records`, followed by generated ones without a target."""
    sampler = NegativeSampler(all_records, ABSENT_CATEGORY_PROBABILITY, seed=0)
    donors_by_attributes = {
        words: [record for record in all_records if words.intersection(record.expression.split())]
        for words in ATTRIBUTE_PROBABILITIES
    }
    rng = random.Random(0)
    negatives: list[Record | None] = []
    for records in group_records(all_records).values():
        for record in records:
            if (sampled := sampler.sample_record(record, step=0)) is not record:
                negatives.append(sampled)
            for words, donors in donors_by_attributes.items():
                if rng.random() < ATTRIBUTE_PROBABILITIES[words]:
                    negatives.append(build_attribute_negative(records, donors, words, rng))
    return [*all_records, *filter(None, negatives)]
