"""Decoding the frames of a video file with PyAV, and detecting truncated or damaged files."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import av.logging
import numpy as np
from av.container import InputContainer
from PIL import Image

from hdc_venice.data.codecs.video_headers import read_declared_size
from hdc_venice.utils.errors import InputError

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
# The allowed input formats. FFmpeg's playlist formats are excluded, as they open files and URLs.
_DEMUXERS = "mov,matroska,avi,asf,mpeg,mpegts,mpegvideo,m4v,h264,hevc,flv"
# These demuxers skip invalid data and report it only in FFmpeg's log, so `scan_video` reads their
# errors there. It ignores other demuxers and the decoders, which also log errors for intact files.
_RESYNCHRONIZING_DEMUXERS = ("matroska,webm", "asf")


class VideoScan(NamedTuple):
    frame_count: int  # The frames before the first decoding error.
    error: str | None  # The message for a truncated or damaged file.


class Video:
    """Reads upright frames by their index from 0. The indices must increase from call to call."""

    current_frame: av.VideoFrame  # The one that `read_frame` last decoded.

    def __init__(self, container: InputContainer, path: str) -> None:
        stream = _select_stream(container)
        assert stream is not None
        self.container = container
        self.stream = stream
        self._path = path
        self._frames = _decode_frames(container)
        self._next_index = 0
        self._display_matrix: np.ndarray | None = None

    @property
    def pixel_aspect_ratio(self) -> av.AVRational:
        """The width over the height of a pixel of the upright frames that were read, or 0."""
        ratio = self.stream.sample_aspect_ratio
        if ratio and self._display_matrix is not None and _swaps_axes(self._display_matrix):
            return av.AVRational(ratio.den, ratio.num)
        return ratio

    def read_frame(self, index: int) -> Image.Image:
        # Decodes sequentially, because seeking is not exact in every format.
        frames = itertools.islice(self._frames, index - self._next_index, None)
        self._next_index = index + 1
        try:
            frame = next(frames)
        except (StopIteration, av.FFmpegError, InputError) as error:
            raise InputError(f"{self._path}: frame {index} cannot be decoded") from error
        self.current_frame = frame
        if self._display_matrix is None:
            self._display_matrix = _read_display_matrix(frame)
        return Image.fromarray(
            _orient_pixels(frame.to_ndarray(format="rgb24"), self._display_matrix)
        )


@contextmanager
def open_video(path: str) -> Iterator[Video]:
    with open_container(path) as container:
        yield Video(container, path)


def scan_video(path: str) -> VideoScan:
    """Decode the whole file, to count its frames and to check its integrity.

    The header's frame count and duration are no evidence of damage: edit lists, a variable frame
    rate and a longer audio stream all make them differ from the decoded frames.
    """
    frame_count = 0
    causes = []
    with _capture_error_log() as log, open_container(path) as container:
        try:
            for _ in _decode_frames(container):
                frame_count += 1
        except av.FFmpegError as error:
            causes.append(error.strerror)
        except InputError as error:
            causes.append(str(error))
        causes += [text.strip() for _, source, text in log if source in _RESYNCHRONIZING_DEMUXERS]
        file_size = Path(path).stat().st_size
        declared_size = read_declared_size(Path(path), container.format.name)
    if file_size < declared_size:
        causes.insert(0, f"it has {file_size:,} of at least {declared_size:,} bytes")
    if not causes:
        return VideoScan(frame_count, None)
    return VideoScan(
        frame_count,
        f"{path}: the video is truncated or damaged ({causes[0]}), and {frame_count} frames were "
        "decoded. Copy the file again, or re-encode it with ffmpeg",
    )


def open_container(path: str) -> InputContainer:
    """Open a local file that has a video stream."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        # With the `file:` protocol, FFmpeg reads no part of the path as a URL.
        container = av.open(
            f"file:{path}",
            container_options={"format_whitelist": _DEMUXERS},
        )
    except av.FFmpegError as error:
        raise InputError(
            f"{path}: not a video in a supported format, or truncated or damaged "
            f"({error.strerror}). Copy the file again, or convert it to MP4"
        ) from error
    if _select_stream(container) is None:
        container.close()
        raise InputError(f"{path}: has no video stream with a supported codec. Convert it to H.264")
    return container


def _select_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first decodable video stream that is not cover art."""
    cover_art = av.stream.Disposition.attached_pic
    streams = (stream for stream in container.streams.video if not stream.disposition & cover_art)
    return next((stream for stream in streams if stream.codec_context), None)


def _decode_frames(container: InputContainer) -> Iterator[av.VideoFrame]:
    """Yield the frames in presentation order, and raise at the first corrupt or missing one."""
    stream = _select_stream(container)
    assert stream is not None
    packet_count = 0
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise InputError("a packet is incomplete")
        packet_count += packet.size > 0
        for frame in stream.decode(packet):
            if frame.is_corrupt:
                raise InputError("a frame has decoding errors")
            yield frame
    indexed_count = sum(entry.size > 0 for entry in stream.index_entries)
    if packet_count < indexed_count:
        raise InputError(f"{indexed_count - packet_count} indexed packets are missing")


@contextmanager
def _capture_error_log() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's error messages as (level, source, text)."""
    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)  # Two files can cause the same message.
    try:
        with av.logging.Capture(local=False) as log:
            yield log
    finally:
        av.logging.set_level(previous_level)


def _read_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the (2, 2) matrix that maps a stored row vector (x, y) to the displayed one."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _swaps_axes(display_matrix: np.ndarray) -> bool:
    return bool(abs(display_matrix[0, 1]) > abs(display_matrix[0, 0]))


def _orient_pixels(pixels: np.ndarray, display_matrix: np.ndarray) -> np.ndarray:
    """Apply the flips of `display_matrix` and its rotation, rounded to 90 degrees, to (H, W, 3)."""
    if _swaps_axes(display_matrix):
        pixels = pixels.swapaxes(0, 1)
        display_matrix = display_matrix[::-1]
    x_step, y_step = (-1 if scale < 0 else 1 for scale in display_matrix.diagonal())
    return pixels[::y_step, ::x_step]
