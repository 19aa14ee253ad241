"""Rendering a video from the masks of its frames in predictions.jsonl."""

import bisect
import functools
import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hdc_venice.data import masks
from hdc_venice.data.codecs.contours import label_components
from hdc_venice.data.codecs.video_encoding import write_edited_video
from hdc_venice.inference.journal import Journal
from hdc_venice.inference.keys import JournalEntry
from hdc_venice.inference.visualizations import Rendering, build_file_stem
from hdc_venice.utils.progress import show_progress
from hdc_venice.visualization.overlay import draw_outline
from hdc_venice.visualization.rendering import render_blur, render_cutout

logger = logging.getLogger(__name__)

_CACHED_MASK_COUNT = 4  # A frame needs at most three masks: its own, the previous and the next.


class VideoJob(NamedTuple):
    """The output video `path`, which renders one expression on the input video `source`."""

    source: str
    path: Path
    frame_count: int
    task_indices: list[int]  # One for each predicted frame, in order.


def list_video_jobs(
    journal: Journal, frame_counts: dict[str, int], rendering: Rendering
) -> list[VideoJob]:
    """Return a job for each video of `frame_counts` and each expression."""
    indices_by_request = defaultdict(list)
    for index, task in enumerate(journal.tasks):
        if task.frame is not None:
            indices_by_request[task.image, task.expression].append(index)
    suffix = ".webm" if rendering.style == "cutout" else ".mp4"
    jobs: list[VideoJob] = []
    for (source, expression), indices in indices_by_request.items():
        keys = [journal.keys[index] for index in indices]
        stem = build_file_stem(len(jobs), source, expression, repr(tuple(rendering)), *keys)
        path = journal.output_directory / f"{stem}_{rendering.style}{suffix}"
        jobs.append(VideoJob(source, path, frame_counts[source], indices))
    return jobs


def render_video(job: VideoJob, journal: Journal, rendering: Rendering) -> None:
    """Write the video of `job`, all of whose tasks must be finished."""
    frame_masks = _FrameMasks(job, journal)
    with show_progress(None, f"Writing {job.path.name}", total=job.frame_count) as progress:

        def render_frame(index: int, image: Image.Image) -> Image.Image:
            progress.update()
            if rendering.style == "overlay":
                label_map = frame_masks.read_label_map(index)
                return Image.fromarray(draw_outline(np.asarray(image), label_map))
            hides_target = rendering == Rendering("blur")
            mask = frame_masks.compute_mask(index, covers_motion=hides_target)
            render = render_blur if rendering.style == "blur" else render_cutout
            return render(image, mask, invert=rendering.invert)

        write_edited_video(job.source, job.path, job.frame_count, render_frame)
    logger.info(f"Wrote {job.path}")


class _FrameMasks:
    """The mask of any frame of a video, also of one that `--every` skipped."""

    def __init__(self, job: VideoJob, journal: Journal) -> None:
        self._journal = journal
        self._task_indices = {journal.tasks[index].frame or 0: index for index in job.task_indices}
        self._frames = list(self._task_indices)
        self._read_mask = functools.lru_cache(_CACHED_MASK_COUNT)(
            lambda frame: masks.decode(self._read_entry(frame)["mask"])
        )

    def compute_mask(self, frame: int, *, covers_motion: bool) -> np.ndarray:
        """Return the (H, W) bool mask of the predicted frame that is nearest to `frame`.

        It also includes the pixels that both adjacent predictions have, so that a target does not
        flicker where the model misses it once.

        Args:
            covers_motion: give a skipped frame the union of both adjacent masks, not the nearest.
        """
        previous_mask, next_mask = map(self._read_mask, self._find_adjacent_frames(frame))
        if covers_motion and frame not in self._task_indices:
            return previous_mask | next_mask
        return self._read_mask(self._find_nearest_frame(frame)) | (previous_mask & next_mask)

    def read_label_map(self, frame: int) -> np.ndarray:
        """Return `Prediction.label_map` of the nearest predicted frame."""
        entry = self._read_entry(self._find_nearest_frame(frame))
        if not entry["instances"]:
            return label_components(masks.decode(entry["mask"]))
        label_map = np.zeros(entry["mask"]["size"], np.uint16)
        for object_id, instance in enumerate(entry["instances"], 1):
            label_map[masks.decode(instance["mask"])] = object_id
        return label_map

    def _read_entry(self, frame: int) -> JournalEntry:
        return json.loads(self._journal.read_line(self._task_indices[frame]))

    def _find_adjacent_frames(self, frame: int) -> tuple[int, int]:
        """Return the predicted frames before and after `frame`, or the first or last one."""
        previous_index = max(bisect.bisect_left(self._frames, frame) - 1, 0)
        next_index = min(bisect.bisect_right(self._frames, frame), len(self._frames) - 1)
        return self._frames[previous_index], self._frames[next_index]

    def _find_nearest_frame(self, frame: int) -> int:
        if frame in self._task_indices:
            return frame
        return min(self._find_adjacent_frames(frame), key=lambda other: abs(other - frame))
