"""Training all heads of an open-vocabulary model, with a checkpoint after each stage."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hdc_venice.data import Record
from hdc_venice.data.survey import image_key
from hdc_venice.hdc.open_vocabulary.dense_head import DenseMaskHead
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyHeads
from hdc_venice.hdc.open_vocabulary.selector import SourceSelector
from hdc_venice.hdc.open_vocabulary.training.dense import train_dense_head
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    RecordsByImage,
    group_records,
)
from hdc_venice.hdc.open_vocabulary.training.negatives import add_negatives
from hdc_venice.hdc.open_vocabulary.training.prototypes import fit_prototypes
from hdc_venice.hdc.open_vocabulary.training.referring import (
    build_referring_head,
    train_referring_head,
)
from hdc_venice.hdc.open_vocabulary.training.selector import (
    SelectorSamples,
    collect_samples,
    fit_selector,
)
from hdc_venice.utils.hashing import hash_json, hash_to_unit_interval
from hdc_venice.weights import fingerprint, read_tensors, write_stored

STAGE_FORMAT = "training stage"
# This fraction of the images of `TrainingRecords.names` fits the selector, not the other heads.
HOLDOUT_FRACTION = 0.1
HOLDOUT_SALT = "open-vocabulary selector"


class TrainingRecords(NamedTuple):
    names: list[Record]  # Expressions of the form "the NAME", with masks of all instances.
    referring: list[Record]  # Referring expressions with masks or boxes, for the referring head.
    # Sets of referring expressions with masks, for the selector. The referring head does not train
    # on their images.
    selector: Mapping[str, list[Record]]


def train_heads(
    name_cache: EncoderOutputCache,
    referring_cache: EncoderOutputCache,
    records: TrainingRecords,
    directory: Path,
    num_steps: int,
) -> OpenVocabularyHeads:
    """Fit the prototypes and all heads. Finished stages are read from disk.

    Args:
        name_cache, referring_cache: encode the images of `records.names`, and all other images.
        directory: holds the result of each stage, under a hash of its records and settings.
        num_steps: the number of training steps of the dense head.
    """
    train_images, holdout_images = split_images(group_records(records.names))
    prototypes = fit_prototypes(name_cache, train_images)
    selector_images = {name: group_records(x) for name, x in records.selector.items()}
    reserved_images = set().union(*selector_images.values())
    referring_records = [x for x in records.referring if x.image not in reserved_images]
    referring_images = group_records(add_negatives(referring_records))
    heads = OpenVocabularyHeads(
        evidence=prototypes.extractor,
        dense=DenseMaskHead(encoder_channels=prototypes.extractor.encoder_channels),
        referring=build_referring_head(name_cache, prototypes, referring_images),
        selector=SourceSelector(),
    )
    model = OpenVocabularyModel(base=name_cache.base, encoder=name_cache.encoder, heads=heads)
    network = model.open_network

    def compute_dense_state() -> dict[str, Any]:
        return train_dense_head(name_cache, prototypes, train_images, num_steps).state_dict()

    def compute_referring_state() -> dict[str, Any]:
        return train_referring_head(network, referring_cache, referring_images).state_dict()

    def compute_samples(cache: EncoderOutputCache, images: RecordsByImage) -> dict[str, Any]:
        return collect_samples(network, cache, images)._asdict()

    dense_key = _hash_stage(train_images, num_steps)
    path = directory / f"dense_{dense_key}.pth"
    heads.dense.load_state_dict(_run_stage(path, compute_dense_state))
    path = directory / f"referring_{_hash_stage(referring_images, dense_key)}.pth"
    heads.referring.load_state_dict(_run_stage(path, compute_referring_state))

    sources = {name: (referring_cache, images) for name, images in selector_images.items()}
    settings = [fingerprint(heads.dense), fingerprint(heads.referring)]
    sample_sets = []
    for name, (cache, images) in (sources | {"names": (name_cache, holdout_images)}).items():
        path = directory / f"samples_{name}_{_hash_stage(images, settings)}.pth"
        samples = _run_stage(path, functools.partial(compute_samples, cache, images))
        sample_sets.append(SelectorSamples(**samples))
    heads.selector = fit_selector(sample_sets)
    return heads


def split_images(
    records_by_image: RecordsByImage, fraction: float = HOLDOUT_FRACTION
) -> tuple[RecordsByImage, RecordsByImage]:
    """Return the remaining images, and about `fraction` of them, by a hash of their files."""
    values = hash_to_unit_interval([image_key(path) for path in records_by_image], HOLDOUT_SALT)
    remaining: RecordsByImage = {}
    selected: RecordsByImage = {}
    for (path, records), value in zip(records_by_image.items(), values, strict=True):
        (selected if value < fraction else remaining)[path] = records
    return remaining, selected


def _hash_stage(records_by_image: RecordsByImage, setting: object) -> str:
    rows = [
        (Path(record.image).name, record.expression, repr(record.targets))
        for records in records_by_image.values()
        for record in records
    ]
    return hash_json([rows, setting], length=12)


def _run_stage(path: Path, compute_result: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        write_stored(path, STAGE_FORMAT, {"result": compute_result()})
    return read_tensors(path)["result"]
