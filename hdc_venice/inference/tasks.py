"""The tasks of `predict`: one for each expression and each image or video frame."""

import itertools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hdc_venice.data.codecs import video
from hdc_venice.data.formats.jsonl import read_jsonl
from hdc_venice.data.images import find_images, read_size
from hdc_venice.data.record import Record, ValidationReport
from hdc_venice.data.registry import BENCHMARKS, is_in_catalog, load_dataset
from hdc_venice.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

# The files that `predict` writes. They are skipped if the output directory is also the input.
OUTPUT_FILE_PATTERN = re.compile(
    r"\d{4,}_[a-z0-9_-]*_[0-9a-f]{8}_(mask|overlay|cutout|blur)\.(png|mp4|webm)"
    r"|predictions(_earlier)?\.jsonl"
)
UNSUPPORTED_IMAGE_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")


class Task(NamedTuple):
    id: str | int
    image: str  # The path of an image or a video.
    frame: int | None  # The frame's index, for a video.
    expression: str
    source_location: str  # Where the expression came from, for error messages.


class TaskList(NamedTuple):
    tasks: list[Task]
    errors: list[str]  # Errors about unreadable inputs, which do not stop the other tasks.
    frame_counts: dict[str, int]  # The number of readable frames of each video.


class _ImageSource(NamedTuple):
    path: str
    frame: int | None = None


class _SourceFiles(NamedTuple):
    images: list[Path]
    videos: list[Path]


def list_tasks(
    source: Path, expressions: list[str], frame_stride: int = 1, *, includes_videos: bool = False
) -> TaskList:
    """List the tasks for one `predict` command.

    Args:
        source: an image, a directory, a video, a .jsonl file or a dataset's registered name.
        expressions: empty for a dataset, which contains its expressions.
        frame_stride: for a video, the step between the frames that are used.
        includes_videos: use the videos of a directory that also has images. A `frame_stride` above
            1 implies it.
    """
    is_jsonl = source.suffix.lower() == ".jsonl"
    is_dataset_name = not expressions and (str(source) in BENCHMARKS or is_in_catalog(str(source)))
    if (is_jsonl or is_dataset_name) == bool(expressions):
        raise InputError(
            "give an image, a directory or a video with expressions, or a .jsonl file without "
            "expressions. For a dataset that your code registers, give that code to --import"
        )
    if not all(map(str.strip, expressions)):
        raise InputError("an expression is empty")
    errors: list[str] = []
    files = _SourceFiles([], [])
    if expressions:
        files = _list_files(source, includes_videos or frame_stride > 1, errors)
    if frame_stride < 1 or (frame_stride > 1 and not files.videos):
        raise InputError("--every must be at least 1, and is only for a video")
    frame_counts = {str(path): _count_frames(path, errors) for path in files.videos}
    images = [_ImageSource(str(path)) for path in files.images]
    for path, frame_count in frame_counts.items():
        images += [_ImageSource(path, index) for index in range(0, frame_count, frame_stride)]
    if is_dataset_name:
        tasks = _convert_records(load_dataset(source))
    elif is_jsonl:
        tasks = _read_jsonl_tasks(source)
    else:
        tasks = _build_tasks(images, expressions)
    if not tasks:
        raise InputError("\n".join(errors) or f"{source}: contains no images or videos")
    return TaskList(tasks, errors, frame_counts)


def _read_jsonl_tasks(path: Path) -> list[Task]:
    validation_report = ValidationReport()
    tasks = _convert_records(read_jsonl(path, validation_report, is_labeled=False))
    if validation_report.errors:
        raise InputError(format_list(validation_report.errors, 1))
    return tasks


def _convert_records(records: Iterable[Record]) -> list[Task]:
    return [
        Task(record.id, record.image, None, record.expression, record.source_location)
        for record in records
    ]


def _build_tasks(images: list[_ImageSource], expressions: list[str]) -> list[Task]:
    tasks: list[Task] = []
    for image in images:
        for position, expression in enumerate(expressions, 1):
            source_location = f"expression {position}"
            tasks.append(Task(len(tasks), image.path, image.frame, expression, source_location))
    return tasks


def _list_files(source: Path, includes_videos: bool, errors: list[str]) -> _SourceFiles:
    """List the file `source`, or those under it. Append unsupported images to `errors`."""
    if not source.is_dir():
        if _is_video(source):
            return _SourceFiles([], [source])
        read_size(source, verify=True)  # Fail before the model is loaded.
        return _SourceFiles([source], [])
    image_paths, other_paths = map(_exclude_output_files, find_images(source))
    video_paths = list(filter(_is_video, other_paths))
    if video_paths and image_paths and not includes_videos:
        video_names = format_list(path.name for path in video_paths)
        logger.warning(
            f"Skipping the videos in a directory of images: {video_names}. Give --render or "
            "--every to include them"
        )
        video_paths = []
    skipped_names = []
    for path in itertools.filterfalse(_is_video, other_paths):
        if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
            errors.append(f"{path}: this format cannot be read. Save it as JPEG")
        else:
            skipped_names.append(path.name)
    if skipped_names:
        logger.warning(
            f"Skipping files that are not in a known image format: {format_list(skipped_names)}"
        )
    return _SourceFiles(image_paths, video_paths)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES


def _exclude_output_files(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not OUTPUT_FILE_PATTERN.fullmatch(path.name)]


def _count_frames(path: Path, errors: list[str]) -> int:
    """Count the readable frames of a video. Append any damage to `errors`."""
    try:
        scan = video.scan_video(str(path))
    except InputError as error:
        errors.append(str(error))
        return 0
    if scan.error:
        errors.append(scan.error)
    return scan.frame_count
