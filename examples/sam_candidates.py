"""Cache SAM's three masks for clicks on the objects of a COCO file, for Venice to select from.

    python examples/sam_candidates.py instances.json images/ output/sam
    hdc-venice venice analyze output/sam --folds 4 --output output/sam_analysis

Venice is a re-ranker that learns which of a model's masks is best. This needs no detectron2.
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from transformers import Sam2Model, Sam2Processor

from hdc_venice import reuse_freed_memory
from hdc_venice.venice import Samples, build_cache, label
from hdc_venice.venice.sam import Sam

MIN_OBJECT_PIXELS = 400
PROMPT_BATCH_SIZE = 4

Annotation = dict[str, Any]  # An entry of the COCO file's "annotations".


class Click(NamedTuple):
    annotation: Annotation
    point: tuple[int, int]  # x, y


def decode_mask(coco: COCO, annotation: Annotation) -> np.ndarray:
    """Return an (H, W) mask. An annotation without a segmentation is drawn as its box."""
    segmentation = annotation.get("segmentation")
    if not segmentation:
        x, y, width, height = annotation["bbox"]
        segmentation = [[x, y, x, y + height, x + width, y + height, x + width, y]]
    if isinstance(segmentation, list):
        # pycocotools misreads a polygon with fewer than three points, which covers no pixel.
        segmentation = [polygon for polygon in segmentation if len(polygon) >= 6] or [[0] * 6]
    return coco.annToMask(annotation | {"segmentation": segmentation})


def sample_clicks(coco: COCO, clicks_per_object: int) -> Iterator[Click]:
    """Draw random points inside each object that is large enough and is not a crowd."""
    rng = np.random.default_rng(0)
    for annotation in coco.anns.values():
        y_coordinates, x_coordinates = decode_mask(coco, annotation).nonzero()
        num_pixels = len(y_coordinates)
        if num_pixels < MIN_OBJECT_PIXELS or annotation.get("iscrowd"):
            continue
        for index in rng.choice(num_pixels, clicks_per_object, replace=False):
            yield Click(annotation, (int(x_coordinates[index]), int(y_coordinates[index])))


def get_image_id(click: Click) -> int | str:
    return click.annotation["image_id"]


def format_caption(coco: COCO, image_path: Path, click: Click) -> str:
    category = coco.cats[click.annotation["category_id"]]["name"]
    return f"{image_path.name}: {category} at {click.point}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("instances", type=Path, help="a COCO instance file")
    parser.add_argument("images", type=Path, help="the directory of its images")
    parser.add_argument("output", type=Path, help="the cache directory to write")
    parser.add_argument("--model", default="facebook/sam2.1-hiera-tiny", help="a SAM 2 model")
    parser.add_argument("--clicks", type=int, default=3, help="the number of clicks per object")
    args = parser.parse_args()
    reuse_freed_memory()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Sam2Model.from_pretrained(args.model).to(device)
    sam = Sam(model, Sam2Processor.from_pretrained(args.model), mixed_precision=True)
    with contextlib.redirect_stdout(sys.stderr):  # pycocotools prints its progress.
        coco = COCO(args.instances)
    clicks = sorted(sample_clicks(coco, args.clicks), key=get_image_id)

    def produce_samples(indices: range) -> Iterator[Samples]:
        shard_clicks = (clicks[index] for index in indices)
        for image_id, image_clicks in itertools.groupby(shard_clicks, get_image_id):
            image_path = args.images / coco.imgs[image_id]["file_name"]
            predict_candidates = sam.on(image_path)
            for batch in itertools.batched(image_clicks, PROMPT_BATCH_SIZE):
                yield label(
                    predict_candidates([click.point for click in batch]),
                    np.stack([decode_mask(coco, click.annotation) for click in batch]),
                    [image_path] * len(batch),
                    captions=[format_caption(coco, image_path, click) for click in batch],
                )

    build_cache(
        args.output, len(clicks), produce_samples, host=sam.fingerprint, source=args.instances.name
    )


if __name__ == "__main__":
    main()
