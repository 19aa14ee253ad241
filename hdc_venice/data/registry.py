"""Datasets by name: the benchmarks, the paths of JSON Lines files, and detectron2's catalog."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hdc_venice.data.coco import SUPERCATEGORIES
from hdc_venice.data.formats.jsonl import parse_records, read_jsonl
from hdc_venice.data.formats.medical import read_boxes
from hdc_venice.data.formats.reasonseg import read_reasonseg
from hdc_venice.data.formats.refer import read_refer
from hdc_venice.data.formats.rrsisd import read_rrsisd
from hdc_venice.data.record import Dataset, Evaluator, Record, ValidationReport
from hdc_venice.utils.errors import InputError, format_list, suggest_name
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.gc import pause_gc

logger = logging.getLogger(__name__)

# Until this module is imported, no dataset can be in detectron2's catalog.
_CATALOG_MODULE = "detectron2.data.catalog"


class Benchmark(NamedTuple):
    read_records: Callable[[Path, ValidationReport], Iterator[Record]]  # Takes the datasets' root.
    evaluator: Evaluator
    categories: tuple[str, ...] = ()


def _list_refer_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    unc = ["refs(unc).p"]
    umd = ["refs(umd).p"]
    google = ["refs(google).p"]
    grefs = ["grefs(unc).json", "grefs(unc).p"]
    # Name, directory, alternative names of the refs file, splits, evaluator.
    table: list[tuple[str, str, list[str], str, Evaluator]] = [
        ("grefcoco", "grefcoco", grefs, "train val testA testB", "grefcoco"),
        ("refcoco", "refcoco", unc, "train val testA testB", "refcoco"),
        ("refcoco_google", "refcoco", google, "train val test", "refcoco"),
        ("refcoco+", "refcoco+", unc, "train val testA testB", "refcoco"),
        ("refcocog", "refcocog", umd, "train val test", "refcoco"),
        ("refcocog_google", "refcocog", google, "train val", "refcoco"),
        ("refzom", "ref-zom", ["Ref-ZOM(final).p", "refs(final).p"], "train test", "refzom"),
        ("rrefcoco", "rrefcoco", unc, "train val", "rrefcoco"),
        ("rrefcoco+", "rrefcoco+", unc, "train val", "rrefcoco"),
        ("rrefcocog", "rrefcocog", umd + unc, "train val", "rrefcoco"),
    ]
    for name, directory, file_names, splits, evaluator in table:
        for split in splits.split():
            reader = partial(
                read_refer,
                directory=directory,
                file_names=file_names,
                split=split,
                keep_crowd_masks=evaluator != "grefcoco",
                is_exhaustive=evaluator != "refzom",
            )
            yield f"hdc_{name}_{split}", Benchmark(reader, evaluator, SUPERCATEGORIES)


def _list_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    yield from _list_refer_benchmarks()
    for split in ("train", "val", "test"):
        yield f"hdc_rrsisd_{split}", Benchmark(partial(read_rrsisd, split=split), "refcoco")
        yield f"hdc_reasonseg_{split}", Benchmark(partial(read_reasonseg, split=split), "reasonseg")
    for mscxr_split in ("train", "val", "test", None):
        mscxr_reader = partial(
            read_boxes,
            directory="ms-cxr",
            file_names=["MS_CXR_Local_Alignment_v1.1.0.csv", "MS_CXR_Local_Alignment_v1.0.0.csv"],
            image_column="path",
            text_column="label_text",
            split=mscxr_split,
        )
        yield f"hdc_mscxr_{mscxr_split or 'all'}", Benchmark(mscxr_reader, "medical")
    m3d_reader = partial(
        read_boxes,
        directory="M3D-RefSeg-2D",
        file_names=["m3d_2d_val.csv"],
        image_column="image_path",
        text_column="text",
        split=None,
    )
    yield "hdc_m3d_val", Benchmark(m3d_reader, "medical")


BENCHMARKS = dict(_list_benchmarks())


def load_dataset(name: StrPath) -> Dataset:
    """Read a benchmark's split, a `.jsonl` file or a registered name. Raise on invalid records."""
    report = ValidationReport()
    dataset = read_dataset(name, report)
    report.raise_if_errors()
    if report.warnings:
        logger.warning(format_list(report.warnings))
    return dataset


def read_dataset(name: StrPath, report: ValidationReport) -> Dataset:
    """Read the valid records, and add an error for each invalid one to `report`."""
    name = os.fspath(name)
    with pause_gc():
        read = _read_catalog_dataset if is_in_catalog(name) else _read_source
        dataset = read(name, report)
    if not len(dataset) and not report.errors:
        raise InputError(f"{name}: has no samples")
    return dataset


def is_in_catalog(name: str) -> bool:
    """Return whether `name` is in detectron2's `DatasetCatalog`, without importing detectron2."""
    return _CATALOG_MODULE in sys.modules and name in sys.modules[_CATALOG_MODULE].DatasetCatalog


def _read_catalog_dataset(name: str, report: ValidationReport) -> Dataset:
    catalogs = sys.modules[_CATALOG_MODULE]
    # `d2.register_dataset` stores the benchmark's name or the file's path as `hdc_source`.
    if source := catalogs.MetadataCatalog.get(name).get("hdc_source"):
        dataset = _read_source(source, report)
        if name != source:
            dataset.name = name
        return dataset
    entries = (
        (f"{name}, record {position}", entry)
        for position, entry in enumerate(catalogs.DatasetCatalog.get(name), 1)
    )
    return Dataset(name, parse_records(entries, Path.cwd(), report))


def _read_source(name: str, report: ValidationReport) -> Dataset:
    if name in BENCHMARKS:
        root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()
        benchmark = BENCHMARKS[name]
        return Dataset(
            name,
            benchmark.read_records(root, report),
            evaluator=benchmark.evaluator,
            is_benchmark=True,
            categories=benchmark.categories,
        )
    if name.lower().endswith(".jsonl"):
        return Dataset(Path(name).stem, read_jsonl(Path(name).expanduser(), report))
    raise InputError(
        f"{name} is neither a benchmark's split nor the path of a .jsonl file."
        f"{suggest_name(name, BENCHMARKS)} For a dataset that your code registers, give that code "
        "to --import"
    )
