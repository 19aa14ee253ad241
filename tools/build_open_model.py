#!/usr/bin/env python
"""Train the heads of the open-vocabulary model hdc-open, and write its file. Rerun to resume.

docs/hdc-open.md describes the layout of the data directory.
"""

import argparse
import random
from collections.abc import Iterable
from pathlib import Path

import torch

from hdc_venice import reuse_freed_memory
from hdc_venice.data import Record, load_dataset
from hdc_venice.data.conversion.from_coco import convert_from_coco
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.survey import image_key
from hdc_venice.devices import has_fast_bfloat16
from hdc_venice.hdc.checkpoint.model_zoo import OPEN_FILE, SIGLIP_FILE, STARTER_MODEL
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile, load_encoder
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache, group_records
from hdc_venice.hdc.open_vocabulary.training.part_labels import label_parts, select_training_parts
from hdc_venice.hdc.open_vocabulary.training.part_owners import PartOwner, find_part_owners
from hdc_venice.hdc.open_vocabulary.training.part_prototypes import add_part_prototypes
from hdc_venice.hdc.open_vocabulary.training.pipeline import (
    TrainingRecords,
    split_images,
    train_heads,
)
from hdc_venice.predictor import load_any_model

NAME_FILES = ("open/ade20k/train.jsonl", "open/clothes/train.jsonl")
REFERRING_FILES = (
    "real/train.jsonl",
    "real/train_boxes.jsonl",
    "open/coco_sentences/refcocog.jsonl",
    "open/coco_sentences/refcocog_boxes.jsonl",
)
NUM_STEPS = 2000
# The fraction of each file's images that the selector is fitted on.
REFCOCO_FRACTION = 0.25
REFCOCOG_FRACTION = 0.5
VOC_FRACTION = 0.25
MAX_RECORDS_PER_IMAGE = 10


def sample_records(records: Iterable[Record], image_fraction: float) -> list[Record]:
    rng = random.Random(0)
    _, selected_images = split_images(group_records(records), image_fraction)
    return [
        record
        for group in selected_images.values()
        for record in rng.sample(group, min(len(group), MAX_RECORDS_PER_IMAGE))
    ]


def read_records(path: Path) -> list[Record]:
    """Resolve the image paths, as several files refer to the same images."""
    return [x._replace(image=str(Path(x.image).resolve())) for x in load_dataset(path)]


def read_training_records(data_directory: Path) -> TrainingRecords:
    real_directory = data_directory / "real"
    report = ValidationReport()
    # The base model, `starter`, did not train on these images. Their expressions include no-target
    # ones.
    voc_path = real_directory / "instances_train_voc.json"
    voc_records = list(convert_from_coco(voc_path, real_directory / "images", report))
    report.raise_if_errors()
    referring_sets = [read_records(data_directory / name) for name in REFERRING_FILES]
    refcoco, _, refcocog, _ = referring_sets
    return TrainingRecords(
        names=[record for name in NAME_FILES for record in load_dataset(data_directory / name)],
        referring=[record for records in referring_sets for record in records],
        selector={
            "refcoco": sample_records(refcoco, REFCOCO_FRACTION),
            "refcocog": sample_records(refcocog, REFCOCOG_FRACTION),
            "voc": sample_records(voc_records, VOC_FRACTION),
        },
    )


def read_part_records(
    cache: EncoderOutputCache, owners: list[PartOwner], work_directory: Path
) -> list[Record]:
    """Return the model-labelled parts of `owners`. The first call labels them."""
    path = work_directory / "parts.jsonl"
    if not path.exists():
        write_jsonl(path, label_parts(cache, owners, work_directory.resolve() / "crops"))
    return select_training_parts(load_dataset(path))


def build_cache(directory: Path, dtype: torch.dtype) -> EncoderOutputCache:
    base = load_any_model(STARTER_MODEL)
    encoder = load_encoder(SIGLIP_FILE)
    encoder.prepare_for_inference(dtype)
    if dtype == torch.int8:
        base.prepare_for_inference(dtype)
    return EncoderOutputCache(directory, base, encoder, dtype)


def build_caches(work_directory: Path) -> tuple[EncoderOutputCache, EncoderOutputCache]:
    """Return the caches for the images of names, and for those of referring expressions."""
    is_bfloat16 = has_fast_bfloat16(torch.device("cpu"))
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    cache = build_cache(work_directory / "features", dtype)
    if is_bfloat16 or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return cache, cache
    # The referring head tolerates int8, which encodes twice as fast as float32.
    return cache, build_cache(work_directory / "int8_features", torch.int8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path, help="holds the caches and checkpoints")
    parser.add_argument("--output", type=Path, default=OPEN_FILE, help="default: the packaged file")
    args = parser.parse_args()
    reuse_freed_memory()
    torch.set_flush_denormal(True)
    records = read_training_records(args.data_directory)
    cache, referring_cache = build_caches(args.work_directory)
    heads = train_heads(cache, referring_cache, records, args.work_directory, NUM_STEPS)
    real_directory = args.data_directory / "real"
    owners = find_part_owners(real_directory / "instances_train.json", real_directory / "images")
    add_part_prototypes(cache, heads, read_part_records(cache, owners, args.work_directory))
    record_sets = (records.names, records.referring, *records.selector.values())
    image_paths = {record.image for record_set in record_sets for record in record_set}
    image_paths |= {owner.image for owner in owners}
    image_keys = torch.tensor(sorted(map(image_key, image_paths)))
    OpenVocabularyModelFile(heads.state_dict(), STARTER_MODEL, list(SIGLIP_FILE), image_keys).write(
        args.output
    )
    print(args.output)


if __name__ == "__main__":
    main()
