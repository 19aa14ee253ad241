"""Whether a named model may use its Venice by default: it must lose gIoU on no val file."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.starter.scores import convert_instances
from hdc_venice import Predictor
from hdc_venice.data import Record, load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.venice import Venice
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.loop import select_on_cache
from tools.fit_starter_venice import cache_predictor_candidates

OPEN_VAL_FILES = ("ade20k/val_seen", "ade20k/val_unseen", "clothes/val", "reasonseg/val")
# Outside COCO's categories, and unlikely to be in a COCO image.
ABSENT_NAMES = (
    "tiger", "guitar", "rabbit", "lion", "piano", "violin", "monkey", "dolphin", "penguin",
    "helicopter", "tractor", "rocket", "drum", "trumpet", "hammer", "pineapple", "watermelon",
    "camel", "kangaroo", "snake", "turtle", "frog", "owl", "squirrel", "deer", "crocodile",
    "castle", "volcano", "telescope", "saxophone",
)  # fmt: skip
ABSENT_NAMES_PER_IMAGE = 6


def write_absent_names(source: Path, target: Path) -> Path:
    """Write no-target samples that ask for `ABSENT_NAMES` in the images of `source`."""
    rng = random.Random(0)
    records = [
        Record(f"{index}:{name}", image, f"{rng.choice(['a', 'the'])} {name}", ())
        for index, image in enumerate(load_dataset(source).images)
        for name in rng.sample(ABSENT_NAMES, ABSENT_NAMES_PER_IMAGE)
    ]
    write_jsonl(target, records)
    return target


def generate_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    """The open-vocabulary files are read from the directory `open` beside `data_directory`."""
    val_path = data_directory / "val.jsonl"
    instances_path = data_directory / "instances_val.json"
    dataset_paths = {
        "val": val_path,
        "generated": convert_instances(instances_path, output_directory / "generated.jsonl"),
        "absent": write_absent_names(val_path, output_directory / "absent.jsonl"),
        **{name: data_directory.parent / "open" / f"{name}.jsonl" for name in OPEN_VAL_FILES},
    }
    predictor = Predictor("starter", venice=False)
    venice = Venice.load("starter")
    for name, dataset_path in dataset_paths.items():
        cache_directory = output_directory / "default_venice" / name
        cache = cache_predictor_candidates(predictor, dataset_path, cache_directory)
        choice = select_on_cache(venice, cache, torch.arange(len(cache))).choice
        yield {
            "file": name,
            "alone": f"{100 * gather_candidates(cache.ious, cache.default).mean():.1f}",
            "Venice": f"{100 * gather_candidates(cache.ious, choice).mean():.1f}",
            "change": bootstrap_mean(gather_candidates(cache.gt_gains, choice), cache.images),
        }
