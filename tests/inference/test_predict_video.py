"""The `predict` command on intact and damaged videos."""

import shutil
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import read_lines

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")
VIDEO_INPUT = "-f lavfi -i testsrc=size=96x64:rate=2:duration=6"  # 12 frames.
LONGER_AUDIO = "-f lavfi -i sine=duration=12"
VARIABLE_RATE = "-vf select=lt(n\\,4)+eq(n\\,11) -fps_mode vfr"  # 5 frames.


def run_ffmpeg(arguments):
    subprocess.run(["ffmpeg", "-v", "error", *arguments.split()], check=True)


@pytest.fixture
def predict_command(trained_run_directory, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--weights", trained_run_directory / "model_final.pth", "--output", "out"
    return lambda *arguments: cli("predict", *options, *arguments, "red")


def get_frame_indices(result):
    assert result.status == 0, result.err
    return [line["frame"] for line in read_lines(result.out)]


@pytest.mark.parametrize(
    ("options", "name", "frame_count"),
    [
        (VARIABLE_RATE, "clip.mkv", 5),
        (VARIABLE_RATE, "clip.avi", 5),
        (LONGER_AUDIO, "clip.mkv", 12),
        (LONGER_AUDIO, "clip.wmv", 12),
        ("-output_ts_offset 100", "clip.mkv", 12),
    ],
)
def test_predict_reads_every_frame_of_an_intact_video(predict_command, options, name, frame_count):
    run_ffmpeg(f"{VIDEO_INPUT} {options} {name}")
    assert get_frame_indices(predict_command("--no-pictures", name)) == list(range(frame_count))


def test_predict_reads_a_video_trimmed_without_reencoding(predict_command):
    run_ffmpeg(f"{VIDEO_INPUT} whole.mp4")
    run_ffmpeg("-ss 3 -i whole.mp4 -c copy clip.mp4")
    assert get_frame_indices(predict_command("--no-pictures", "clip.mp4")) == list(range(6))


@pytest.mark.parametrize(
    "options",
    ["-display_rotation 90", "-display_rotation 180", "-display_rotation 270 -display_hflip"],
)
def test_predict_orients_frames_as_ffmpeg_does(predict_command, options):
    run_ffmpeg(f"{VIDEO_INPUT} -pix_fmt yuv444p stored.mp4")
    run_ffmpeg(f"{options} -i stored.mp4 -c copy clip.mp4")
    run_ffmpeg("-i clip.mp4 -frames:v 1 frame.png")
    actual, expected = (
        np.asarray(Image.open(predict_command(*source).json()["overlay_file"]), float)
        for source in (("--every", 12, "clip.mp4"), ("frame.png",))
    )
    assert np.abs(actual - expected).mean() < 2


@pytest.mark.parametrize("name", ["a%03d.mp4", "concat:a|b.mp4", "caf\udce9.mp4", "a ?#*.MP4"])
def test_predict_reads_a_video_under_any_name(predict_command, tmp_path, name):
    run_ffmpeg(f"{VIDEO_INPUT} clip.mp4")
    (tmp_path / "clip.mp4").rename(name)
    assert get_frame_indices(predict_command("--every", 6, name)) == [0, 6]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi", "clip.wmv"])
def test_predict_reports_a_video_without_its_last_packet(predict_command, tmp_path, name):
    run_ffmpeg(f"{VIDEO_INPUT} -movflags +faststart {name}")
    with av.open(name) as container:
        last_offset = max(packet.pos or 0 for packet in container.demux())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:last_offset])
    assert predict_command("--no-pictures", name).is_input_error(name, "truncated")


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_predict_reports_a_video_with_a_zeroed_range(predict_command, tmp_path, name):
    run_ffmpeg(f"{VIDEO_INPUT} {name}")
    with av.open(name) as container:
        offsets = [packet.pos for packet in container.demux()]
    content = bytearray((tmp_path / name).read_bytes())
    content[offsets[5] : offsets[8]] = bytes(offsets[8] - offsets[5])
    (tmp_path / name).write_bytes(content)
    assert predict_command("--no-pictures", name).is_input_error(name, "damaged")


def test_predict_rejects_a_playlist_with_a_video_suffix(predict_command, tmp_path):
    run_ffmpeg(f"{VIDEO_INPUT} other.mp4")
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert predict_command("clip.mp4").is_input_error("clip.mp4", "not a video")


def test_predict_rejects_a_file_with_only_audio(predict_command):
    run_ffmpeg(f"{LONGER_AUDIO} clip.mp4")
    assert predict_command("clip.mp4").is_input_error("clip.mp4", "no video stream")
