"""Running `train` or `test`: load the config, select the device, run and print the results."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from detectron2.config import CfgNode

from hdc_venice.config.loading import parse_overrides
from hdc_venice.d2.config import load_config_and_keys
from hdc_venice.devices import choose_device, describe_unusable_gpu
from hdc_venice.engine import pipeline
from hdc_venice.engine.checkpointer import LAST_CHECKPOINT_FILE
from hdc_venice.engine.output_directory import CONFIG_FILE, MODEL_FILE, VENICE_FILE
from hdc_venice.engine.trainer import Trainer
from hdc_venice.engine.unused_keys import reject_inactive_keys, reject_unused_keys
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.model_zoo import MODELS
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.report.tables import (
    build_combined_table,
    build_paper_table,
    format_results,
    write_table_files,
)
from hdc_venice.utils.errors import InputError

DETECTRON2_DEFAULT_DEVICE = "cuda"


def load_command_config(
    config_file: str, overrides: Sequence[str], *, eval_only: bool, num_processes: int
) -> CfgNode:
    """Load a command's config, reject keys without effect, and choose its weights and device.

    Args:
        overrides: the command line's `KEY VALUE` pairs, as a flat list.
        num_processes: the number of processes on each machine.
    """
    cfg, explicit_keys = load_config_and_keys(config_file, overrides)
    override_keys = {key for key, _ in parse_overrides(overrides)}
    saved_run_directory = _find_run_directory(Path(config_file))
    if saved_run_directory:
        # A run's saved config lists every key, and its `OUTPUT_DIR` is stale if the run has moved.
        explicit_keys = override_keys
        if "OUTPUT_DIR" not in override_keys:
            cfg.OUTPUT_DIR = str(saved_run_directory)
    # Refuse detectron2 keys that HDC never reads, and keys of features that the config disables.
    reject_unused_keys(cfg, explicit_keys)
    reject_inactive_keys(cfg, sorted(override_keys))
    if eval_only:
        _set_test_weights(cfg, saved_run_directory, override_keys)
        if cfg.MODEL.HDC.OBJECTS and "MODEL.HDC.OBJECTS" not in override_keys:
            _set_trained_object_limit(cfg)
    device_name = cfg.MODEL.DEVICE
    if device_name == DETECTRON2_DEFAULT_DEVICE and "MODEL.DEVICE" not in explicit_keys:
        device_name = None
    cfg.MODEL.DEVICE = str(_choose_job_device(device_name, num_processes))
    return cfg


def _find_run_directory(config_path: Path) -> Path | None:
    """Return the directory of the run that saved `config_path`, if a run did."""
    has_run = any(
        config_path.with_name(name).exists() for name in (LAST_CHECKPOINT_FILE, MODEL_FILE)
    )
    return config_path.parent if config_path.name == CONFIG_FILE and has_run else None


def _set_test_weights(
    cfg: CfgNode, saved_run_directory: Path | None, override_keys: Collection[str]
) -> None:
    """Point `MODEL.WEIGHTS` at the run's final model, unless the command line sets that key.

    A saved or fine-tuning config names the initial weights, which are not the ones to test.
    """
    run_directory = saved_run_directory or Path(cfg.OUTPUT_DIR)
    is_fine_tuned = cfg.MODEL.WEIGHTS in MODELS and (run_directory / MODEL_FILE).exists()
    has_trained_model = saved_run_directory is not None or is_fine_tuned
    if cfg.MODEL.WEIGHTS and (not has_trained_model or "MODEL.WEIGHTS" in override_keys):
        return
    cfg.MODEL.WEIGHTS = str(run_directory / MODEL_FILE)
    has_venice_weights = cfg.MODEL.VENICE.WEIGHTS or "MODEL.VENICE.WEIGHTS" in override_keys
    if cfg.MODEL.VENICE.ENABLED and not has_venice_weights:
        cfg.MODEL.VENICE.WEIGHTS = str(run_directory / VENICE_FILE)


def _set_trained_object_limit(cfg: CfgNode) -> None:
    """Raise `MODEL.HDC.OBJECTS` to the model file's value, which training may have increased."""
    if Path(cfg.MODEL.WEIGHTS).is_file() and OpenVocabularyModelFile.read_if_open_vocabulary(
        cfg.MODEL.WEIGHTS
    ):
        return
    if model_file := ModelFile.read_if_model_file(cfg.MODEL.WEIGHTS):
        cfg.MODEL.HDC.OBJECTS = max(cfg.MODEL.HDC.OBJECTS, model_file.cfg.MODEL.HDC.OBJECTS)


def _choose_job_device(device_name: str | None, num_processes: int) -> torch.device:
    if device_name != "cpu" and (gpu_problem := describe_unusable_gpu()):
        raise InputError(f"{gpu_problem}. To use the CPU instead, add MODEL.DEVICE cpu")
    device = choose_device(device_name)
    if device_name is None and device.type == "cpu" and num_processes > 1:
        raise InputError(
            f"--num-gpus is {num_processes}, but there is no GPU. For that many processes on the "
            "CPU, add MODEL.DEVICE cpu"
        )
    return device


def run_job(
    cfg: CfgNode, *, eval_only: bool, resume: bool, trainer_class: type[Trainer] | None = None
) -> None:
    """Train or test in this process. The main process prints the results and writes their table."""
    trainer_class = trainer_class or Trainer
    if eval_only:
        results = pipeline.test(cfg, trainer_class)
    else:
        results = pipeline.train(cfg, resume, trainer_class)
    if not any(results.values()):  # Only the main process has metrics.
        return
    for name, metrics in results.items():
        print(format_results(name, metrics), end="\n\n", flush=True)
    rows = {(name,): metrics for name, metrics in results.items()}
    table = build_combined_table(rows, ["dataset"])
    paper_table = build_paper_table({(Path(cfg.OUTPUT_DIR).name,): results}, ["run"])
    write_table_files(Path(cfg.OUTPUT_DIR, "inference", "table"), table, paper_table)
    if len(results) > 1:
        print(table.to_text(), flush=True)
