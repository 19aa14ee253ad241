"""RRSIS-D: aerial images in RefCOCO's layout, with RLE masks."""

from collections.abc import Iterator
from pathlib import Path

from hdc_venice.data import masks
from hdc_venice.data.coco import Instances
from hdc_venice.data.codecs.shapes import parse_segmentation
from hdc_venice.data.fields import get_field
from hdc_venice.data.formats.layout import find_first_file
from hdc_venice.data.formats.refer import parse_sentence, read_refs
from hdc_venice.data.images import read_size
from hdc_venice.data.record import Record, Rle, Size, Target, ValidationReport
from hdc_venice.utils.errors import InputError


def read_rrsisd(root: Path, report: ValidationReport, *, split: str) -> Iterator[Record]:
    """Read one split, using only the fields that the authors' loader reads.

    The category therefore comes from the ref, and a mask is resized to its image.
    """
    path = find_first_file(root / "rrsisd", ["refs(unc).p"])
    refs = read_refs(path)
    instances = Instances(root / "rrsisd" / "instances.json")
    for index, ref in enumerate(refs):
        location = f"{path}, entry {index + 1}"
        with report.collect_errors(location):
            if get_field(ref, "split", str) != split:
                continue
            image_info = instances.photo(get_field(ref, "image_id", int))
            image_path = root / "images" / "rrsisd" / "JPEGImages" / image_info.file_name
            # Scoring needs no images, so the annotated size is used if the file is missing.
            size = read_size(image_path) if image_path.is_file() else image_info.size
            mask = _read_mask(instances, get_field(ref, "ann_id", int), image_info.size)
            category = instances.get_category_names(get_field(ref, "category_id", int)).name
            targets = (Target(masks.resize_rle(mask, size), category),)
            ref_id = get_field(ref, "ref_id", int)
            for sentence_index, sentence in enumerate(get_field(ref, "sentences", list)):
                record_id, expression = parse_sentence(sentence, ref_id, sentence_index)
                yield Record(
                    record_id, str(image_path), expression, targets, size, ref_id, location
                )


def _read_mask(instances: Instances, annotation_id: int, size: Size) -> Rle:
    if annotation_id not in instances.annotations:
        raise InputError(f"{instances.path} has no annotation {annotation_id}")
    annotation = instances.annotations[annotation_id]
    shape = parse_segmentation(get_field(annotation, "segmentation", list, dict))
    return shape if isinstance(shape, dict) else masks.draw([Target(shape)], size)
