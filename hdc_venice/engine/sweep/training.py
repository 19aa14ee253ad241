"""The runs of a sweep that train and test HDC, with or without the Venice re-ranker.

The trained HDC model is Venice's host: the model whose masks it chooses among. Runs that differ
only in how Venice is fitted reuse one trained host.
"""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from hdc_venice.config.defaults import find_config_key
from hdc_venice.config.loading import flatten_config
from hdc_venice.config.validation import check_training_config
from hdc_venice.d2.config import load_config, load_config_and_keys
from hdc_venice.d2.meta_arch import get_hdc_class
from hdc_venice.data import load_dataset
from hdc_venice.engine import pipeline
from hdc_venice.engine.command import load_command_config
from hdc_venice.engine.launch import launch_job
from hdc_venice.engine.output_directory import VENICE_FILE
from hdc_venice.engine.sweep.runs import (
    HASH_LENGTH,
    RESULT_FILE,
    RowDirectories,
    Run,
    SplitResult,
    get_seed_directory,
    write_result,
)
from hdc_venice.engine.sweep.specification import Row, Settings, Sweep, to_overrides
from hdc_venice.engine.trainer import Trainer
from hdc_venice.metrics import Scorer
from hdc_venice.metrics.predictions import PREDICTIONS_FILE, score_predictions_file
from hdc_venice.metrics.summary import compute_ious
from hdc_venice.utils.distributed import Cluster
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import ORIGIN_FILE, read_json
from hdc_venice.utils.hashing import hash_file, hash_json
from hdc_venice.venice import Recipe

logger = logging.getLogger(__name__)

# The keys that the hash in a row's directory name omits. The seed names a subdirectory instead, and
# the other keys affect only where and how a run executes.
_UNHASHED_KEYS = (
    "SEED",
    "MODEL.VENICE.SEED",
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.HDC.CUDA_GRAPHS",
    "MODEL.HDC.TRAIN.RECOMPUTE",
    "MODEL.HDC.TRAIN.KEEP_CHECKPOINTS",
    "DATALOADER.NUM_WORKERS",
    "SOLVER.CHECKPOINT_PERIOD",
)
# The files that `_copy_host` skips: Venice's weights and fits, test results, and hidden files.
_NON_HOST_PATTERNS = (RESULT_FILE, VENICE_FILE, "fit_*", "inference*", ".*")
# Such files are replaced but never edited in place, so two runs can share them through hard links.
_IMMUTABLE_SUFFIXES = (".pth", ".safetensors")


def plan_training_runs(
    sweep: Sweep,
    root: Path,
    *,
    base_file: str | None = None,
    num_processes: int = 1,
    modules: Sequence[str] = (),
    trainer_class: type[Trainer] | None = None,
) -> dict[str, list[Run]]:
    """Validate every row's config, and return a run for each seed, by row name.

    Args:
        root: the directory of the runs.
        base_file: a config that replaces that of `sweep`. The rows keep their differences.
        modules: the user's modules, to import in each process.
    """
    directories = RowDirectories(root)
    runs_by_row: dict[str, list[Run]] = {}
    for name, row_cfg in _load_row_configs(sweep, base_file, num_processes).items():
        host_hash, run_hash = _hash_config(row_cfg)
        row_directory = directories.find_or_assign(name, f"{host_hash}-{run_hash}")
        runs_by_row[name] = []
        for seed in sweep.seeds:
            directory = get_seed_directory(row_directory, seed)
            cfg = row_cfg.clone()
            cfg.SEED = seed
            cfg.MODEL.VENICE.SEED = seed
            cfg.OUTPUT_DIR = str(directory)
            execute = functools.partial(
                _launch_run, cfg, host_hash, Cluster(num_processes), modules, trainer_class
            )
            runs_by_row[name].append(Run(directory, execute))
    return runs_by_row


def _load_row_configs(
    sweep: Sweep, base_file: str | None, num_processes: int
) -> dict[str, CfgNode]:
    sources = {}
    active_keys = {}
    for row in sweep.rows:
        with prefix_errors(row.name):
            config_file, settings = _choose_config_file(row, sweep.config_file, base_file)
            settings |= sweep.settings | row.settings
            sources[row.name] = (config_file, settings)
            active_keys[row.name] = _find_active_keys(config_file, settings)
    # A key for all rows may have no effect in some, such as the count loss's weight in a row
    # without the count head. Drop it from those rows, which would otherwise reject it.
    effective_keys = set().union(*active_keys.values())
    configs = {}
    for row in sweep.rows:
        config_file, settings = sources[row.name]
        ignored_keys = effective_keys - active_keys[row.name] - row.settings.keys()
        settings = {key: value for key, value in settings.items() if key not in ignored_keys}
        with prefix_errors(row.name):
            cfg = load_command_config(
                config_file, to_overrides(settings), eval_only=False, num_processes=num_processes
            )
            check_training_config(cfg)
            get_hdc_class(cfg.MODEL.META_ARCHITECTURE)
            Recipe.from_node(cfg.MODEL.VENICE)
            if not cfg.DATASETS.TEST:
                raise InputError("DATASETS.TEST is empty. Add --set DATASETS.TEST test.jsonl")
        configs[row.name] = cfg
    return configs


