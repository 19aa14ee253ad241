"""Writing an edited copy of a video, with the size, timestamps and audio of the original."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from PIL import Image

from hdc_venice.data.codecs.video import Video, open_container, open_video
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import open_atomic

type FrameEditor = Callable[[int, Image.Image], Image.Image]  # (index, frame) -> edited frame


class _ContainerFormat(NamedTuple):
    muxer_options: dict[str, str]
    pixel_format: str
    copied_audio_codecs: tuple[str, ...]
    audio_encoder: str  # Re-encodes audio whose codec is not in `copied_audio_codecs`.


_FORMATS = {
    "mp4": _ContainerFormat({"movflags": "+faststart"}, "yuv420p", ("aac",), "aac"),
    "webm": _ContainerFormat({}, "yuva420p", ("opus", "vorbis"), "libopus"),
}
_ENCODER_OPTIONS = {
    "libx264": {"crf": "18", "preset": "veryfast"},
    "libvpx-vp9": {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"},
    "aac": {"aac_coder": "fast"},  # The other coders can loop forever on a sudden loud tone.
    "libopus": {},
}
_AUDIO_SAMPLE_RATE = 48000
_AUDIO_BIT_RATE_PER_CHANNEL = 96000
_DEFAULT_FRAME_RATE = av.AVRational(25, 1)
# Values of FFmpeg's `AVColorSpace`.
_RGB_COLORSPACE = 0
_UNSPECIFIED_COLORSPACE = 2


def write_edited_video(source: str, path: Path, frame_count: int, edit_frame: FrameEditor) -> None:
    """Apply `edit_frame` to the first `frame_count` upright frames of `source`, and write them.

    Args:
        path: an .mp4 file, or a .webm file, which keeps an alpha channel. It is written atomically.
    """
    format_name = path.suffix.removeprefix(".")
    container_format = _FORMATS[format_name]
    try:
        with ExitStack() as stack:
            video = stack.enter_context(open_video(source))
            file = stack.enter_context(open_atomic(path))
            # `faststart` reopens the file by its name.
            output = av.open(
                f"file:{file.name}", "w", format_name, container_format.muxer_options.copy()
            )
            stack.enter_context(output)
            packet_streams = [
                _encode_frames(video, output, container_format, frame_count, edit_frame)
            ]
            for index, stream in enumerate(video.container.streams.audio):
                if stream.codec_context:  # None if FFmpeg has no decoder for it.
                    container = stack.enter_context(open_container(source))
                    packet_streams.append(_copy_audio(container, index, output, container_format))
            # `merge` starts every generator, and so adds every stream, before the first `mux`.
            for packet in heapq.merge(*packet_streams, key=_get_packet_time):
                output.mux(packet)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise InputError(
            f"{source}: could not be written to {path} ({error.strerror}). Re-encode it with "
            "ffmpeg, and repeat the command"
        ) from error


def _encode_frames(
    video: Video,
    output: OutputContainer,
    container_format: _ContainerFormat,
    frame_count: int,
    edit_frame: FrameEditor,
) -> Iterator[av.Packet]:
    time_base = video.stream.time_base
    frame_rate = video.stream.guessed_rate or _DEFAULT_FRAME_RATE
    default_duration = max(1, round(1 / float(frame_rate) / float(time_base)))
    start_pts = _get_start_pts(video.container, time_base)
    # Each frame's duration by its timestamp, because encoders do not copy it to their packets.
    durations: dict[int | None, int] = {}
    stream = None
    pts = -default_duration
    for index in range(frame_count):
        image = edit_frame(index, video.read_frame(index))
        source_frame = video.current_frame
        stream = stream or _add_video_stream(
            output, container_format, video, image.size, frame_rate
        )
        # Raw streams have no timestamps, and some containers repeat or reorder them.
        if source_frame.pts is None or (index > 0 and source_frame.pts - start_pts <= pts):
            pts += default_duration
        else:
            pts = source_frame.pts - start_pts
        frame = av.VideoFrame.from_ndarray(
            np.asarray(image), format="rgba" if image.mode == "RGBA" else "rgb24"
        ).reformat(
            format=container_format.pixel_format,
            dst_colorspace=stream.codec_context.colorspace,
            dst_color_range=stream.codec_context.color_range,
        )
        frame.pts = pts
        frame.time_base = time_base
        durations[pts] = source_frame.duration or default_duration
        is_last = index == frame_count - 1
        for packet in stream.encode(frame) + (stream.encode(None) if is_last else []):
            packet.duration = durations.pop(packet.pts, default_duration)
            yield packet


def _add_video_stream(
    output: OutputContainer,
    container_format: _ContainerFormat,
    video: Video,
    size: tuple[int, int],
    frame_rate: av.AVRational,
) -> av.VideoStream:
    """Add an H.264 stream, or a VP9 stream if there is an alpha channel or an odd edge length."""
    width, height = size
    needs_vp9 = container_format.pixel_format != "yuv420p" or width % 2 or height % 2
    encoder = "libvpx-vp9" if needs_vp9 else "libx264"
    stream = output.add_stream(encoder, frame_rate, _ENCODER_OPTIONS[encoder].copy())
    assert isinstance(stream, av.VideoStream)
    stream.time_base = video.stream.time_base
    codec = stream.codec_context
    codec.width = width
    codec.height = height
    codec.pix_fmt = container_format.pixel_format
    codec.time_base = video.stream.time_base
    codec.thread_type = "AUTO"
    if aspect_ratio := video.pixel_aspect_ratio:
        codec.sample_aspect_ratio = aspect_ratio
    source_frame = video.current_frame
    is_rgb = source_frame.colorspace == _RGB_COLORSPACE
    codec.colorspace = _UNSPECIFIED_COLORSPACE if is_rgb else source_frame.colorspace
    codec.color_primaries = source_frame.color_primaries
    codec.color_trc = source_frame.color_trc
    codec.color_range = av.video.reformatter.ColorRange.MPEG
    return stream


def _copy_audio(
    container: InputContainer,
    audio_index: int,
    output: OutputContainer,
    container_format: _ContainerFormat,
) -> Iterator[av.Packet]:
    """Yield the packets of one audio stream, re-encoded if the output cannot hold its codec."""
    source_stream = container.streams.audio[audio_index]
    packets = _read_packets(container, source_stream)
    if source_stream.codec_context.codec.canonical_name in container_format.copied_audio_codecs:
        copied_stream = output.add_stream_from_template(source_stream)
        for packet in packets:
            packet.stream = copied_stream
            yield packet
        return
    channel_count = min(source_stream.codec_context.channels, 2)
    stream = output.add_stream(
        container_format.audio_encoder,
        _AUDIO_SAMPLE_RATE,
        _ENCODER_OPTIONS[container_format.audio_encoder].copy(),
        layout="mono" if channel_count == 1 else "stereo",
        bit_rate=channel_count * _AUDIO_BIT_RATE_PER_CHANNEL,
    )
    assert isinstance(stream, av.AudioStream)
    frames = itertools.chain.from_iterable(map(source_stream.decode, packets))
    for frame in itertools.chain(frames, [None]):
        yield from stream.encode(frame)


def _read_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    """Yield the intact packets. Like the frames, they are timed from the start of `container`."""
    for packet in container.demux(stream):
        if packet.size == 0 or packet.is_corrupt:
            continue
        if packet.pts is not None:
            packet.pts -= _get_start_pts(container, packet.time_base)
            packet.dts = packet.pts
        yield packet


def _get_start_pts(container: InputContainer, time_base: av.AVRational) -> int:
    return round(max(0, container.start_time or 0) / av.time_base / float(time_base))


def _get_packet_time(packet: av.Packet) -> float:
    return (packet.dts or 0) * float(packet.time_base)
