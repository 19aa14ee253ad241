"""`data` and its subcommands, which make, check, split and show datasets."""

import argparse
import json
from pathlib import Path

from hdc_venice.cli.common import (
    DATASET_HELP,
    Commands,
    add_command,
    add_group,
    add_import_argument,
    add_output_argument,
)


def add_commands(commands: Commands) -> None:
    example = "data check my_data.jsonl"
    group = add_group(commands, "data", "Make, check, split and show datasets.", example)
    parser = add_command(group, "check", run_data_check, example)
    add_import_argument(parser)
    parser.add_argument("dataset", help=DATASET_HELP)

    example = "data from-coco instances.json images out.jsonl"
    parser = add_command(group, "from-coco", run_data_from_coco, example)
    parser.add_argument("instances", type=Path, help="a COCO instance file")
    parser.add_argument("images", type=Path, help="the directory of its images")
    parser.add_argument("output", type=Path, help="the .jsonl file to write")
    parser.add_argument(
        "--boxes",
        choices=("keep", "drop", "merge"),
        help="for a box-only annotation over masks: keep it as another object, drop it, or merge "
        "its masks into one object (default: reject the file if that is ambiguous)",
    )
    parser.add_argument(
        "--crowds",
        choices=("keep", "drop"),
        help="keep each mask marked `iscrowd` as one object, or drop it as a crowd (default: "
        "reject the file if that is ambiguous)",
    )
    parser.add_argument(
        "--exhaustive",
        action="store_true",
        help="the file began as predictions, and now marks every object of its categories",
    )

    example = "data from-labels images labels out.jsonl --names 1=road 2=building"
    parser = add_command(group, "from-labels", run_data_from_labels, example)
    parser.add_argument("images", type=Path, help="the directory of images")
    parser.add_argument(
        "labels", type=Path, help="a directory of label images, each named like its image"
    )
    parser.add_argument("output", type=Path, help="the .jsonl file to write")
    parser.add_argument(
        "--names",
        nargs="+",
        required=True,
        help="the meaning of the label values: VALUE=NAME pairs, one name for everything that is "
        "labeled, `voc` for Pascal VOC's classes, or a file of names. Pairs may follow any of "
        "the others",
    )
    parser.add_argument(
        "--suffix",
        default="",
        help="a suffix that label images add to their image's name, such as _mask",
    )
    parser.add_argument(
        "--objects",
        type=Path,
        help="a second directory of label images, in which each object has its own value",
    )

    parser = add_command(group, "split", run_data_split, "data split all.jsonl --output splits")
    add_import_argument(parser)
    parser.add_argument("dataset", help=DATASET_HELP)
    add_output_argument(parser, "the directory for train.jsonl, val.jsonl and test.jsonl")
    for split in ("val", "test"):
        parser.add_argument(
            f"--{split}",
            type=float,
            default=0.1,
            help=f"the fraction of the images that goes into {split}.jsonl (default: 0.1)",
        )
    parser.add_argument(
        "--by-folder",
        action="store_true",
        help="put all images of a directory in the same split, such as the frames of a video",
    )

    parser = add_command(group, "show", run_data_show, "data show train.jsonl")
    add_import_argument(parser)
    parser.add_argument("dataset", help=DATASET_HELP)
    parser.add_argument(
        "--output",
        type=Path,
        help="the .html file to write (default: the dataset's name with .html)",
    )
    parser.add_argument(
        "--samples", type=int, default=120, help="the number of samples to show (default: 120)"
    )

    parser = add_command(
        group, "to-coco", run_data_to_coco, "data to-coco masks/predictions.jsonl out.json"
    )
    add_import_argument(parser)
    parser.add_argument("predictions", type=Path, help="a file that `predict` or `test` wrote")
    parser.add_argument("output", type=Path, help="the .json file to write")
    parser.add_argument(
        "--category",
        default="",
        help="a category name for all objects (default: the categories that the model predicts)",
    )
    parser.add_argument(
        "--images",
        type=Path,
        help="write image paths relative to this directory (default: their common directory)",
    )
    parser.add_argument(
        "--dataset",
        help="the dataset that was tested, needed if the predictions have no image paths",
    )
    parser.add_argument(
        "--rle",
        action="store_true",
        help="write exact run-length masks instead of polygons. Label Studio cannot import them",
    )


def run_data_check(args: argparse.Namespace) -> None:
    """Count a dataset's samples, and list every invalid record."""
    from hdc_venice.data.record import ValidationReport
    from hdc_venice.data.summary import print_report_and_raise, summarize_dataset

    report = ValidationReport()
    print(json.dumps(summarize_dataset(args.dataset, report)))
    print_report_and_raise(report, args.dataset)


def run_data_from_coco(args: argparse.Namespace) -> None:
    """Make a dataset from a COCO instance file, with expressions generated from its objects."""
    from hdc_venice.data.conversion.from_coco import write_dataset_from_coco

    summary = write_dataset_from_coco(
        args.instances,
        args.images,
        args.output,
        box_mode=args.boxes,
        crowd_mode=args.crowds,
        is_exhaustive=args.exhaustive,
    )
    print(json.dumps(summary))


def run_data_from_labels(args: argparse.Namespace) -> None:
    """Make a dataset from label images, with expressions generated from their labels."""
    from hdc_venice.data.conversion.from_labels import write_dataset_from_labels
    from hdc_venice.data.conversion.label_names import parse_names

    summary = write_dataset_from_labels(
        args.images,
        args.labels,
        args.output,
        parse_names(args.names),
        suffix=args.suffix,
        instance_directory=args.objects,
    )
    print(json.dumps(summary))


def run_data_split(args: argparse.Namespace) -> None:
    """Split a dataset by image into train, val and test. Copies and video frames stay together."""
    from hdc_venice.data.conversion.splitting import write_dataset_splits

    summary = write_dataset_splits(
        args.dataset,
        args.output,
        val_fraction=args.val,
        test_fraction=args.test,
        by_directory=args.by_folder,
    )
    print(json.dumps(summary))


def run_data_show(args: argparse.Namespace) -> None:
    """Write an HTML page of a dataset's samples and statistics."""
    from hdc_venice.data import load_dataset
    from hdc_venice.data.conversion.output import require_suffix
    from hdc_venice.report.dataset_page import write_dataset_page

    dataset = load_dataset(args.dataset)
    output_path = args.output or Path(f"{dataset.name}.html")
    require_suffix(output_path, ".html")
    write_dataset_page(dataset, output_path, max(0, args.samples))
    print(output_path)


def run_data_to_coco(args: argparse.Namespace) -> None:
    """Write predicted objects as a COCO instance file, which a labeling tool can import."""
    from hdc_venice.data.conversion.to_coco import write_coco_file

    summary = write_coco_file(
        args.predictions,
        args.output,
        dataset_name=args.dataset,
        image_directory=args.images,
        category=args.category,
        as_rle=args.rle,
    )
    print(json.dumps(summary))
