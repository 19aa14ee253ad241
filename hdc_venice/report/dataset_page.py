"""The HTML page of `data show`."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hdc_venice.data import Dataset, Record, Target, masks
from hdc_venice.data.images import ImageSizeCache, read_size
from hdc_venice.metrics.summary import SIZE_BAND_STARTS, get_size_bands
from hdc_venice.report.drawing import (
    GT_COLORS,
    draw_hatching,
    draw_outlines,
    read_thumbnail,
    resize_for_display,
)
from hdc_venice.report.glossary import SIZE_BANDS_DESCRIPTION
from hdc_venice.report.html import write_page
from hdc_venice.utils.errors import prefix_errors
from hdc_venice.utils.progress import show_progress
from hdc_venice.visualization.overlay import to_data_uri

THUMBNAIL_SIZE = 320
MAX_VISIBLE_BINS = 10  # Per histogram. The page collapses the remaining bins.
MAX_TARGET_COUNT_BIN = 6  # Samples with more targets are counted in this bin too.


class _Histogram(NamedTuple):
    title: str
    unit: str
    counts: dict[str, int]


class _Thumbnail(NamedTuple):
    record: Record
    image_uri: str


def write_dataset_page(dataset: Dataset, output_path: Path, thumbnail_count: int) -> None:
    """Write the statistics of `dataset`, and up to `thumbnail_count` evenly spaced samples."""
    histograms = _compute_histograms(dataset)
    thumbnail_count = min(thumbnail_count, len(dataset))
    indices = np.linspace(0, len(dataset) - 1, thumbnail_count).round().astype(int)
    thumbnails = [_draw_thumbnail(dataset[index]) for index in show_progress(indices, "Drawing")]
    write_page(
        output_path,
        "dataset.html",
        dataset_name=dataset.name,
        sample_count=len(dataset),
        image_count=len(dataset.images),
        histograms=histograms,
        max_visible_bins=MAX_VISIBLE_BINS,
        size_bands_description=SIZE_BANDS_DESCRIPTION,
        thumbnails=thumbnails,
    )


def _compute_histograms(dataset: Dataset) -> list[_Histogram]:
    category_counts = collections.Counter[str]()
    target_counts = []
    area_fractions = []
    get_image_size = ImageSizeCache()
    for record in show_progress(dataset, "Counting"):
        with prefix_errors(record.source_location):
            height, width = get_image_size(record)
            for target in record.targets:
                area = masks.compute_area(masks.draw([target], (height, width)))
                area_fractions.append(area / (height * width))
        category_counts.update(record.count_categories())
        target_counts.append(min(len(record.targets), MAX_TARGET_COUNT_BIN))
    labels = ["none", *map(str, range(1, MAX_TARGET_COUNT_BIN)), f"{MAX_TARGET_COUNT_BIN} or more"]
    sample_counts = dict(zip(labels, np.bincount(target_counts).tolist(), strict=False))
    bands = get_size_bands(np.array(area_fractions))
    band_counts = {band: int((bands == band).sum()) for band in SIZE_BAND_STARTS}
    return [
        _Histogram("By category", "targets", dict(category_counts.most_common())),
        _Histogram("By number of targets", "expressions", sample_counts),
        _Histogram("By target size", "targets", band_counts),
    ]


def _draw_thumbnail(record: Record) -> _Thumbnail:
    with prefix_errors(record.source_location):
        image_size = read_size(record.image)
        annotated_size = record.size or image_size
        masks.require_size(f"the annotation of {record.image}", annotated_size, image_size)
        thumbnail = read_thumbnail(record.image, THUMBNAIL_SIZE)

    def draw_mask(targets: Sequence[Target]) -> np.ndarray:
        mask = masks.draw(targets, image_size)
        return masks.decode(resize_for_display(mask, (thumbnail.height, thumbnail.width)))

    gt_masks = [draw_mask([target]) for target in record.targets]
    overlay = draw_outlines(np.asarray(thumbnail), gt_masks, GT_COLORS)
    overlay = draw_hatching(overlay, draw_mask(record.ignore))
    return _Thumbnail(record, to_data_uri(Image.fromarray(overlay)))
