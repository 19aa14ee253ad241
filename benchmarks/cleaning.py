"""Print the effect of mask cleaning on a model's gIoU, under the protocol `original`."""

import argparse
import dataclasses
import itertools
from pathlib import Path

import numpy as np
from tabulate import tabulate

from hdc_venice import Predictor, reuse_freed_memory
from hdc_venice.data import load_dataset, masks
from hdc_venice.devices import DTYPES
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.metrics.summary import compute_ious
from hdc_venice.utils.components import label_mask_components


def measure_cleaning(predictor: Predictor, path: Path, image_stride: int) -> dict[str, object]:
    """Return one table row: the dataset at `path`, scored without and with mask cleaning."""
    dataset = load_dataset(path)
    scorer = Scorer(dataset, "original")
    images = set(dataset.images[::image_stride])
    entries = [(index, record) for index, record in enumerate(dataset) if record.image in images]
    entries.sort(key=lambda entry: entry[1].image)
    # The key of both dictionaries is whether the masks are cleaned.
    ious: dict[bool, list[float]] = {False: [], True: []}
    component_counts: dict[bool, list[int]] = {False: [], True: []}
    raw_predictions = predictor.stream(
        (image, [record.expression for _, record in group])
        for image, group in itertools.groupby(entries, lambda entry: entry[1].image)
    )
    for (index, record), raw in zip(entries, raw_predictions, strict=True):
        # Decode the same logits again, instead of running the model twice.
        decoder = dataclasses.replace(raw._decoder, clean_masks=True)
        cleaned = dataclasses.replace(raw, _decoder=decoder).select_default()
        for is_cleaned, prediction in ((False, raw), (True, cleaned)):
            encoded = RlePrediction(masks.encode(prediction.mask), prediction.no_target)
            ious[is_cleaned].extend(
                compute_ious(scorer.compare_predictions(index, record, encoded))
            )
            if not prediction.no_target:
                component_counts[is_cleaned].append(label_mask_components(prediction.mask).max())
    gains = np.subtract(ious[True], ious[False])
    return {
        "Dataset": f"{path.parent.name}/{path.name}",
        "Images": len(images),
        "Samples": len(entries),
        "gIoU, raw": f"{100 * np.mean(ious[False]):.2f}",
        "Change": bootstrap_mean(gains, [record.image for _, record in entries]),
        "Components, raw": f"{np.mean(component_counts[False]):.2f}",
        "Components, cleaned": f"{np.mean(component_counts[True]):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cleaning", description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth image")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    args = parser.parse_args()
    reuse_freed_memory()
    predictor = Predictor(args.weights, dtype=DTYPES[args.dtype], clean_masks=False)
    rows = [measure_cleaning(predictor, path, args.every) for path in args.datasets]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
