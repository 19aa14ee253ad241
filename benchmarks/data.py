"""Loading, mapping and evaluating, on generated annotations of gRefCOCO's size and larger."""

import json
import os
import random
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import (
    Job,
    Measurement,
    Worker,
    get_peak_memory,
    read_proc_bytes,
    time_interleaved,
)
from hdc_venice.data import load_dataset
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.survey_cache import validate_dataset_cached
from tests.golden.golden_inputs import make_image

# The size of gRefCOCO.
NUM_IMAGES = 20_000
NUM_OBJECTS = 200_000
NUM_REFS = 86_667  # A ref is a set of target objects, with the expressions that refer to it.
EXPRESSIONS_PER_REF = 3

# Multiples of gRefCOCO's size. Loading is measured at each scale, and everything else at the last.
SCALES = (10, 1)
TARGET_COUNT_CHOICES = (0, 1, 1, 1, 1, 1, 1, 2, 2, 3)  # A ref's target count is drawn from these.
VAL_IMAGE_PERIOD = 20  # One in this many images is in the val split.
NUM_DISTINCT_POLYGONS = 500
POLYGON_POINTS = 30
TRAIN_DATASET = "hdc_grefcoco_train"
VAL_DATASET = "hdc_grefcoco_val"
NUM_MAPPED_RECORDS = 48
NUM_TRACED_SAMPLES = 2000  # The number of samples that are evaluated under `tracemalloc`.
EVALUATION_BATCH_SIZE = 16


def write_annotations(root: Path, scale: float) -> None:
    """Write a dataset in gRefCOCO's layout, with `scale` times its size."""
    rng = random.Random(0)
    num_images = round(scale * NUM_IMAGES)
    directory = root / "grefcoco"
    directory.mkdir(parents=True)
    (root / "train2014").mkdir()
    Image.fromarray(make_image(0, 480, 640)).save(root / "image.jpg", quality=92)
    for image_id in range(num_images):
        (root / f"train2014/{image_id}.jpg").symlink_to("../image.jpg")
    _write_instances(directory / "instances.json", num_images, round(scale * NUM_OBJECTS), rng)
    _write_refs(directory / "grefs(unc).json", num_images, round(scale * NUM_REFS), rng)


def _write_instances(path: Path, num_images: int, num_objects: int, rng: random.Random) -> None:
    """Stream the JSON text, because `json.dump` would need all entries in memory."""
    angles = np.linspace(0, 2 * np.pi, POLYGON_POINTS, endpoint=False)
    unit_circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    segmentations = []
    for _ in range(NUM_DISTINCT_POLYGONS):
        polygon = rng.uniform(20, 130) * unit_circle + rng.uniform(140, 330)
        segmentations.append(json.dumps([polygon.round(2).ravel().tolist()]))
    images = [
        {"id": image_id, "file_name": f"{image_id}.jpg", "height": 480, "width": 640}
        for image_id in range(num_images)
    ]
    constants = '"category_id": 1, "iscrowd": 0, "area": 1234.5, "bbox": [10.5, 20.5, 99.5, 99.5]'
    with path.open("w") as file:
        file.write(
            f'{{"images": {json.dumps(images)}, "categories": [{{"id": 1, "name": "person"}}], '
            '"annotations": ['
        )
        for object_id in range(num_objects):
            separator = "," if object_id else ""
            segmentation = segmentations[object_id % NUM_DISTINCT_POLYGONS]
            file.write(
                f'{separator}{{"id": {object_id}, "image_id": {object_id % num_images}, '
                f'{constants}, "segmentation": {segmentation}}}'
            )
        file.write("]}")


