"""Fit hdc-open's Venice mask re-ranker, and print its cross-validated gain on each val file.

The val files are the only labeled images that hdc-open did not train on, so Venice is fitted on
them. Run it as `python -m tools.fit_open_venice`, and repeat that to resume.
docs/venice.md describes the data directory.
"""

import argparse
import itertools
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import torch
from tabulate import tabulate

from hdc_venice import Predictor, reuse_freed_memory
from hdc_venice.data import Record, load_dataset
from hdc_venice.data.conversion.from_coco import convert_from_coco
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.transforms.negatives import learn_synonyms
from hdc_venice.devices import precision
from hdc_venice.hdc.checkpoint.model_zoo import OPEN_MODEL
from hdc_venice.hdc.network import CachedFeatures
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.utils.logging import set_up_logging
from hdc_venice.venice import Cache, Candidates, Recipe, fit
from hdc_venice.venice.analysis.cross_validation import cross_validate
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.records import cache_dataset
from hdc_venice.venice.model import PRETRAINED_FILES
from hdc_venice.weights import fingerprint
from tools.fit_starter_venice import (
    GENERATION_PROBABILITIES,
    add_generated_records,
    choose_sam_dtype,
)

OPEN_FILES = {
    "seen": "open/ade20k/val_seen.jsonl",
    "unseen": "open/ade20k/val_unseen.jsonl",
    "clothes": "open/clothes/val.jsonl",
    "reasonseg": "open/reasonseg/val.jsonl",
}
TEMPLATE_STRIDE = 3  # Every third of the expressions from the COCO file is used.
CACHE_BATCH_SIZE = 64
NUM_FOLDS = 4
RECIPE_FILE = "venice/hdc_open.yaml"


class CachedHost:
    """Maps records to candidate masks for `cache_dataset`, from cached encoder outputs."""

    def __init__(self, weights: str, feature_directory: Path) -> None:
        dtype = choose_sam_dtype()
        model = Predictor(weights, venice=False, device="cpu", dtype=dtype).model
        assert isinstance(model, OpenVocabularyModel)
        self.model = model
        self.fingerprint = fingerprint(model)
        self._encoder_outputs = EncoderOutputCache(feature_directory, model, model.encoder, dtype)

    def __call__(self, records: list[Record]) -> Candidates:
        batches = [
            self._build_candidates(image_path, [record.expression for record in image_records])
            for image_path, image_records in itertools.groupby(records, attrgetter("image"))
        ]
        return Candidates.concatenate(batches)

    @torch.no_grad()
    def _build_candidates(self, image_path: str, expressions: list[str]) -> Candidates:
        outputs = self._encoder_outputs.get_outputs(image_path)
        with precision(self.model.device, self._encoder_outputs.dtype):
            features = CachedFeatures(image_features=self.model.open_network.encode_image(outputs))
        batch = self.model.collate_expressions([outputs.pixels] * len(expressions), expressions)
        _, candidates = self.model.predict_candidates(batch._replace(cached_features=features))
        return candidates


def read_datasets(data_directory: Path) -> dict[str, list[Record]]:
    """Return the val files, and two sets of generated expressions with several targets or none."""
    datasets = {name: list(load_dataset(data_directory / x)) for name, x in OPEN_FILES.items()}
    real_directory = data_directory / "real"
    referring = list(load_dataset(real_directory / "val.jsonl"))
    synonyms = learn_synonyms(list(load_dataset(real_directory / "train.jsonl")))
    referring_ids = {record.id for record in referring}
    extended = add_generated_records(referring, synonyms, GENERATION_PROBABILITIES["starter"])
    report = ValidationReport()
    templates = convert_from_coco(
        real_directory / "instances_val.json", real_directory / "images", report
    )
    image_names = {Path(record.image).name for record in referring}  # These are encoded anyway.
    templates_on_val = [x for x in templates if Path(x.image).name in image_names]
    report.raise_if_errors()
    datasets |= {
        "referring": referring,
        "pairs_and_negatives": [record for record in extended if record.id not in referring_ids],
        "templates": templates_on_val[::TEMPLATE_STRIDE],
    }
    # The expressions about parts are too few to learn from. Without them, parts are outside
    # Venice's input range, so it keeps the model's prediction for them.
    return {
        name: [x for x in records if not has_known_part(x)] for name, records in datasets.items()
    }


def has_known_part(record: Record) -> bool:
    return any(clause.is_known_part for clause in parse_expression(record.expression))


def generate_rows(cache: Cache, recipe: Recipe) -> Iterator[dict[str, object]]:
    """Cross-validate `recipe` by image. Yield a row for each dataset, and for the open ones."""
    results, _ = cross_validate(cache, recipe, NUM_FOLDS)
    choices = {
        "alone": cache.default,
        "rule": results.rule_choice,
        "Venice": results.choice,
        "best": cache.gt_gains.argmax(1),
    }
    ious = {method: gather_candidates(cache.ious, choice) for method, choice in choices.items()}
    subsets = {
        Path(name).name: cache.source_indices == index
        for index, name in enumerate(cache.source_names)
    }
    subsets["all open files"] = torch.stack([subsets[name] for name in OPEN_FILES]).any(0)
    for name, subset in subsets.items():
        row: dict[str, object] = {"file": name, "expressions": int(subset.sum())}
        row |= {method: f"{100 * values[subset].mean():.1f}" for method, values in ious.items()}
        for method in ("alone", "rule"):
            gains = (ious["Venice"] - ious[method])[subset]
            row[f"Venice over {method}"] = bootstrap_mean(gains, cache.images[subset])
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path, help="holds the caches")
    parser.add_argument("--weights", default=OPEN_MODEL, help="default: the packaged model")
    parser.add_argument(
        "--output", default=PRETRAINED_FILES[OPEN_MODEL], help="default: the packaged file"
    )
    args = parser.parse_args()
    set_up_logging()
    reuse_freed_memory()
    torch.set_flush_denormal(True)
    host = CachedHost(args.weights, args.work_directory / "features")
    cache_directories = []
    for name, records in read_datasets(args.data_directory).items():
        directory = args.work_directory / f"venice_{host.fingerprint}" / name
        dataset_path = directory.with_suffix(".jsonl")
        write_jsonl(dataset_path, sorted(records, key=attrgetter("image")))
        cache_dataset(host, dataset_path, directory, batch_size=CACHE_BATCH_SIZE)
        cache_directories.append(directory)
    cache = Cache.open(*cache_directories)
    recipe = Recipe.from_file(RECIPE_FILE)
    fit(cache, recipe).save(args.output)
    print(tabulate(list(generate_rows(cache, recipe)), "keys", "github"))


if __name__ == "__main__":
    main()
