"""`predict --render` on images, videos and directories."""

import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import masks
from hdc_venice.data.images import read_image
from tests.postprocessing.results import SIZE, build_result, draw_logits
from tests.support import ROOT, read_lines, to_cli_flags

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")
CATS_PATH = ROOT / "hdc_venice/deploy/examples/cats.jpg"
PIXELS = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), dtype=np.uint8)
NOISE_VIDEO = "-f lavfi -i color=gray:size=60x40:rate=5:duration=1,noise=c0s=100:c0f=t -crf 10"
LEFT_BOX = (0, 0, 20, 40)
RIGHT_BOX = (40, 0, 60, 40)


@pytest.fixture
def predict_command(trained_run_directory, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--weights", trained_run_directory / "model_final.pth", "--output", "out"]
    return lambda *arguments: cli("predict", *flags, *arguments, "red")


@pytest.fixture
def frame_boxes(monkeypatch):
    """A list of the boxes that the model predicts next, with None for no target."""
    boxes = []

    def predict_batch(predictor, samples):
        batch_boxes = [boxes.pop(0) for _ in samples]
        return [
            build_result([draw_logits(box or LEFT_BOX)], [0.9], [0], 0.1 if box else 0.9)
            for box in batch_boxes
        ]

    monkeypatch.setattr(Predictor, "_predict_batch", predict_batch)
    return boxes


def run_ffmpeg(arguments):
    return subprocess.check_output(["ffmpeg", "-v", "error", *arguments.split()])


def read_gray_frames(path, size=SIZE):
    content = run_ffmpeg(f"-i {path} -fps_mode passthrough -f rawvideo -pix_fmt gray -")
    return np.frombuffer(content, np.uint8).reshape(-1, *size)


def find_blurred_frames(result, box):
    """Return whether the noise inside `box` is blurred, for each frame of the rendered video."""
    assert result.status == 0, result.err
    (path,) = {line["video_file"] for line in read_lines(result.out)}
    left, _, right, _ = box
    return (read_gray_frames(path)[..., left + 6 : right - 6].std((1, 2)) < 10).tolist()


@pytest.mark.parametrize("style", ["cutout", "blur"])
@pytest.mark.parametrize("invert", [False, True])
def test_render_writes_the_image_of_the_python_method(
    predict_command, trained_run_directory, nonempty_mask_thresholds, style, invert
):
    Image.fromarray(PIXELS).save("a.png")
    flags = [*to_cli_flags(nonempty_mask_thresholds), *["--invert"] * invert]
    line = predict_command("--render", style, *flags, "a.png").json()
    predictor = Predictor(trained_run_directory / "model_final.pth", **nonempty_mask_thresholds)
    prediction = predictor("a.png", "red")
    assert prediction.mask.any()
    expected = getattr(prediction, f"render_{style}")(invert=invert)
    np.testing.assert_array_equal(Image.open(line[f"{style}_file"]), expected)


def test_render_reuses_output_only_with_the_same_invert_flag(predict_command, frame_boxes):
    Image.fromarray(PIXELS).save("a.png")
    frame_boxes += [LEFT_BOX] * 2
    first, inverted, repeated = (
        predict_command("--render", "blur", "--no-pictures", *flags, "a.png").json()
        for flags in ([], ["--invert"], [])
    )
    assert repeated == first
    assert set(map(str, Path("out").glob("*.png"))) == {first["blur_file"], inverted["blur_file"]}
    assert first["blur_file"] != inverted["blur_file"]


def test_render_warns_about_an_image_without_a_target(predict_command, frame_boxes):
    Image.fromarray(PIXELS).save("a.png")
    frame_boxes.append(None)
    assert "1 of 1 predictions have no target" in predict_command("--render", "blur", "a.png").err


@pytest.mark.parametrize("flags", [[], ["--render", "overlay"]])
def test_invert_requires_a_cutout_or_blur(predict_command, flags):
    assert predict_command("--invert", *flags, "a.png").is_input_error("--invert")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("flags", "boxes", "expected_left", "expected_right"),
    [
        ([], [LEFT_BOX] * 2 + [RIGHT_BOX] * 3, [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]),
        ([], [LEFT_BOX, None, LEFT_BOX, None, None], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]),
        (["--every", 3], [LEFT_BOX, RIGHT_BOX], [1, 1, 1, 0, 0], [0, 1, 1, 1, 1]),
        (["--every", 3, "--invert"], [LEFT_BOX, RIGHT_BOX], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]),
    ],
)
def test_render_blurs_each_frame_with_its_mask(
    predict_command, frame_boxes, flags, boxes, expected_left, expected_right
):
    run_ffmpeg(f"{NOISE_VIDEO} clip.mp4")
    frame_boxes += boxes
    result = predict_command("--render", "blur", *flags, "clip.mp4")
    assert find_blurred_frames(result, LEFT_BOX) == expected_left
    assert find_blurred_frames(result, RIGHT_BOX) == expected_right


