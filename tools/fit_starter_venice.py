#!/usr/bin/env python
"""Fit the Venice mask re-rankers of the pretrained models `starter` and `starter-sam`.

python tools/fit_starter_venice.py DATA OUTPUT

The starter is trained on every image, and rarely fails on those. So a proxy model is trained in the
same way without some images, and Venice is fitted on its errors on them. This transfers because
Venice reads only measurements that mean the same in both models. Repeat the command to resume.
"""

import itertools
import random
import subprocess
import sys
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

from hdc_venice import Predictor, reuse_freed_memory
from hdc_venice.data import Record, load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.transforms.negatives import (
    COLORS,
    NegativeSampler,
    build_attribute_negative,
    learn_synonyms,
)
from hdc_venice.data.transforms.pairs import join_with_partner
from hdc_venice.devices import choose_device, has_fast_bfloat16
from hdc_venice.predictor import load_any_model, load_outliner
from hdc_venice.utils.hashing import hash_to_unit_interval
from hdc_venice.utils.logging import set_up_logging
from hdc_venice.venice import Cache, Candidates, Venice, fit
from hdc_venice.venice.fitting.records import cache_dataset
from hdc_venice.venice.hosts import CATEGORY_LOGIT_OFFSET
from hdc_venice.venice.model import PRETRAINED_FILES
from hdc_venice.weights import fingerprint

# The proxy model holds out this fraction of the images with boxes, and all images with masks.
BOX_HOLDOUT_FRACTION = 0.35
PROXY_EPOCHS = 4.5
CACHE_BATCH_SIZE = 16
# The probability of generating each type of expression from a human-written one. The types are
# part of the random seeds and of the record ids.
GENERATION_PROBABILITIES = {
    "starter": {"pair": 0.3, "absent": 0.2, "false": 0.2},
    "starter-sam": {"pair": 0.3, "absent": 0.1},
}


def train_proxy_model(
    data_directory: Path, output_directory: Path, held_out_names: set[str]
) -> Path:
    """Train as the starter was trained, without the images named `held_out_names`.

    Returns:
        The path of the model file.
    """
    proxy_directory = output_directory / "stand_in"
    source_paths = [data_directory / "train_boxes.jsonl"]
    source_paths += sorted(output_directory.glob("from_*.jsonl"))
    train_paths = [proxy_directory / path.name for path in source_paths]
    for source_path, train_path in zip(source_paths, train_paths, strict=True):
        records = load_dataset(source_path)
        write_jsonl(
            train_path,
            (record for record in records if Path(record.image).name not in held_out_names),
        )
    command = [sys.executable, "-m", "hdc_venice", "train", "--config-file", "starter.yaml"]
    command += ["--resume", "MODEL.HDC.TRAIN.EPOCHS", str(PROXY_EPOCHS)]
    command += ["OUTPUT_DIR", str(proxy_directory / "run")]
    command += ["DATASETS.TEST", str(data_directory / "val.jsonl")]
    command += ["DATASETS.TRAIN", *map(str, train_paths)]
    subprocess.run(command, check=True)
    return proxy_directory / "run" / "model_final.pth"


def add_generated_records(
    records: Sequence[Record], synonyms: dict[str, str], probabilities: dict[str, float]
) -> Iterator[Record]:
    """Yield `records`, and generated ones with two targets or none, whose ids name their type."""
    negative_sampler = NegativeSampler(records, probability=1, seed=0)
    negative_sampler.synonyms = synonyms
    color_records = [record for record in records if COLORS.intersection(record.expression.split())]
    get_image = attrgetter("image")
    for _, group in itertools.groupby(sorted(records, key=get_image), get_image):
        image_records = list(group)
        yield from image_records
        for record, record_type in itertools.product(image_records, probabilities):
            rng = random.Random(f"{record_type} {record.id}")
            if rng.random() >= probabilities[record_type]:
                continue
            if record_type == "pair":
                generated = join_with_partner(record, image_records)
            elif record_type == "absent":
                generated = negative_sampler.sample_record(record, 0)
            else:
                generated = build_attribute_negative(image_records, color_records, COLORS, rng)
            if generated is not None and generated is not record:
                yield generated._replace(id=f"{record_type}:{record.id}")


def choose_sam_dtype() -> torch.dtype:
    return torch.bfloat16 if has_fast_bfloat16(choose_device()) else torch.float32


def build_host_predictor(weights: Path, uses_sam: bool) -> Predictor:
    dtype = choose_sam_dtype() if uses_sam else torch.float32
    predictor = Predictor(weights, venice=False, dtype=dtype)
    if uses_sam:
        predictor.outliner = load_outliner(predictor.device, predictor.dtype)
    return predictor


def cache_predictor_candidates(
    predictor: Predictor, dataset_path: Path, cache_directory: Path
) -> Cache:
    """Cache the candidates of `predictor` for a dataset, or resume that, and open the cache."""

    def run_host(records: list[Record]) -> Candidates:
        return predictor.build_candidates(
            (image_path, [record.expression for record in image_records])
            for image_path, image_records in itertools.groupby(records, attrgetter("image"))
        )

    cache_dataset(run_host, dataset_path, cache_directory, batch_size=CACHE_BATCH_SIZE)
    return Cache.open(cache_directory)


def restrict_to_known_categories(venice: Venice) -> None:
    """Exclude expressions that name none of the model's categories from Venice's input range.

    Every no-target expression of the fitting data names a category. So Venice learns that an
    expression which names none has a target, and that is false for "a tiger".
    """
    column = venice.host.embedding_size + CATEGORY_LOGIT_OFFSET
    lower_bounds, _ = venice.input_range.bounds
    lower_bounds[column] = 0


def main(data_directory: Path, output_directory: Path) -> None:
    mask_records = list(load_dataset(data_directory / "train.jsonl"))
    box_records = list(load_dataset(data_directory / "train_boxes.jsonl"))
    synonyms = learn_synonyms(mask_records + box_records)
    box_image_names = np.array([Path(record.image).name for record in box_records])
    is_held_out = hash_to_unit_interval(box_image_names, "venice") < BOX_HOLDOUT_FRACTION
    held_out_records = [*mask_records, *itertools.compress(box_records, is_held_out)]
    held_out_names = {Path(record.image).name for record in held_out_records}
    proxy_weights = train_proxy_model(data_directory, output_directory, held_out_names)
    starter_fingerprint = fingerprint(load_any_model("starter"))

    # "starter-sam" uses masks only, because a box cannot show which of SAM's outlines is the best.
    for name, records in (("starter", held_out_records), ("starter-sam", mask_records)):
        dataset_path = output_directory / "venice" / f"{name}.jsonl"
        probabilities = GENERATION_PROBABILITIES[name]
        write_jsonl(dataset_path, add_generated_records(records, synonyms, probabilities))
        uses_sam = name == "starter-sam"
        predictor = build_host_predictor(proxy_weights, uses_sam)
        cache_name = f"{name}{'_sam' if uses_sam else ''}_{fingerprint(predictor.model)}"
        cache_directory = dataset_path.with_name(cache_name)
        venice = fit(cache_predictor_candidates(predictor, dataset_path, cache_directory))
        venice.host = venice.host._replace(fingerprint=starter_fingerprint)
        restrict_to_known_categories(venice)
        venice.save(PRETRAINED_FILES[name])
        print(PRETRAINED_FILES[name])


if __name__ == "__main__":
    set_up_logging()
    reuse_freed_memory()
    main(*map(Path, sys.argv[1:]))
