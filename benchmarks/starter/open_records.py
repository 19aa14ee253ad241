"""The val records of `hdc-open`: its val files, and sets that are generated from val images."""

import csv
from collections import defaultdict
from pathlib import Path

from hdc_venice.data import Record, Target, load_dataset, masks
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.survey import image_key
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    get_name,
    group_records,
)
from hdc_venice.hdc.open_vocabulary.training.negatives import add_negatives
from hdc_venice.hdc.open_vocabulary.training.part_labels import label_parts
from hdc_venice.hdc.open_vocabulary.training.part_owners import PartOwner, find_part_owners

# Relative to the directory of the starter's data.
VAL_FILES = {
    "ADE20K, seen names": "../open/ade20k/val_seen.jsonl",
    "ADE20K, unseen names": "../open/ade20k/val_unseen.jsonl",
    "Clothes": "../open/clothes/val.jsonl",
    "RefCOCO and RefCOCO+": "val.jsonl",
    "ReasonSeg's short phrases": "../open/reasonseg/val.jsonl",
}
TRANSLATIONS_PATH = Path(__file__).with_name("translated_names.csv")  # Model-labelled.
LANGUAGES = {"de": "German", "es": "Spanish", "zh": "Chinese"}
MAX_PERSON_OWNERS = 8
MAX_PART_OWNERS = 2  # For each other category.
MAX_LOOKALIKE_OWNERS = 5
# For each category: other names for it, and names of similar things that are not in its images.
LOOKALIKES = {
    "cat": (["animal", "pet", "Katze"], ["tiger", "leopard", "rabbit"]),
    "dog": (["animal", "pet", "Hund"], ["wolf", "fox", "pig"]),
    "horse": (["animal", "Pferd"], ["donkey", "camel", "moose"]),
    "cow": (["animal", "cattle", "Kuh"], ["rhinoceros", "deer", "pig"]),
    "sheep": (["animal", "livestock", "Schaf"], ["llama", "deer", "pig"]),
    "airplane": (["aircraft", "vehicle", "Flugzeug"], ["helicopter", "rocket"]),
    "bus": (["vehicle", "coach"], ["tractor", "ambulance", "locomotive"]),
    "motorcycle": (["vehicle", "Motorrad"], ["tractor", "lawn mower", "wheelchair"]),
}


def read_val_files(data_directory: Path) -> dict[str, list[Record]]:
    return {name: list(load_dataset(data_directory / x)) for name, x in VAL_FILES.items()}


def sample_images(records: list[Record], stride: int) -> list[Record]:
    """Return the records of every `stride`-th image."""
    return [x for group in list(group_records(records).values())[::stride] for x in group]


def read_val_sets(cache: EncoderOutputCache, data_directory: Path) -> dict[str, list[Record]]:
    """Return the val files, and two sets of hard negatives."""
    record_sets = read_val_files(data_directory)
    referring = add_negatives(record_sets["RefCOCO and RefCOCO+"])
    return record_sets | {
        "Negatives of RefCOCO and RefCOCO+": [record for record in referring if not record.targets],
        "Look-alikes": _build_lookalike_records(cache, data_directory),
    }


def translate_records(records: list[Record]) -> dict[str, list[Record]]:
    """Return the "the NAME" `records` in each of `LANGUAGES`."""
    with TRANSLATIONS_PATH.open(encoding="utf-8") as file:
        translations = {row["en"]: row for row in csv.DictReader(file)}
    return {
        language: [x._replace(expression=translations[get_name(x)][code]) for x in records]
        for code, language in LANGUAGES.items()
    }


def read_val_parts(
    cache: EncoderOutputCache, data_directory: Path, output_directory: Path
) -> list[Record]:
    """Return parts on images that the model did not train on, labelled as its training parts."""
    path = output_directory / "val_parts.jsonl"
    if not path.exists():
        owners = [
            owner
            for category, category_owners in _find_val_owners(cache, data_directory).items()
            for owner in category_owners[
                : MAX_PERSON_OWNERS if category == "person" else MAX_PART_OWNERS
            ]
        ]
        train_owners = _find_owners(data_directory, "train")
        crop_directory = output_directory.resolve() / "crops"
        records = label_parts(cache, train_owners + owners, crop_directory, on_crops=False)
        images = {owner.image for owner in owners}
        write_jsonl(path, [record for record in records if record.image in images])
    return list(load_dataset(path))


def _build_lookalike_records(cache: EncoderOutputCache, data_directory: Path) -> list[Record]:
    owners_by_category = _find_val_owners(cache, data_directory)
    records: list[Record] = []
    for category, (synonyms, absent_names) in LOOKALIKES.items():
        for owner in owners_by_category[category][:MAX_LOOKALIKE_OWNERS]:
            for name in synonyms + absent_names:
                targets = (Target(masks.encode(owner.mask)),) if name in synonyms else ()
                records.append(Record(len(records), owner.image, f"the {name}", targets))
    return records


def _find_owners(data_directory: Path, split: str) -> list[PartOwner]:
    instances_path = data_directory / f"instances_{split}.json"
    return find_part_owners(instances_path, data_directory.resolve() / "images")


def _find_val_owners(cache: EncoderOutputCache, data_directory: Path) -> dict[str, list[PartOwner]]:
    """Return large objects by category. The val images have few, so unused VOC images join them."""
    owners_by_category = defaultdict(list)
    for owner in _find_owners(data_directory, "val") + _find_owners(data_directory, "train_voc"):
        if image_key(owner.image) not in cache.base.metadata.trained_images:
            owners_by_category[owner.category].append(owner)
    return owners_by_category
