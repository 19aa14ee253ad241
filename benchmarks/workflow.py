"""The commands around training, on a typical number of images and on ten times as many."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.harness import Measurement, ProcessUsage, flatten_settings, run_command
from benchmarks.memory import get_tiny_run
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.conversion.synthetic import IMAGE_SIZE, write_scenes

SMALL_IMAGE_COUNT = 150
LARGE_IMAGE_COUNT = 10 * SMALL_IMAGE_COUNT
EXPORTED_NAMES = (
    "sky road tree wall floor door window lamp curtain mirror hat shirt dog cat car bus guitar "
    "fence grass water"
)


def _write_label_images(dataset_path: Path, label_directory: Path) -> None:
    label_directory.mkdir()
    dataset = load_dataset(dataset_path)
    records_by_image = {record.image: record for record in dataset if record.targets}
    for record in records_by_image.values():
        mask = masks.decode(masks.draw(record.targets, (IMAGE_SIZE, IMAGE_SIZE)))
        Image.fromarray(mask).save(label_directory / Path(record.image).name)


def _run_commands(work_directory: Path, num_images: int, device: str) -> dict[str, ProcessUsage]:
    """Run each command with a tiny model, so that its own overhead dominates the time."""
    run = get_tiny_run(work_directory)
    directory = work_directory / f"workflow_{num_images}"
    dataset_path = directory / "scenes.jsonl"
    image_directory = directory / "scenes"
    label_directory = directory / "labels"
    mask_directory = directory / "masks"
    write_scenes(dataset_path, num_scenes=num_images, seed=3)
    _write_label_images(dataset_path, label_directory)
    # `report` needs test results.
    settings = {
        "MODEL.WEIGHTS": run.weights,
        "DATASETS.TEST": dataset_path,
        "OUTPUT_DIR": directory,
    }
    run_command("test", "--config-file", "base.yaml", *run.overrides, *flatten_settings(settings))

    from_labels_command = ["data", "from-labels", image_directory, label_directory]
    from_labels_command += [directory / "from_labels.jsonl", "--names", "shape"]
    predict_command = ["predict", "--weights", run.weights, "--device", device]
    predict_command += ["--output", mask_directory, image_directory, "red"]
    predict_command += ["--mask-threshold", 0.001, "--no-target-threshold", 1]  # No empty masks.
    predictions_path = mask_directory / "predictions.jsonl"
    commands = {
        "data from-labels": from_labels_command,
        "data split": ["data", "split", dataset_path, "--output", directory],
        "data show": ["data", "show", dataset_path, "--output", directory / "scenes.html"],
        "predict": predict_command,
        "predict again, with nothing left to do": predict_command,
        "data to-coco": ["data", "to-coco", predictions_path, directory / "instances.json"],
        "report": ["report", directory, "--device", device],
    }
    return {name: run_command(*command) for name, command in commands.items()}


def _time_sweeps(work_directory: Path, device: str) -> Measurement:
    overrides = [*get_tiny_run(work_directory).overrides, "MODEL.DEVICE", device]
    test_path = work_directory / "sweep_scenes.jsonl"
    write_scenes(test_path, num_scenes=20, seed=4)
    overrides += ["DATASETS.TEST", test_path]
    command = ["sweep", "base.yaml"]
    for key, value in itertools.batched(overrides, 2):
        command += ["--set", key, value]
    small, large = (
        run_command(
            *command, "--seeds", *range(count), "--output", work_directory / f"sweep{count}"
        )
        for count in (1, 10)
    )
    name = "sweep: 1 seed, against 10"
    return Measurement(name, [small.seconds], [large.seconds], large.peak_bytes)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    small_usages = _run_commands(work_directory, SMALL_IMAGE_COUNT, device)
    large_usages = _run_commands(work_directory, LARGE_IMAGE_COUNT, device)
    for name, large_usage in large_usages.items():
        yield Measurement(
            f"{name}: {SMALL_IMAGE_COUNT} images, against {LARGE_IMAGE_COUNT}",
            [small_usages[name].seconds],
            [large_usage.seconds],
            large_usage.peak_bytes,
        )
    yield _time_sweeps(work_directory, device)
    expressions = [f"the {name}" for name in EXPORTED_NAMES.split()]
    arguments_by_model = {
        "a tiny model": ["--weights", get_tiny_run(work_directory).weights],
        "the starter": ["--weights", "starter"],
        "hdc-open with 2 expressions": expressions[:2],
        f"hdc-open with {len(expressions)} expressions": expressions,
    }
    for name, arguments in arguments_by_model.items():
        usage = run_command("export", "--output", work_directory / "model.onnx", *arguments)
        yield Measurement(f"export {name}", [usage.seconds], peak_bytes=usage.peak_bytes)