def _choose_config_file(
    row: Row, sweep_file: str | None, base_file: str | None
) -> tuple[str, Settings]:
    """Return the config file to load for `row`, and the settings to apply to it.

    The settings are empty unless `base_file` replaces the row's own file. They are then the values
    that the row's file sets and that differ from `sweep_file`.
    """
    config_file = base_file or row.config_file or sweep_file
    if not config_file:
        raise InputError("has no config. Give --config-file, or --cache to fit only Venice")
    if not (base_file and row.config_file):
        return config_file, {}
    row_cfg, explicit_keys = load_config_and_keys(row.config_file, ())
    sweep_values = dict(flatten_config(load_config(sweep_file))) if sweep_file else {}
    return config_file, {
        key: value
        for key, value in _find_differences(row_cfg, sweep_values).items()
        if key in explicit_keys
    }


def _find_differences(cfg: CfgNode, reference_values: Mapping[str, Any]) -> Settings:
    return {
        key: value
        for key, value in flatten_config(cfg)
        if key not in reference_values or value != reference_values[key]
    }


def _find_active_keys(config_file: str, settings: Settings) -> set[str]:
    """Return the keys of `settings` that no other setting of the config turns off."""
    cfg = load_config(config_file, to_overrides(settings))
    declarations = {name: find_config_key(name) for name in settings}
    return {name for name, key in declarations.items() if not key or key.active_when.is_met(cfg)}


def _hash_config(cfg: CfgNode) -> tuple[str, str]:
    """Return a hash of what determines the host, and one of what determines the run's result.

    Keys at their defaults are omitted, so that a release with a new key keeps the hashes.
    """
    differences = _find_differences(cfg, dict(flatten_config(load_config())))
    values = {
        key: _add_file_digests(value)
        for key, value in differences.items()
        if key not in _UNHASHED_KEYS
    }
    host_values = {key: values[key] for key in values if not key.startswith("MODEL.VENICE.")}
    venice_cfg = cfg.MODEL.VENICE
    holdout_fraction = venice_cfg.HOLDOUT if venice_cfg.ENABLED and not venice_cfg.DATASETS else 0
    return hash_json([host_values, holdout_fraction], HASH_LENGTH), hash_json(values, HASH_LENGTH)


def _add_file_digests(value: object) -> object:
    """Pair each path of a file in a config value with the digest of that file."""
    if isinstance(value, list | tuple):
        return [_add_file_digests(item) for item in value]
    if isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113
        return [value, hash_file(value).hex()]
    return value


def _launch_run(
    cfg: CfgNode,
    host_hash: str,
    cluster: Cluster,
    modules: Sequence[str],
    trainer_class: type[Trainer] | None,
) -> None:
    directory = Path(cfg.OUTPUT_DIR)
    result_paths = directory.parents[1].glob(f"*-{host_hash}-*/{directory.name}/{RESULT_FILE}")
    if not directory.exists() and (result_path := min(result_paths, default=None)):
        _copy_host(result_path.parent, directory)
    job = functools.partial(_train_and_write_result, cfg, trainer_class or Trainer)
    launch_job(job, cluster, torch.device(cfg.MODEL.DEVICE), modules)


def _copy_host(source: Path, destination: Path) -> None:
    """Start `destination` with the checkpoints and the cached candidates of a finished run."""
    logger.info(f"Reusing the trained host of {source}")
    destination.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=destination.parent) as staging_directory:
        staged_path = Path(staging_directory, destination.name)
        ignore = shutil.ignore_patterns(*_NON_HOST_PATTERNS)
        shutil.copytree(source, staged_path, ignore=ignore, copy_function=_link_or_copy)
        staged_path.rename(destination)


def _link_or_copy(source: str, destination: str) -> None:
    if source.endswith(_IMMUTABLE_SUFFIXES):
        with contextlib.suppress(OSError):  # Not every file system has hard links.
            os.link(source, destination)
            return
    shutil.copy2(source, destination)


def _train_and_write_result(cfg: CfgNode, trainer_class: type[Trainer]) -> None:
    metrics_by_dataset = pipeline.train(cfg, resume=True, trainer_class=trainer_class)
    if not comm.is_main_process():
        return
    result = {}
    for dataset in map(load_dataset, cfg.DATASETS.TEST):
        metrics = metrics_by_dataset[dataset.name]
        inference_directory = Path(cfg.OUTPUT_DIR, "inference", dataset.name)
        scorer = Scorer(dataset, metrics["protocol"])
        rows = score_predictions_file(scorer, inference_directory / PREDICTIONS_FILE)
        result[dataset.name] = SplitResult(
            metrics=metrics,
            ious=compute_ious(rows).tolist(),
            image_keys=[int(index) for index in dataset.image_indices],
            samples_hash=read_json(inference_directory / ORIGIN_FILE)["samples"] + scorer.protocol,
        )
    write_result(Path(cfg.OUTPUT_DIR), result)