def _write_refs(path: Path, num_images: int, num_refs: int, rng: random.Random) -> None:
    text = "the second person from the left"
    sentence = {"sent_id": 0, "raw": text, "sent": text, "tokens": text.split()}
    sentences = json.dumps([sentence] * EXPRESSIONS_PER_REF)
    with path.open("w") as file:
        file.write("[")
        for ref_id in range(num_refs):
            image_id = ref_id * num_images // num_refs
            num_targets = rng.choice(TARGET_COUNT_CHOICES)
            object_indices = rng.sample(range(NUM_OBJECTS // NUM_IMAGES), num_targets)
            annotation_ids = [image_id + num_images * index for index in object_indices] or [-1]
            split = "train" if image_id % VAL_IMAGE_PERIOD else "val"
            separator = "," if ref_id else ""
            file.write(
                f'{separator}{{"ref_id": {ref_id}, "image_id": {image_id}, '
                f'"ann_id": {annotation_ids}, "split": "{split}", "sentences": {sentences}}}'
            )
        file.write("]")


def _measure_loading() -> Measurement:
    start = time.perf_counter()
    num_samples = len(load_dataset(TRAIN_DATASET))
    seconds = time.perf_counter() - start
    return Measurement(f"load {num_samples:,} expressions", [seconds], peak_bytes=get_peak_memory())


def _time_validation(cache_directory: Path) -> float:
    """Time the validation of the images that precedes the first training step."""
    os.environ["HDC_VENICE_CACHE"] = str(cache_directory)
    dataset = load_dataset(TRAIN_DATASET)
    start = time.perf_counter()
    validate_dataset_cached(dataset, ValidationReport())
    return time.perf_counter() - start


def _measure_loader_worker() -> Measurement:
    """Measure the private memory of a forked loader worker that has read every record."""
    dataset = load_dataset(TRAIN_DATASET)
    start = time.perf_counter()

    def read_all_records(_: object) -> int:
        sum(1 for _ in dataset)
        return read_proc_bytes("Private_Dirty", "/proc/self/smaps_rollup")

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=read_all_records, multiprocessing_context="fork"
    )
    private_bytes = max(loader)
    seconds = time.perf_counter() - start
    name = "a worker reads them all (private memory)"
    return Measurement(name, [seconds], peak_bytes=private_bytes)


def _build_mapping_job(*, decode_only: bool) -> Job:
    from hdc_venice.d2 import ReferringMapper

    torch.set_num_threads(1)
    dataset = load_dataset(VAL_DATASET)
    mapper = ReferringMapper(image_size=480)
    records = [dataset[100 * index] for index in range(NUM_MAPPED_RECORDS)]
    if decode_only:
        return lambda: [Image.open(record.image).load() for record in records]
    return lambda: [mapper.map_image_records([record]) for record in records]


def _measure_evaluation(output_directory: Path) -> Measurement:
    """Measure the seconds and the retained bytes per sample, with predictions written to disk."""
    from hdc_venice.d2 import ReferringEvaluator

    evaluator = ReferringEvaluator(VAL_DATASET, output_directory)
    y, x = torch.meshgrid([torch.arange(120.0)] * 2, indexing="ij")
    circle_prediction = {"logits": 25 - (y - 60).hypot(x - 50), "no_target": False}

    def process_samples(num_samples: int) -> None:
        evaluator.reset()
        for indices in np.array_split(range(num_samples), num_samples // EVALUATION_BATCH_SIZE):
            inputs = [{"index": int(index)} for index in indices]
            evaluator.process(inputs, [circle_prediction] * len(inputs))

    tracemalloc.start()
    process_samples(NUM_TRACED_SAMPLES)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    start = time.perf_counter()
    process_samples(len(evaluator.dataset))
    evaluator.evaluate()
    seconds = (time.perf_counter() - start) / len(evaluator.dataset)
    name = f"evaluate a 480² sample, keeping {retained_bytes / NUM_TRACED_SAMPLES:.0f} bytes"
    return Measurement(name, [seconds])


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    for scale in SCALES:
        root = work_directory / f"annotations_{scale}"
        write_annotations(root, scale)
        os.environ["DETECTRON2_DATASETS"] = str(root)
        with Worker() as worker:
            yield worker.call_function(_measure_loading)
    with Worker() as worker:
        cold_seconds = worker.call_function(_time_validation, work_directory / "validation_cache")
        warm_seconds = worker.call_function(_time_validation, work_directory / "validation_cache")
    name = "check their images at a second start, against the first"
    yield Measurement(name, [warm_seconds], [cold_seconds])
    with Worker() as worker:
        yield worker.call_function(_measure_loader_worker)
    with Worker() as worker, Worker() as reference_worker:
        worker.set_job(_build_mapping_job, decode_only=False)
        reference_worker.set_job(_build_mapping_job, decode_only=True)
        mapping_seconds, decoding_seconds = time_interleaved(
            worker.time_job, reference_worker.time_job, num_rounds=5
        )
    yield Measurement(
        "map a sample on one core, against decoding its JPEG",
        [seconds / NUM_MAPPED_RECORDS for seconds in mapping_seconds],
        [seconds / NUM_MAPPED_RECORDS for seconds in decoding_seconds],
    )
    with Worker() as worker:
        yield worker.call_function(_measure_evaluation, work_directory / "evaluated")
