"""`write_edited_video`, checked with the ffmpeg and ffprobe programs."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from hdc_venice.data.codecs.video import scan_video
from hdc_venice.data.codecs.video_encoding import write_edited_video

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH"),
]
VIDEO = "-f lavfi -i testsrc=size=96x64:rate=10:duration=2"
BEEP = "-f lavfi -i aevalsrc=sin(3000*t)*gt(t\\,1):duration=2"  # Silent for the first second.
SAMPLE_RATE = 8000


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_ffmpeg(arguments):
    return subprocess.check_output(["ffmpeg", "-v", "error", *arguments.split()])


def probe_video(path):
    entries = "stream:frame=best_effort_timestamp_time:format=start_time"
    options = f"-v error -select_streams v -show_entries {entries} -of json {path}"
    return json.loads(subprocess.check_output(["ffprobe", *options.split()]))


def read_frame_times(path):
    metadata = probe_video(path)
    times = np.array(
        [float(x.get("best_effort_timestamp_time", "nan")) for x in metadata["frames"]]
    )
    return times - float(metadata["format"].get("start_time", 0))


def read_first_frame(path, decoder_options=""):
    content = run_ffmpeg(f"{decoder_options} -i {path} -frames:v 1 -f rawvideo -pix_fmt rgba -")
    return np.frombuffer(content, np.uint8).reshape(-1, 4).astype(float)


def measure_beep_delay(path):
    """Return the seconds from the first frame to the start of the beep."""
    filters = f"-af aresample={SAMPLE_RATE}:async=1:first_pts=0"
    samples = np.frombuffer(run_ffmpeg(f"-i {path} {filters} -ac 1 -f f32le -"), np.float32)
    return np.argmax(np.abs(samples) > 0.3) / SAMPLE_RATE - read_frame_times(path)[0]


def copy_video(source, name="out.mp4", edit_frame=lambda index, image: image):
    write_edited_video(source, Path(name), scan_video(source).frame_count, edit_frame)
    return name


@pytest.mark.parametrize(
    ("options", "source", "output"),
    [
        ("-vf select=lt(n\\,4)+eq(n\\,11)+gt(n\\,17) -fps_mode vfr", "in.mkv", "out.mp4"),
        ("-r 30000/1001", "in.mov", "out.mp4"),
        ("-c:a pcm_s16le", "in.avi", "out.mp4"),
        ("-output_ts_offset 100", "in.mkv", "out.mp4"),
        ("-r 25", "in.mpg", "out.mp4"),
        ("", "in.wmv", "out.mp4"),
        ("", "in.mp4", "out.webm"),
        ("-deadline realtime", "in.webm", "out.webm"),
    ],
)
def test_edited_video_keeps_frame_times_and_audio_sync(options, source, output):
    run_ffmpeg(f"{VIDEO} {BEEP} {options} {source}")
    copy_video(source, output)
    actual = read_frame_times(output)
    expected = read_frame_times(source)
    is_known = ~np.isnan(expected)
    np.testing.assert_allclose(
        (actual - actual[0])[is_known], (expected - expected[0])[is_known], atol=2e-3
    )
    assert measure_beep_delay(output) == pytest.approx(measure_beep_delay(source), abs=0.03)


def test_edited_video_keeps_the_duration_and_the_aac_packets():
    run_ffmpeg(f"{VIDEO} {BEEP} in.mp4")
    output = copy_video("in.mp4")
    assert float(probe_video(output)["streams"][0]["duration"]) == 2
    actual, expected = (run_ffmpeg(f"-i {x} -vn -c copy -f md5 -") for x in (output, "in.mp4"))
    assert actual == expected


@pytest.mark.parametrize(
    ("input_options", "options", "expected"),
    [
        ("", "-vf scale=96:64,setsar=1", ("h264", 96, 64, "1:1")),
        ("", "-vf scale=95:63,setsar=1", ("vp9", 95, 63, "1:1")),
        ("-display_rotation 90", "-vf setsar=2", ("h264", 64, 96, "1:2")),
    ],
)
def test_edited_video_has_the_upright_size(input_options, options, expected):
    run_ffmpeg(f"{VIDEO} {options} stored.mp4")
    run_ffmpeg(f"{input_options} -i stored.mp4 -c copy in.mp4")
    (stream,) = probe_video(copy_video("in.mp4"))["streams"]
    keys = ("codec_name", "width", "height", "sample_aspect_ratio")
    assert tuple(stream[key] for key in keys) == expected
    assert stream["pix_fmt"] == "yuv420p"


@pytest.mark.parametrize(
    "options",
    ["-pix_fmt yuv420p", "-colorspace bt709", "-c:v mjpeg", "-c:v png", "-pix_fmt yuv420p10le"],
)
def test_edited_video_keeps_the_colors(options):
    run_ffmpeg(f"-f lavfi -i color=0x20d040:size=64x64:duration=0.2 {options} in.mov")
    actual = read_first_frame(copy_video("in.mov")).mean(0)  # The mean removes dithering.
    np.testing.assert_allclose(actual, read_first_frame("in.mov").mean(0), atol=4)


def test_edited_webm_keeps_the_alpha_channel():
    def add_alpha(index, image):
        image.putalpha(100)
        return image

    run_ffmpeg(f"{VIDEO} in.mp4")
    pixels = read_first_frame(copy_video("in.mp4", "out.webm", add_alpha), "-c:v libvpx-vp9")
    np.testing.assert_allclose(pixels[:, 3], 100, atol=2)


def test_interrupted_write_leaves_no_file():
    def interrupt_editing(index, image):
        if index == 15:
            raise KeyboardInterrupt
        return image

    run_ffmpeg(f"{VIDEO} in.mp4")
    with pytest.raises(KeyboardInterrupt):
        copy_video("in.mp4", edit_frame=interrupt_editing)
    assert [path.name for path in Path().iterdir()] == ["in.mp4"]
