"""`hdc-open` on its val files, from cached image features and without mask cleaning."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.starter.open_records import read_val_parts, read_val_sets, translate_records
from hdc_venice import Predictor
from hdc_venice.data import Record, masks
from hdc_venice.data.images import read_size
from hdc_venice.devices import has_fast_bfloat16, precision
from hdc_venice.hdc.open_vocabulary.decoding import predict_expressions
from hdc_venice.hdc.open_vocabulary.evidence import EvidenceExtractor
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache, get_name
from hdc_venice.hdc.open_vocabulary.training.part_labels import (
    HELD_OUT_PARTS,
    select_training_parts,
)
from hdc_venice.hdc.result import SampleResult
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.prediction import logits_to_mask
from hdc_venice.utils.progress import show_progress

CONFIDENT_SCORE = 0.8
CORRECT_IOU = 0.5


class Outcome(NamedTuple):
    has_target: bool
    predicts_target: bool
    iou: float  # 0 for a wrong "none", and 1 for a correct one.
    score: float  # The lowest of the instances, or 0 without any.
    record: Record


def generate_val_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    cache = build_cache(output_directory)
    record_sets = read_val_sets(cache, data_directory)
    for language, records in translate_records(record_sets["ADE20K, unseen names"]).items():
        record_sets[f"ADE20K, unseen names, in {language}"] = records
    parts = read_val_parts(cache, data_directory, output_directory)
    record_sets["Parts, seen names"] = select_training_parts(parts)
    record_sets["Parts, unseen names"] = [x for x in parts if get_name(x) in HELD_OUT_PARTS]
    return summarize_outcomes(predict_record_sets(cache, record_sets))


def generate_part_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    """Yield the val parts with and without their prototypes, and the paired gain in gIoU."""
    cache = build_cache(output_directory)
    assert isinstance(cache.base, OpenVocabularyModel)
    records = select_training_parts(read_val_parts(cache, data_directory, output_directory))
    outcomes = predict_record_sets(cache, {"with": records})
    _remove_part_prototypes(cache.base.heads.evidence)
    outcomes |= predict_record_sets(cache, {"without": records})
    gains = np.array([x.iou - y.iou for x, y in zip(*outcomes.values(), strict=True)])
    gain = bootstrap_mean(gains, [x.record.image for x in outcomes["with"]])
    yield from summarize_outcomes(outcomes)
    yield {"file": "gain", "gIoU": f"{gain.mean:.1f} ({gain.low:.1f} to {gain.high:.1f})"}


def build_cache(output_directory: Path) -> EncoderOutputCache:
    dtype = torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32
    model = Predictor("hdc-open", venice=False, device="cpu", dtype=dtype).model
    assert isinstance(model, OpenVocabularyModel)
    return EncoderOutputCache(output_directory / "features", model, model.encoder, dtype)


def iterate_images(
    cache: EncoderOutputCache, record_sets: Mapping[str, list[Record]]
) -> Iterator[tuple[ImageQueries, list[tuple[str, Record]]]]:
    """Encode each image once, and yield it with its records and the names of their sets."""
    assert isinstance(cache.base, OpenVocabularyModel)
    network = cache.base.open_network
    rows_by_image = defaultdict(list)
    for name, records in record_sets.items():
        for record in records:
            rows_by_image[record.image].append((name, record))
    for image, rows in show_progress(rows_by_image.items(), "Predicting"):
        with precision(cache.base.device, cache.dtype):
            features = network.encode_image(cache.get_outputs(image))
        yield ImageQueries(network, features), rows


@torch.no_grad()
def predict_record_sets(
    cache: EncoderOutputCache, record_sets: Mapping[str, list[Record]]
) -> dict[str, list[Outcome]]:
    """The outcomes of a set are grouped by image."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in record_sets}
    for queries, rows in iterate_images(cache, record_sets):
        results = predict_expressions(queries, [record.expression for _, record in rows])
        for (name, record), result in zip(rows, results, strict=True):
            outcomes[name].append(score_result(record, result))
    return outcomes


def summarize_outcomes(outcomes: Mapping[str, list[Outcome]]) -> Iterator[dict[str, object]]:
    for name, rows in outcomes.items():
        *columns, _ = zip(*rows, strict=True)
        has_target, predicts_target, ious, scores = map(np.array, columns)
        is_confident = predicts_target & (scores > CONFIDENT_SCORE)
        is_wrong = is_confident & (ious < CORRECT_IOU)
        yield {
            "file": name,
            "expressions": len(rows),
            "mIoU": _format_percentage(ious[has_target]),
            "gIoU": _format_percentage(ious),
            "T-acc": _format_percentage(predicts_target[has_target]),
            "N-acc": _format_percentage(~predicts_target[~has_target]),
            "confident and wrong": f"{is_wrong.sum()} of {is_confident.sum()}",
        }


def _remove_part_prototypes(extractor: EvidenceExtractor) -> None:
    is_kept = ~extractor.is_part
    for name in ("prototypes", "prototype_names", "is_part"):
        setattr(extractor, name, extractor.get_buffer(name)[is_kept])


def score_result(record: Record, result: SampleResult) -> Outcome:
    scores = result.instance_scores[result.instance_chosen].sigmoid().tolist()
    size = record.size or read_size(record.image)
    iou = compute_iou(record, None if result.no_target else logits_to_mask(result.logits, size))
    return Outcome(bool(record.targets), not result.no_target, iou, min(scores, default=0), record)


def compute_iou(record: Record, mask: np.ndarray | None) -> float:
    """Return the IoU of the (H, W) bool `mask`, which is None for a no-target result."""
    if mask is None or not record.targets:
        return float(mask is None and not record.targets)
    expected = masks.decode(masks.draw(record.targets, mask.shape))
    actual = mask & (expected | ~masks.decode(masks.draw(record.ignore, mask.shape)))
    return (actual & expected).sum() / max(1, (actual | expected).sum())


def _format_percentage(values: np.ndarray) -> str:
    return f"{100 * values.mean():.1f}" if len(values) else ""