@needs_ffmpeg
@pytest.mark.parametrize(("style", "suffix"), [("cutout", ".webm"), ("overlay", ".mp4")])
def test_render_reuses_the_masks_of_another_rendering(predict_command, frame_boxes, style, suffix):
    run_ffmpeg(f"{NOISE_VIDEO} clip.mp4")
    frame_boxes += [LEFT_BOX] * 5
    predict_command("--render", "blur", "clip.mp4")
    path = read_lines(predict_command("--render", style, "clip.mp4").out)[0]["video_file"]
    assert path.endswith(style + suffix)
    frames = read_gray_frames(path)
    assert frames[..., 30:].mean() < 0.7 * frames[..., :15].mean()


@needs_ffmpeg
def test_render_writes_each_readable_video_of_a_directory(predict_command):
    Path("clips/more").mkdir(parents=True)
    run_ffmpeg(f"{NOISE_VIDEO} clips/a.mp4")
    run_ffmpeg(f"{NOISE_VIDEO} -frames:v 3 clips/more/a.MOV")
    Path("clips/broken.mp4").write_text("text")
    Image.fromarray(PIXELS).save("clips/a.png")
    result = predict_command("--render", "blur", "--no-pictures", "clips")
    assert result.is_input_error("broken.mp4")
    assert [len(read_gray_frames(path)) for path in sorted(Path("out").glob("*.mp4"))] == [5, 3]
    assert len(list(Path("out").glob("*.png"))) == 1


@needs_ffmpeg
def test_predict_without_render_skips_videos_in_a_mixed_directory(predict_command):
    Path("album").mkdir()
    run_ffmpeg(f"{NOISE_VIDEO} album/a.mov")
    Image.fromarray(PIXELS).save("album/a.png")
    result = predict_command("album")
    assert result.json()["image"] == "album/a.png"
    assert "a.mov" in result.err


@needs_ffmpeg
@pytest.mark.slow
def test_default_model_blurs_one_cat_in_a_video_with_sound(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_image(CATS_PATH).save("cats.png")
    pan = "-vf crop=440:360:10*n:0,format=yuv420p"
    run_ffmpeg(f"-r 4 -loop 1 -i cats.png -f lavfi -i sine -t 1 {pan} -crf 10 clip.mp4")
    result = cli("predict", "--render", "blur", "--output", "out", "clip.mp4", "the left cat")
    lines = read_lines(result.out)
    path = lines[0]["video_file"]
    source_frames, frames = (read_gray_frames(x, (360, 440)) for x in ("clip.mp4", path))
    assert len(frames) == 4
    for line, source_frame, frame in zip(lines, source_frames, frames, strict=True):
        mask = masks.decode(line["mask"])
        assert mask[:, :220].sum() > 0.8 * mask.sum() > 10000
        source_detail, detail = (
            np.abs(cv2.Laplacian(x, cv2.CV_32F)) for x in (source_frame, frame)
        )
        assert detail[mask].mean() < 0.15 * source_detail[mask].mean()
        assert np.abs(frame.astype(int) - source_frame)[:, 300:].mean() < 3
    audio, source_audio = (run_ffmpeg(f"-i {x} -vn -c copy -f md5 -") for x in (path, "clip.mp4"))
    assert audio == source_audio
