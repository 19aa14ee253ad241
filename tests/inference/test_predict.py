"""The `predict` command."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import masks
from tests.support import find_free_port, read_lines, to_cli_flags, write_lines

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)


@pytest.fixture
def predict_command(trained_run_directory, nonempty_mask_thresholds, cli, tmp_path):
    """Runs `predict` with the output directory `tmp_path / "out"`."""
    flags = ["--weights", trained_run_directory / "model_final.pth", "--output", tmp_path / "out"]
    return lambda *arguments: cli(
        "predict", *flags, *to_cli_flags(nonempty_mask_thresholds), *arguments
    )


@pytest.fixture
def computed_expressions(monkeypatch):
    """The expressions that reach the network."""
    expressions = []
    compute_batch = Predictor._predict_batch

    def record_batch(predictor, batch):
        expressions.extend(sample.expression for sample in batch)
        return compute_batch(predictor, batch)

    monkeypatch.setattr(Predictor, "_predict_batch", record_batch)
    return expressions


def write_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PIXELS, index, 1)).save(directory / name)
    return directory


def read_predictions(directory, file_name="predictions.jsonl"):
    return read_lines((directory / file_name).read_text())


@pytest.mark.parametrize(
    ("source", "line_count"), [("images/a.png", 3), ("images", 6), ("tasks.jsonl", 3)]
)
def test_predict_saves_the_predictors_masks_inside_the_output_directory(
    trained_run_directory, nonempty_mask_thresholds, predict_command, tmp_path, source, line_count
):
    images = write_images(tmp_path / "images", ["a.png", "b/a.BMP", ".hidden/a.png"])
    (images / "b/loop").symlink_to(images)
    expressions = ["../../red", "/red/", "red красный"]
    records = [
        {"id": f"../{index}", "image": "images/a.png", "expression": expression}
        for index, expression in enumerate(expressions)
    ]
    write_lines(tmp_path / "tasks.jsonl", records)
    arguments = [] if source == "tasks.jsonl" else expressions
    lines = read_lines(predict_command(tmp_path / source, *arguments).out)
    assert len(lines) == line_count
    assert lines == read_predictions(tmp_path / "out")
    paths = {Path(line[key]) for line in lines for key in ("mask_file", "overlay_file")}
    assert len(paths) == 2 * line_count
    assert paths == set(tmp_path.rglob("0*.png"))
    predictor = Predictor(trained_run_directory / "model_final.pth", **nonempty_mask_thresholds)
    for line in lines:
        expected = predictor(line["image"], line["expression"])
        assert line["boxes"] == expected.boxes.tolist()
        np.testing.assert_array_equal(masks.decode(line["mask"]), expected.mask)
        np.testing.assert_array_equal(Image.open(line["mask_file"]), 255 * expected.mask)
    assert any(line["boxes"] for line in lines)


def test_predict_rejects_a_missing_image(predict_command, tmp_path):
    assert predict_command(tmp_path / "missing.png", "x").is_input_error("missing.png")


def test_predict_keeps_earlier_results_and_skips_its_output_files(predict_command, tmp_path):
    output_directory = write_images(tmp_path / "out", ["image.png"])
    same_named_image = write_images(tmp_path / "other", ["x.gif", "image.png"]) / "image.png"
    (first_line,) = read_lines(predict_command(output_directory, "red").out)
    (second_line,) = read_lines(predict_command(same_named_image, "red").out)
    assert first_line["overlay_file"] != second_line["overlay_file"]
    assert read_predictions(output_directory) == [second_line]
    assert read_predictions(output_directory, "predictions_earlier.jsonl") == [first_line]
    assert read_lines(predict_command(output_directory, "red").out) == [first_line]


def test_predict_skips_and_reports_unreadable_images(
    predict_command, computed_expressions, tmp_path
):
    images = write_images(tmp_path / "images", [f"{index}.png" for index in range(9)])
    for index in range(1, 8):
        (images / f"{index}.png").write_bytes((images / "0.png").read_bytes()[: 20 * index])
    (images / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    result = predict_command("--no-pictures", images, "red", "blue")
    assert result.is_input_error("phone.HEIC", *(f"{index}.png" for index in range(1, 8)))
    assert [line["id"] for line in read_lines(result.out)] == [0, 1, 16, 17]
    assert not list((tmp_path / "out").glob("*.png"))
    shutil.copy(images / "0.png", images / "3.png")
    predict_command("--no-pictures", images, "red", "blue")
    assert [line["id"] for line in read_predictions(tmp_path / "out")] == [0, 1, 6, 7, 16, 17]
    assert len(computed_expressions) == 6


def test_predict_recomputes_only_missing_or_stale_results(
    predict_command, computed_expressions, tmp_path
):
    images = write_images(tmp_path / "images", ["b.png", "c.png"])
    output_directory = tmp_path / "out"

    def rerun_predict(*arguments):
        """Return the expressions that this run computed."""
        computed_expressions.clear()
        lines = read_lines(predict_command(images, *arguments).out)
        assert lines == read_predictions(output_directory)
        assert [line["id"] for line in lines] == list(range(len(lines)))
        return computed_expressions

    assert rerun_predict("red") == ["red"] * 2
    predictions_path = output_directory / "predictions.jsonl"
    predictions_path.write_bytes(predictions_path.read_bytes()[:-30])
    assert rerun_predict("red") == ["red"]
    assert not (output_directory / "predictions_earlier.jsonl").exists()
    assert rerun_predict("blue", "red") == ["blue"] * 2
    write_images(images, ["a.png", "c.png"])
    os.utime(images / "c.png", ns=(1, 1))
    assert rerun_predict("blue", "red") == ["blue", "red"] * 2
    Path(read_predictions(output_directory)[1]["mask_file"]).unlink()
    assert rerun_predict("blue", "red") == ["red"]
    assert len(rerun_predict("blue", "red", "--mask-threshold", 0.4)) == 6


def test_predict_reuses_results_from_before_another_command(
    predict_command, computed_expressions, tmp_path
):
    images = write_images(tmp_path / "images", ["a.png", "b.png", "c.png"])
    expected = read_lines(predict_command(images, "red").out)
    predict_command(images / "b.png", "red")
    assert read_predictions(tmp_path / "out") == [expected[1] | {"id": 0}]
    assert (
        read_lines(predict_command(images, "red").out)
        == read_predictions(tmp_path / "out")
        == expected
    )
    assert read_predictions(tmp_path / "out", "predictions_earlier.jsonl") == []
    assert len(computed_expressions) == 3


@pytest.mark.parametrize(
    ("working_directory", "source", "output_directory"),
    [(".", "images", "out"), ("images", ".", "../out"), (".", "link", "out")],
)
def test_predict_reuses_results_under_other_paths(
    predict_command,
    computed_expressions,
    tmp_path,
    monkeypatch,
    working_directory,
    source,
    output_directory,
):
    images = write_images(tmp_path / "images", ["a.png"])
    (tmp_path / "link").symlink_to(images)
    predict_command(images, "red")
    monkeypatch.chdir(tmp_path / working_directory)
    line = predict_command("--output", output_directory, source, "red").json()
    assert len(computed_expressions) == 1
    assert line["image"] == str(Path(source, "a.png"))
    assert Path(line["mask_file"]) == next(Path(output_directory).glob("*_mask.png"))


def test_predict_computes_a_linked_image_once(predict_command, computed_expressions, tmp_path):
    images = write_images(tmp_path / "images", ["a.png"])
    (images / "b.png").symlink_to("a.png")
    lines = read_lines(predict_command(images, "red").out)
    assert [Path(line["image"]).name for line in lines] == ["a.png", "b.png"]
    assert (lines, len(computed_expressions)) == (read_predictions(tmp_path / "out"), 1)


def test_predict_resumes_from_the_first_releases_lines(
    trained_run_directory, nonempty_mask_thresholds, predict_command, computed_expressions, tmp_path
):
    image = write_images(tmp_path / "images", ["a.png"]) / "a.png"
    expected = predict_command(image, "red").json()
    thresholds = {name: float(value) for name, value in nonempty_mask_thresholds.items()}
    identity = Predictor(trained_run_directory / "model_final.pth", **thresholds).compute_identity()
    file_state = str(image.resolve()), image.stat().st_size, image.stat().st_mtime_ns
    # `hashlib` is used directly, to pin the stored key independently of `utils.hashing`.
    values = repr((identity, str(tmp_path / "out"))), file_state, str(image), None, "red"
    old_line = expected | {"key": hashlib.sha256(ascii(values).encode()).hexdigest()[:24]}
    del old_line["reached_object_limit"]
    stale_line = old_line | {"key": "0" * 24}
    write_lines(tmp_path / "out/predictions.jsonl", [old_line, stale_line])
    assert predict_command(image, "red").json() == expected | {"reached_object_limit": None}
    assert read_predictions(tmp_path / "out", "predictions_earlier.jsonl") == [stale_line]
    assert len(computed_expressions) == 1


def write_video(path, frame_count):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 10, (60, 40))
    for index in range(frame_count):
        writer.write(cv2.cvtColor(np.roll(PIXELS, index, 1), cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def test_predict_uses_every_nth_frame_of_a_video(trained_run_directory, predict_command, tmp_path):
    video_path = write_video(tmp_path / "clip.avi", frame_count=40)
    predictor = Predictor(trained_run_directory / "model_final.pth")
    lines = read_lines(predict_command("--every", 15, video_path, "red").out)
    assert [line["frame"] for line in lines] == [0, 15, 30]
    for line in lines:
        expected = predictor(np.roll(PIXELS, line["frame"], 1), "red")
        assert line["no_target_prob"] == pytest.approx(expected.no_target_prob, abs=1e-6)


def test_predict_keeps_the_readable_frames_of_a_truncated_video(predict_command, tmp_path):
    video_path = write_video(tmp_path / "clip.avi", frame_count=40)
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size // 2])
    result = predict_command("--no-pictures", video_path, "red")
    assert result.is_input_error("clip.avi", "truncated")
    assert 10 < len(read_predictions(tmp_path / "out")) < 30


def test_predict_rejects_a_text_file_with_a_video_suffix(predict_command, tmp_path):
    (tmp_path / "clip.avi").write_text("not a video")
    assert predict_command(tmp_path / "clip.avi", "red").is_input_error("clip.avi", "not a video")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["--num-gpus", "torchrun"])
def test_distributed_predict_resumes_after_a_kill(
    trained_run_directory, predict_command, tmp_path, launcher
):
    images = write_images(tmp_path / "images", [f"{index:03}.png" for index in range(300)])
    (images / "101.png").write_text("broken")
    expected_lines = read_lines(predict_command("--no-pictures", images, "red").out)
    output_directory = tmp_path / "distributed"
    arguments = ["-m", "hdc_venice", "predict", "--device", "cpu", "--no-target-threshold", "1"]
    arguments += ["--weights", trained_run_directory / "model_final.pth"]
    arguments += ["--output", output_directory, images, "red"]
    spawn_command = [sys.executable, *arguments, "--num-gpus", "2"]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    with subprocess.Popen(
        spawn_command, start_new_session=True, stdout=subprocess.DEVNULL, **options
    ) as job:
        while job.poll() is None and not (output_directory / ".predictions.jsonl.1").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGKILL)

    resume_command = spawn_command
    if launcher == "torchrun":
        resume_command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        resume_command += ["--master-port", str(find_free_port()), *arguments]
    process = subprocess.run(resume_command, capture_output=True, **options)
    assert process.returncode != 0
    assert "101.png" in process.stderr
    assert "predictions are already in" in process.stderr
    lines = read_predictions(output_directory)
    assert read_lines(process.stdout) == lines
    for actual, expected in zip(lines, expected_lines, strict=True):
        assert (actual["id"], actual["image"]) == (expected["id"], expected["image"])
        assert actual["no_target_prob"] == pytest.approx(expected["no_target_prob"], abs=1e-5)
