"""`hdc-open` in int8 and with SAM, against its default form, without mask cleaning."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from benchmarks.starter.open_records import read_val_files, sample_images
from benchmarks.starter.open_vocabulary import build_cache, compute_iou, predict_record_sets
from hdc_venice import Predictor
from hdc_venice.data import Record
from hdc_venice.hdc.open_vocabulary.training.features import get_name, group_records
from hdc_venice.metrics.bootstrap import bootstrap_mean

SAM_IMAGE_STRIDE = 3
# Model-labelled. ADE20K's other names are things.
BACKGROUND_NAMES = frozenset({
    "building", "ceiling", "field", "floor", "grass", "ground", "hill", "lake", "land", "mountain",
    "path", "river", "road", "runway", "sand", "sea", "sidewalk", "sky", "tree", "wall", "water",
    "waterfall",
})  # fmt: skip


def generate_int8_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    predictor = Predictor(device="cpu", dtype=torch.int8, clean_masks=False)
    return _compare_predictor(predictor, read_val_files(data_directory), output_directory)


def generate_sam_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    """Use only the expressions with a target, as SAM does not change a no-target result."""
    seen, unseen, clothes, referring, _ = (
        [record for record in records if record.targets]
        for records in read_val_files(data_directory).values()
    )
    scenes = sample_images(seen + unseen, SAM_IMAGE_STRIDE)
    record_sets = {
        "ADE20K, things": [x for x in scenes if get_name(x) not in BACKGROUND_NAMES],
        "ADE20K, background": [x for x in scenes if get_name(x) in BACKGROUND_NAMES],
        "Clothes": sample_images(clothes, SAM_IMAGE_STRIDE),
        "RefCOCO and RefCOCO+": sample_images(referring, SAM_IMAGE_STRIDE),
    }
    predictor = Predictor("hdc-open-sam", device="cpu", clean_masks=False)
    return _compare_predictor(predictor, record_sets, output_directory)


def _compare_predictor(
    predictor: Predictor, record_sets: Mapping[str, list[Record]], output_directory: Path
) -> Iterator[dict[str, object]]:
    """Yield each set's gIoU for the default model and for `predictor`, and the paired change."""
    control_outcomes = predict_record_sets(build_cache(output_directory), record_sets)
    for name, outcomes in control_outcomes.items():
        records = [outcome.record for outcome in outcomes]
        groups = group_records(records)
        requests = [(image, [x.expression for x in group]) for image, group in groups.items()]
        masks = (None if x.no_target else x.mask for x in predictor.stream(requests))
        variant = np.array([compute_iou(*pair) for pair in zip(records, masks, strict=True)])
        control = np.array([outcome.iou for outcome in outcomes])
        yield {
            "file": name,
            "images": len(groups),
            "expressions": len(records),
            "default": f"{100 * control.mean():.1f}",
            "variant": f"{100 * variant.mean():.1f}",
            "change": bootstrap_mean(variant - control, [record.image for record in records]),
        }
