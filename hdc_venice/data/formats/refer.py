"""The RefCOCO family: gRefCOCO, RefCOCO, RefCOCO+, RefCOCOg, Ref-ZOM and R-RefCOCO.

A ref is an entry of a benchmark's refs file: some annotations of one image, and the expressions
(`sentences`) that refer to them.
"""

import functools
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hdc_venice.data.coco import Instances
from hdc_venice.data.fields import JsonObject, get_field
from hdc_venice.data.formats.layout import find_first_file
from hdc_venice.data.record import Record, Target, ValidationReport, check_expression
from hdc_venice.utils.errors import InputError, format_list, prefix_errors
from hdc_venice.utils.files import read_json

# The directories under the datasets' root that may hold COCO's `train2014`. They follow the layouts
# of this project, ReLA, CoHD, the refer API, RefSegformer and DMMI.
_IMAGE_PARENT_DIRECTORIES = ("images", "", "coco", "images/mscoco/images", "images/mscoco")
_SPLITS = ("train", "val", "test", "testA", "testB")
_NO_TARGET_ANNOTATION_IDS = [-1]


def read_refer(
    root: Path,
    report: ValidationReport,
    *,
    directory: str,
    file_names: Sequence[str],
    split: str,
    keep_crowd_masks: bool,
    is_exhaustive: bool,
) -> Iterator[Record]:
    """Yield the valid records of one split, and add an error to `report` for each invalid ref.

    Args:
        directory: the benchmark's directory under `root`.
        file_names: the alternative names of its refs file.
        keep_crowd_masks: if False, a crowd region is a target that covers no pixel.
        is_exhaustive: whether the instance file has all of COCO's objects, not only referred ones.
    """
    path = find_first_file(root / directory, file_names)
    refs = read_refs(path)
    instances = Instances(root / directory / "instances.json")
    find_image = functools.cache(functools.partial(_find_image, root))
    get_image_categories = functools.cache(instances.get_image_categories)
    used_ref_ids: set[int] = set()
    for index, ref in enumerate(refs):
        ref_id = ref.get("ref_id") if isinstance(ref, dict) else None
        location = f"{path}, entry {index + 1}" if ref_id is None else f"{path}, ref {ref_id}"
        with report.collect_errors(location):
            if not _is_in_split(ref, split):
                continue
            ref_id = get_field(ref, "ref_id", int)
            if ref_id in used_ref_ids:
                raise InputError("an earlier ref has the same `ref_id`")
            used_ref_ids.add(ref_id)
            sentences = get_field(ref, "sentences", list)
            if not sentences:
                report.warnings.append(f"{location}: has no sentences, so it gives no sample")
            # Take the file name from the instance file: a ref's own `file_name` names no file.
            image_info = instances.photo(get_field(ref, "image_id", int))
            image_path = find_image(image_info.file_name)
            targets = _read_targets(ref, instances, keep_crowd_masks)
            image_categories = get_image_categories(ref["image_id"]) if is_exhaustive else None
            for sentence_index, sentence in enumerate(sentences):
                with report.collect_errors(f"{location}, sentence {sentence_index}"):
                    record_id, expression = parse_sentence(sentence, ref_id, sentence_index)
                    has_target = get_field(sentence, "exist", bool, int, default=True)
                    yield Record(
                        record_id,
                        image_path,
                        expression,
                        targets if has_target else (),
                        size=image_info.size,
                        ref=ref_id,
                        source_location=location,
                        image_categories=image_categories,
                    )


def read_refs(path: Path) -> list[Any]:
    """Read a refs file, which is JSON or a pickle. Its entries are not validated."""
    refs = read_json(path) if path.suffix == ".json" else _read_plain_pickle(path)
    if not isinstance(refs, list):
        raise InputError(f"{path}: expected a list of refs")
    return refs


def parse_sentence(sentence: object, ref_id: int, index: int) -> tuple[str, str]:
    """Return the record id and the expression of the entry `index` of a ref's `sentences`."""
    return f"{ref_id}:{index}", check_expression(get_field(sentence, "raw", str))


def _is_in_split(ref: object, split: str) -> bool:
    """Return whether `ref` is in `split`. As in the refer API, "test" has testA and testB too."""
    ref_split = get_field(ref, "split", str)
    if ref_split == split:
        return True
    if "test" in ref_split:
        return split == "test"
    if ref_split not in _SPLITS:
        raise InputError(f"`split` must be one of {format_list(_SPLITS)}, not {ref_split!r:.40}")
    return False


def _read_targets(
    ref: JsonObject, instances: Instances, keep_crowd_masks: bool
) -> tuple[Target, ...]:
    if ref.get("source") == "zero":  # A no-target ref of Ref-ZOM, which may still have an `ann_id`.
        return ()
    annotation_ids = get_field(ref, "ann_id", int, list)
    if not isinstance(annotation_ids, list):
        annotation_ids = [annotation_ids]
    if annotation_ids == _NO_TARGET_ANNOTATION_IDS:
        return ()
    if not annotation_ids or any(type(key) is not int for key in annotation_ids):
        raise InputError(f"`ann_id` must list annotations, or be [-1], not {annotation_ids!r:.40}")
    referred = [instances.instance(key) for key in annotation_ids]
    if any(instance.image_id != ref["image_id"] for instance in referred):
        raise InputError(f"`ann_id` {annotation_ids} names an annotation of another image")
    targets = []
    for instance in referred:
        has_mask = keep_crowd_masks or not instance.is_crowd
        targets.append(Target(instance.shape if has_mask else [], instance.supercategory))
    return tuple(targets)


def _find_image(root: Path, file_name: str) -> str:
    coco_split = "val2014" if "val2014" in file_name else "train2014"
    candidates = (
        root / parent / directory / file_name
        for directory in (coco_split, "trainval2014")
        for parent in _IMAGE_PARENT_DIRECTORIES
    )
    # Scoring needs no images, so a missing one is an error only when it is opened.
    default_path = root / "images" / coco_split / file_name
    return str(next(filter(os.path.isfile, candidates), default_path))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(
            f"holds the Python object {module}.{name}, which could run code. Only a pickle of "
            "plain lists and dictionaries is read"
        )


def _read_plain_pickle(path: Path) -> object:
    with prefix_errors(path), path.open("rb") as file:
        try:
            return _PlainUnpickler(file, encoding="latin1").load()  # Python 2 wrote these files.
        except InputError:
            raise
        except Exception as error:  # Damaged files raise many exception types.
            raise InputError(f"damaged, or not a pickle ({error!r})") from error
