"""The demo: the pretrained `starter` model on example images, then a run on generated scenes."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from hdc_venice.d2 import load_config
from hdc_venice.data import load_dataset
from hdc_venice.data.conversion.synthetic import write_scenes
from hdc_venice.deploy.examples import read_examples
from hdc_venice.engine.command import run_job
from hdc_venice.engine.output_directory import MODEL_FILE, VENICE_FILE
from hdc_venice.inference.visualizations import save_visualizations
from hdc_venice.predictor import Predictor
from hdc_venice.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_TEST_SCENES = 500
NUM_OVERLAYS = 24
# An overlay is drawn for one in this many test records, as consecutive records share their image.
OVERLAY_STRIDE = 5


def run_demo_pipeline(
    output_directory: Path, num_scenes: int, device: torch.device, overrides: Sequence[str]
) -> Path:
    """Run the starter, generate scenes, train and test on them, and draw some predictions.

    Returns:
        The directory of the trained model's overlays.
    """
    try:
        _save_starter_predictions(output_directory / "starter", device)
    except InputError as error:  # The starter's encoders are the demo's only download.
        logger.warning(f"Leaving out the starter: {error}")

    train_path = output_directory / "scenes" / "train.jsonl"
    test_path = output_directory / "scenes" / "test.jsonl"
    settings = {
        "OUTPUT_DIR": str(output_directory),
        "MODEL.DEVICE": str(device),
        "MODEL.VENICE.ENABLED": True,
        "DATASETS.TRAIN": [str(train_path)],
        "DATASETS.TEST": [str(test_path)],
    }
    cfg = load_config("demo.yaml", [*itertools.chain.from_iterable(settings.items()), *overrides])
    _write_scenes_if_missing(train_path, num_scenes, seed=0)
    _write_scenes_if_missing(test_path, min(num_scenes, MAX_TEST_SCENES), seed=1)
    run_job(cfg, eval_only=False, resume=True)

    venice_path = output_directory / VENICE_FILE if cfg.MODEL.VENICE.ENABLED else None
    predictor = Predictor(output_directory / MODEL_FILE, venice_path, device)
    overlay_directory = output_directory / "overlays"
    records = itertools.islice(
        load_dataset(test_path), 0, OVERLAY_STRIDE * NUM_OVERLAYS, OVERLAY_STRIDE
    )
    for index, record in enumerate(records):
        prediction = predictor(record.image, record.expression)
        save_visualizations(overlay_directory, index, record.image, prediction)
    return overlay_directory


def _write_scenes_if_missing(path: Path, num_scenes: int, seed: int) -> None:
    if not path.exists():
        logger.info(f"Generating {num_scenes} scenes in {path}")
        write_scenes(path, num_scenes=num_scenes, seed=seed)


def _save_starter_predictions(directory: Path, device: torch.device) -> None:
    predictor = Predictor("starter", device=device)
    for index, example in enumerate(read_examples(None)):
        for prediction in predictor.stream([(example["image"], example["sentences"])]):
            save_visualizations(directory, index, example["image"], prediction)
    print(f"The starter's predictions on example images: {directory}", flush=True)
