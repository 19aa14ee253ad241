"""Negative sampling: an image with another image's expression, which refers to nothing in it.

The record that provides the expression is the donor.
"""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hdc_venice.data import Dataset, Record
from hdc_venice.data.categories import PresentCategories, split_at_punctuation

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 100  # Donors to try for one record.
# `warn_if_infeasible` tries this many records, and warns if it finds a donor for less than this
# fraction of them.
FEASIBILITY_SAMPLE_COUNT = 200
MIN_FEASIBLE_FRACTION = 0.5
# Consider the images that have an expression with a given word. The word is a synonym of a category
# if that category is the target in at least this many, and this fraction, of them.
MIN_SYNONYM_IMAGES = 8
MIN_SYNONYM_FRACTION = 0.95
COLORS = frozenset(
    {"black", "blue", "brown", "green", "orange", "pink", "purple", "red", "white", "yellow"}
)


def learn_synonyms(records: Iterable[Record]) -> dict[str, str]:
    """Map each word, such as "guy", that nearly always refers to one category to that category."""
    images_by_word: dict[str, set[str]] = defaultdict(set)
    image_categories_by_word: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for record in records:
        if not record.targets:
            continue
        image_categories = [(record.image, target.category) for target in record.targets]
        for word in set(split_at_punctuation(record.expression)):
            images_by_word[word].add(record.image)
            image_categories_by_word[word].update(image_categories)
    synonyms = {}
    for word, pairs in image_categories_by_word.items():
        category, image_count = Counter(category for _, category in pairs).most_common(1)[0]
        if image_count >= max(MIN_SYNONYM_IMAGES, MIN_SYNONYM_FRACTION * len(images_by_word[word])):
            synonyms[word] = category
    return synonyms


def is_valid_negative(donor: Record, record: Record, synonyms: Mapping[str, str] = {}) -> bool:
    """Whether the annotations show that `donor`'s expression has no target in `record`'s image.

    The expression must mention a category, since "the left one" could match any image. The image
    must contain neither a mentioned category nor a category of the donor's targets.
    """
    if record.image_categories is None or not donor.targets:
        return False
    mentioned_categories = _find_mentioned_categories(donor, synonyms)
    if not mentioned_categories:
        return False
    present = PresentCategories(
        [*record.image_categories, *record.count_categories()], split_at_punctuation
    )
    return all(map(present.is_absent, [*mentioned_categories, *donor.count_categories()]))


def _find_mentioned_categories(record: Record, synonyms: Mapping[str, str]) -> list[str]:
    """Return the categories that the expression names: in singular, in plural or by a synonym."""
    words = set(split_at_punctuation(record.expression))
    stems = words | {word.removesuffix(suffix) for word in words for suffix in ("s", "es")}
    categories = [synonyms[word] for word in words if word in synonyms]
    for category in record.image_categories or ():
        category_words = split_at_punctuation(category)
        if category_words and stems.issuperset(category_words):
            categories.append(category)
    return categories


def build_attribute_negative(
    image_records: Sequence[Record],
    donors: Sequence[Record],
    attribute_words: frozenset[str],
    rng: random.Random,
) -> Record | None:
    """Make a no-target record from a donor's expression about a category that the image has.

    Of `attribute_words`, such as `COLORS`, the expression has only those that none of
    `image_records` has. No annotation proves that it matches nothing, but it rarely does.
    """
    image_words = {word for record in image_records for word in record.expression.split()}
    image_attributes = image_words & attribute_words
    image_categories = {name for record in image_records for name in record.count_categories()}
    for donor in rng.sample(donors, min(len(donors), MAX_ATTEMPTS)):
        has_same_categories = image_categories.issuperset(donor.count_categories())
        if has_same_categories and image_attributes.isdisjoint(donor.expression.split()):
            return image_records[0]._replace(expression=donor.expression, targets=())
    return None


class NegativeSampler:
    """Turns a fraction of the samples into no-target samples.

    Each choice depends only on the seed, the step and the sample, so that resuming is exact.
    """

    def __init__(self, donors: Sequence[Record] | Dataset, probability: float, seed: int) -> None:
        self.donors = donors
        self.probability = probability
        self.seed = seed
        self.synonyms = learn_synonyms(donors) if self.probability else {}

    def sample_record(
        self, record: Record, step: int, donor_indices: range | None = None
    ) -> Record:
        """Return `record` or, with `self.probability`, a no-target version if a donor is found.

        Args:
            donor_indices: the donors to draw from, by default all. Pass those of the record's own
                dataset, so that the model cannot recognize a negative by its wording.
        """
        if not self.probability:
            return record
        rng = random.Random(f"{self.seed} {step} {record.id}")
        if rng.random() < self.probability:
            return self._draw_negative(record, rng, donor_indices)
        return record

    def warn_if_infeasible(self) -> None:
        """Warn if the data allows far fewer negatives than `self.probability` requests."""
        if not self.probability:
            return
        rng = random.Random(0)
        records = [
            self.donors[rng.randrange(len(self.donors))] for _ in range(FEASIBILITY_SAMPLE_COUNT)
        ]
        feasible_count = sum(self._draw_negative(record, rng) is not record for record in records)
        feasible_fraction = feasible_count / len(records)
        if feasible_fraction < MIN_FEASIBLE_FRACTION:
            logger.warning(
                f"MODEL.HDC.TRAIN.NEGATIVES is {self.probability}, but only about "
                f"{feasible_fraction:.0%} of the samples can be given an expression that is "
                "certain to have no target. That needs `all_categories` in the data, and "
                "expressions that name a category."
            )

    def _draw_negative(
        self, record: Record, rng: random.Random, donor_indices: range | None = None
    ) -> Record:
        if record.image_categories is None:
            return record
        donor_indices = donor_indices or range(len(self.donors))
        for _ in range(MAX_ATTEMPTS):
            donor = self.donors[rng.choice(donor_indices)]
            if is_valid_negative(donor, record, self.synonyms):
                return record._replace(expression=donor.expression, targets=())
        return record
