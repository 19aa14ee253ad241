"""Predicting a list of tasks into an output directory, in one process or in several.

A task is one expression on one image or video frame. The journal is predictions.jsonl, which has
one line for each finished task.
"""

import collections
import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hdc_venice.data.codecs.video import open_video
from hdc_venice.data.images import read_image
from hdc_venice.inference.journal import Journal
from hdc_venice.inference.keys import ResultKeys
from hdc_venice.inference.tasks import Task, TaskList
from hdc_venice.inference.videos import VideoJob, list_video_jobs, render_video
from hdc_venice.inference.visualizations import Rendering, save_visualizations
from hdc_venice.prediction import Prediction
from hdc_venice.predictor import EXPRESSION_BATCH_SIZE, Predictor, Request
from hdc_venice.utils.distributed import all_gather, get_rank, get_world_size
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.locking import lock_directory
from hdc_venice.utils.progress import show_progress

logger = logging.getLogger(__name__)

type TaskGroup = list[int]  # The indices of consecutive tasks on one image or frame.

LOCK_FILE = ".predictions.lock"


@dataclass
class _ReadFailures:
    """The errors from unreadable images, and the tasks that were skipped because of them."""

    messages: list[str] = field(default_factory=list)
    task_indices: set[int] = field(default_factory=set)


class _OrderedPrinter:
    """Prints each task's line as soon as all earlier tasks have finished or failed."""

    def __init__(self, journal: Journal, failures: _ReadFailures) -> None:
        self._journal = journal
        self._failures = failures
        self._next_index = 0

    def print_lines(self, *, skip_unfinished: bool = False) -> None:
        while self._next_index < len(self._journal.tasks):
            if self._journal.is_finished(self._next_index):
                print(self._journal.read_line(self._next_index), flush=True)
            elif not (skip_unfinished or self._next_index in self._failures.task_indices):
                return
            self._next_index += 1


def predict_tasks(
    load_predictor: Callable[[], Predictor],
    task_list: TaskList,
    output_directory: Path,
    saves_visualizations: bool,
    rendering: Rendering | None = None,
) -> None:
    """Predict each task, save its line in `output_directory`, and print the lines in order.

    Every rank must call this. Tasks that already have a line are skipped.

    Args:
        saves_visualizations: write a mask and an overlay for each task.
        rendering: is written in place of the overlay, even without `saves_visualizations`. A video
            gives one video for each expression, and no file for each frame.

    Raises:
        InputError: after all other tasks have finished, if any images were unreadable.
    """
    predictor = load_predictor()
    tasks = task_list.tasks
    is_main_process = get_rank() == 0
    _check_expressions(predictor, tasks)
    result_keys = ResultKeys(predictor.compute_identity(), saves_visualizations, rendering)
    journal = Journal(output_directory, tasks, result_keys, get_rank())
    video_jobs = list_video_jobs(journal, task_list.frame_counts, rendering) if rendering else []
    journal.video_paths = {index: job.path for job in video_jobs for index in job.task_indices}
    failures = _ReadFailures()
    printer = _OrderedPrinter(journal, failures)
    with contextlib.ExitStack() as stack:
        if is_main_process:
            stack.enter_context(lock_directory(output_directory / LOCK_FILE))
            journal.merge_files()
        finished_keys = all_gather(set(journal.locations))[0]  # Only rank 0 has read the files.
        local_groups = _group_pending_tasks(journal, finished_keys)[get_rank() :: get_world_size()]
        for task_index, prediction in show_progress(
            _stream_predictions(predictor, tasks, local_groups, failures),
            "Predicting",
            total=sum(map(len, local_groups)),
            disable=not is_main_process,
        ):
            task = tasks[task_index]
            entry = {"id": task.id, "image": task.image} | prediction.as_json()
            if task.frame is not None:
                entry["frame"] = task.frame
            if (saves_visualizations or rendering) and task_index not in journal.video_paths:
                entry |= save_visualizations(
                    output_directory,
                    task_index,
                    task.image,
                    prediction,
                    rendering,
                    saves_mask=saves_visualizations,
                )
            journal.append_entry(task_index, entry)
            if is_main_process:
                printer.print_lines()
        messages_by_rank = all_gather(failures.messages)  # Also waits for all ranks to finish.
        if is_main_process:
            journal.merge_files()
            printer.print_lines(skip_unfinished=True)
            if rendering:
                messages_by_rank.append(_render_videos(video_jobs, journal, rendering))
                _warn_about_missing_targets(journal)
    errors = list(dict.fromkeys(itertools.chain(task_list.errors, *messages_by_rank)))
    if errors and is_main_process:
        summary = (
            f"{len(errors)} could not be read. All other results are in {journal.rank_path}. Fix "
            "or remove these files, and repeat the command:"
        )
        raise InputError("\n  ".join([summary, *errors]))


