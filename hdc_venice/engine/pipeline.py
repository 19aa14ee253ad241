"""The commands `train`, `test` and `venice cache`, as each process runs them.

Venice is the optional re-ranker that chooses among a trained model's candidate masks.
"""

import logging
from pathlib import Path

import torch
from detectron2.config import CfgNode

from hdc_venice.config.validation import check_training_config
from hdc_venice.d2 import HDC, load_model
from hdc_venice.d2.meta_arch import TunedOpenHDC
from hdc_venice.engine.data.splits import (
    add_training_images,
    assign_groups,
    check_expressions,
    find_related_pixels,
    load_test_datasets,
    load_validated_datasets,
)
from hdc_venice.engine.evaluation import (
    Results,
    evaluate_test_sets,
    require_unique_result_directories,
)
from hdc_venice.engine.output_directory import (
    MODEL_FILE,
    VENICE_FILE,
    lock_output_directory,
    require_no_run,
)
from hdc_venice.engine.setup import build_training_setup
from hdc_venice.engine.trainer import Trainer
from hdc_venice.engine.venice_training import CandidateCacheJob, fit_venice, select_unseen_records
from hdc_venice.hdc.checkpoint.tuned_open_model import restore_open_vocabulary
from hdc_venice.utils.allocator import release_freed_memory
from hdc_venice.utils.errors import InputError
from hdc_venice.venice import Recipe

logger = logging.getLogger(__name__)

_TEST_METHODS = {"build_evaluator", "build_test_loader", "test"}


def train(cfg: CfgNode, resume: bool = False, trainer_class: type[Trainer] = Trainer) -> Results:
    """Train HDC, fit Venice if it is enabled, and test. Return the metrics by dataset name."""
    # Validate the config before the output directory is created.
    check_training_config(cfg)
    recipe = Recipe.from_node(cfg.MODEL.VENICE)
    output_directory = Path(cfg.OUTPUT_DIR)
    if not resume:
        require_no_run(output_directory)
    with lock_output_directory(output_directory):
        setup = build_training_setup(cfg)
        splits = setup.splits
        require_unique_result_directories(cfg, splits.test)
        trainer = trainer_class(cfg, setup)
        del setup  # Release the memory-mapped weight files.
        model = trainer.model
        unseen_subsets = select_unseen_records(splits, model)
        trainer.resume_or_load(resume)
        trainer.train()
        del trainer  # Free the optimizer state, which is twice the size of the model.
        release_freed_memory()
        model = restore_open_vocabulary(model, TunedOpenHDC)

        venice_path = ""
        if cfg.MODEL.VENICE.ENABLED:
            fit_venice(cfg, model, unseen_subsets, recipe)
            venice_path = str(output_directory / VENICE_FILE)
        weights_path = str(output_directory / MODEL_FILE)
        results = evaluate_test_sets(cfg, model, splits.test, weights_path, venice_path)
        _run_overridden_test(trainer_class, cfg, model)
        return results


def test(cfg: CfgNode, trainer_class: type[Trainer] = Trainer) -> Results:
    """Test `MODEL.WEIGHTS`, with `MODEL.VENICE.WEIGHTS` if set. Return the metrics by dataset."""
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty. Name a benchmark's split or a .jsonl file")
    model = load_model(cfg.MODEL.WEIGHTS, cfg).to(cfg.MODEL.DEVICE)
    subsets = load_test_datasets(cfg)
    with lock_output_directory(Path(cfg.OUTPUT_DIR)):
        require_unique_result_directories(cfg, subsets)
        check_expressions(model, subsets)
        results = evaluate_test_sets(
            cfg, model, subsets, cfg.MODEL.WEIGHTS, cfg.MODEL.VENICE.WEIGHTS
        )
        _run_overridden_test(trainer_class, cfg, model)
        return results


def _run_overridden_test(trainer_class: type[Trainer], cfg: CfgNode, model: HDC) -> None:
    """Run detectron2's `test` too, if a subclass overrides it, its evaluator or its loader."""
    subclasses = trainer_class.__mro__[: trainer_class.__mro__.index(Trainer)]
    if any(vars(subclass).keys() & _TEST_METHODS for subclass in subclasses):
        trainer_class.test(cfg, model)


def cache_candidates(
    weights: str, dataset_name: str, cache_directory: Path, batch_size: int, device: torch.device
) -> None:
    """Cache a model's candidates on those images of a dataset that it never trained on."""
    model = load_model(weights).to(device)
    subsets = load_validated_datasets([dataset_name])
    check_expressions(model, subsets)
    (subsets,) = assign_groups(subsets)
    metadata = add_training_images(model.metadata, subsets, [])
    trained_pixels = find_related_pixels(subsets, metadata.trained_keys)
    (full_subset,) = subsets
    unseen_subset = full_subset.exclude_images(trained_pixels)
    if not unseen_subset.is_selected.any():
        raise InputError(
            f"{weights} trained on every image of {dataset_name}. It hardly fails on those, so "
            "Venice could learn nothing. Give it other images"
        )
    if num_skipped := full_subset.count_matching_images(trained_pixels):
        logger.info(f"Leaving out the {num_skipped} images that the model trained on.")
    CandidateCacheJob(model.cfg, model, [unseen_subset], batch_size).run(cache_directory)
