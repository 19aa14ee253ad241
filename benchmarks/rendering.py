"""The calls that follow a prediction, on a typical input and on one ten times as large."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np

from benchmarks.harness import Job, Measurement, Worker, run_command, time_interleaved
from benchmarks.memory import get_tiny_run
from benchmarks.starters import IMAGE_PATH
from hdc_venice import Prediction, Predictor, reuse_freed_memory
from hdc_venice.data.images import read_image

IMAGE_SIZES = ((1264, 948), (4000, 3000))
VIDEO_SIZE = (640, 480)
FRAME_COUNTS = (30, 300)
# Each call gets a new `Prediction`, so its time includes decoding the mask.
CALLS: dict[str, Callable[[Prediction], object]] = {
    "mask": lambda prediction: prediction.mask,
    "render_cutout": lambda prediction: prediction.render_cutout(),
    "render_blur": lambda prediction: prediction.render_blur(),
    "select_object": lambda prediction: prediction.select_object(*prediction.locate_objects()[0]),
    "plot": lambda prediction: prediction.plot(),
    "as_json": lambda prediction: prediction.as_json(),
}


@functools.cache
def _predict_cats(size: tuple[int, int]) -> Prediction:
    reuse_freed_memory()
    return Predictor(device="cpu")(read_image(IMAGE_PATH).resize(size), "both cats")


def _build_call_job(call_name: str, size: tuple[int, int]) -> Job:
    prediction = _predict_cats(size)
    return lambda: CALLS[call_name](prediction.select_default())


def _build_heic_job(work_directory: Path, size: tuple[int, int]) -> Job:
    path = work_directory / f"{size[0]}.heic"
    read_image(IMAGE_PATH).resize(size).save(path, enc_params={"preset": "ultrafast"})
    return lambda: read_image(path)


def _write_panning_video(path: Path, frame_count: int) -> None:
    pixels = np.asarray(read_image(IMAGE_PATH).resize(VIDEO_SIZE))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"preset": "ultrafast"})
        stream.width, stream.height = VIDEO_SIZE
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, index, axis=1), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _time_calls(work_directory: Path) -> Iterator[Measurement]:
    job_builders = {name: functools.partial(_build_call_job, name) for name in CALLS}
    job_builders["read_image, HEIC"] = functools.partial(_build_heic_job, work_directory)
    with Worker() as small_worker, Worker() as large_worker:
        for name, build_job in job_builders.items():
            for worker, size in zip((small_worker, large_worker), IMAGE_SIZES, strict=True):
                worker.set_job(build_job, size)
            timings = time_interleaved(small_worker.time_job, large_worker.time_job, num_rounds=3)
            yield Measurement(f"{name}: 1.2 megapixels, against 12", *timings)


def _time_videos(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Use a tiny model, so that decoding, rendering and encoding dominate the time."""
    command = ["predict", "--weights", get_tiny_run(work_directory).weights, "--device", device]
    command += ["--mask-threshold", 0.001, "--no-target-threshold", 1]  # No empty masks.
    paths = [work_directory / f"{frame_count}.mp4" for frame_count in FRAME_COUNTS]
    for path, frame_count in zip(paths, FRAME_COUNTS, strict=True):
        _write_panning_video(path, frame_count)
    for style in ("blur", "cutout"):
        options = ["--render", style, "--output", work_directory / style]
        small, large = (run_command(*command, *options, path, "red") for path in paths)
        name = f"predict --render {style}: {FRAME_COUNTS[0]} frames, against {FRAME_COUNTS[1]}"
        yield Measurement(name, [small.seconds], [large.seconds], large.peak_bytes)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    yield from _time_calls(work_directory)
    yield from _time_videos(work_directory, device)