def _check_expressions(predictor: Predictor, tasks: Sequence[Task]) -> None:
    """Check each distinct expression once. An error names its first occurrence."""
    first_locations = {task.expression: task.source_location for task in reversed(tasks)}
    for expression, source_location in first_locations.items():
        with prefix_errors(source_location):
            predictor.validate_expression(expression)


def _group_pending_tasks(journal: Journal, finished_keys: set[str]) -> list[TaskGroup]:
    tasks = journal.tasks
    first_indices: dict[str, int] = {}  # Tasks with equal keys share one result.
    for index, key in enumerate(journal.keys):
        first_indices.setdefault(key, index)
    pending_indices = [index for key, index in first_indices.items() if key not in finished_keys]
    if pending_indices and len(tasks) > EXPRESSION_BATCH_SIZE:
        logger.info(f"Writing {len(pending_indices):,} predictions to {journal.output_directory}")
    finished_count = sum(key in finished_keys for key in journal.keys)
    if finished_count:
        logger.info(
            f"{finished_count} of {len(tasks)} predictions are already in {journal.rank_path}"
        )
    groups = itertools.groupby(
        pending_indices, key=lambda index: (tasks[index].image, tasks[index].frame)
    )
    return [list(group) for _, group in groups]


def _stream_predictions(
    predictor: Predictor, tasks: Sequence[Task], groups: list[TaskGroup], failures: _ReadFailures
) -> Iterator[tuple[int, Prediction]]:
    """Yield each task's index and prediction. Add tasks with an unreadable image to `failures`."""
    submitted_indices = collections.deque[int]()

    def generate_requests() -> Iterator[Request]:
        for path, file_groups in itertools.groupby(groups, lambda group: tasks[group[0]].image):
            with contextlib.ExitStack() as stack:
                video = None
                for group in file_groups:
                    frame = tasks[group[0]].frame
                    try:
                        if frame is None:
                            image = read_image(path)
                        else:
                            video = video or stack.enter_context(open_video(path))
                            image = video.read_frame(frame)
                    except InputError as error:
                        failures.messages.append(str(error))
                        failures.task_indices.update(group)
                    else:
                        submitted_indices.extend(group)
                        yield image, [tasks[index].expression for index in group]

    predictions = predictor.stream(generate_requests())
    return ((submitted_indices.popleft(), prediction) for prediction in predictions)


def _render_videos(jobs: list[VideoJob], journal: Journal, rendering: Rendering) -> list[str]:
    """Write each video that is missing and has all of its masks. Return the error messages."""
    messages = []
    for job in jobs:
        if not job.path.exists() and all(map(journal.is_finished, job.task_indices)):
            try:
                render_video(job, journal, rendering)
            except InputError as error:
                messages.append(str(error))
    return messages


def _warn_about_missing_targets(journal: Journal) -> None:
    finished_indices = list(filter(journal.is_finished, range(len(journal.tasks))))
    missing_count = sum(json.loads(journal.read_line(x))["no_target"] for x in finished_indices)
    if missing_count:
        logger.warning(
            f"{missing_count} of {len(finished_indices)} predictions have no target. Their lines "
            f"in {journal.rank_path} have `no_target`: check their renderings"
        )
