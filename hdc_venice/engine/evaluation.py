"""Evaluating a model on datasets."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from hdc_venice.d2.catalog import get_dataset_source
from hdc_venice.d2.evaluator import ReferringEvaluator
from hdc_venice.d2.meta_arch import HDC
from hdc_venice.d2.postprocessor import attach_postprocessor, get_postprocessor_hook
from hdc_venice.devices import choose_dtype, precision
from hdc_venice.engine.data.frozen_features import FrozenFeatures
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.sampler import get_rank_shard
from hdc_venice.engine.data.splits import DatasetSubset
from hdc_venice.engine.output_directory import (
    archive_previous_results,
    require_unique_result_directory,
)
from hdc_venice.hdc.checkpoint.weights_digest import hash_weights
from hdc_venice.metrics import Scorer
from hdc_venice.utils.files import ORIGIN_FILE, write_json
from hdc_venice.utils.progress import show_progress
from hdc_venice.venice.fitting.records import hash_samples
from hdc_venice.venice.reranking import Reranking

logger = logging.getLogger(__name__)

Results = dict[str, dict[str, Any]]  # The metrics by dataset name.


def evaluate_dataset(
    cfg: CfgNode,
    model: HDC,
    subset: DatasetSubset,
    result_directory: Path | None,
    features: FrozenFeatures | None = None,
    num_seen_images: int = 0,
) -> dict[str, Any]:
    """Evaluate `model` on all records of `subset.dataset`.

    Args:
        result_directory: where to write the metrics and predictions. None writes nothing.
        features: cached outputs of the frozen encoders, which are then not run.
        num_seen_images: the number of the dataset's images that the model trained on.

    Returns:
        The metrics in the main process, and an empty dictionary in the others.
    """
    test_cfg = cfg.MODEL.HDC.TEST
    dataset = subset.dataset
    num_selection_images = subset.count_matching_images(model.metadata.selection_pixels.numpy())
    evaluator = ReferringEvaluator(
        dataset, result_directory, test_cfg.PROTOCOL or None, num_seen_images, num_selection_images
    )
    evaluator.reset()
    # Shard whole batches, so that their composition does not depend on the number of processes.
    index_batches = get_rank_shard(list(itertools.batched(range(len(dataset)), test_cfg.BATCH)))
    batches = BatchDataset(cfg, SelectedRecords([subset]), features=features).load(index_batches)
    progress_bar = show_progress(
        batches, f"Testing {dataset.name}", total=len(index_batches), disable=comm.get_rank() > 0
    )
    with contextlib.closing(batches), inference_context(model), torch.no_grad():
        for batch in progress_bar:
            with precision(model.device, choose_dtype(test_cfg.DTYPE, model.device)):
                results = model(batch, instances=False)
            evaluator.process(batch, results)
    evaluator.evaluate()
    return evaluator.metrics


def require_unique_result_directories(cfg: CfgNode, subsets: Sequence[DatasetSubset]) -> None:
    for name, subset in zip(cfg.DATASETS.TEST, subsets, strict=True):
        result_directory = _get_result_directory(cfg, subset)
        require_unique_result_directory(result_directory, get_dataset_source(name))


def evaluate_test_sets(
    cfg: CfgNode, model: HDC, subsets: Sequence[DatasetSubset], weights_path: str, venice_path: str
) -> Results:
    """Evaluate `model` on `DATASETS.TEST`, and write the results under `OUTPUT_DIR/inference`.

    Args:
        subsets: the loaded `DATASETS.TEST`.
        weights_path: the file or model name that has the weights of `model`.
        venice_path: the weights of the Venice mask re-ranker to attach to `model`, or "" for none.
    """
    weights_digest = hash_weights(weights_path, venice_path)
    seen_keys = model.metadata.trained_keys
    if venice_path:
        # A post-processor's factory takes only a config, so pass `venice_path` in a copy of `cfg`.
        postprocessor_cfg = cfg.clone()
        postprocessor_cfg.defrost()
        postprocessor_cfg.MODEL.VENICE.WEIGHTS = venice_path
        attachment = get_postprocessor_hook(attach_postprocessor(model, postprocessor_cfg))
        if attachment and isinstance(attachment.postprocess, Reranking):
            seen_keys = np.union1d(seen_keys, attachment.postprocess.model.seen_images)
    model.prepare_for_inference(choose_dtype(cfg.MODEL.HDC.TEST.DTYPE, model.device))

    results = {}
    for name, subset in zip(cfg.DATASETS.TEST, subsets, strict=True):
        dataset = subset.dataset
        result_directory = _get_result_directory(cfg, subset)
        # What determines the results. It is saved beside them, to detect a different test later.
        origin = {
            "dataset": _make_absolute_if_file(get_dataset_source(name)),
            "weights": _make_absolute_if_file(weights_path),
            "venice": _make_absolute_if_file(venice_path),
            "weights_digest": weights_digest,
            "samples": hash_samples(dataset, subset.image_keys),
        }
        if comm.is_main_process():
            protocol = Scorer(dataset, cfg.MODEL.HDC.TEST.PROTOCOL or None).protocol
            archive_previous_results(result_directory, origin, protocol)
        comm.synchronize()
        logger.info(f"Testing {weights_path} on {dataset.name}")
        num_seen_images = subset.count_matching_images(seen_keys)
        results[dataset.name] = evaluate_dataset(
            cfg, model, subset, result_directory, num_seen_images=num_seen_images
        )
        if comm.is_main_process():
            write_json(result_directory / ORIGIN_FILE, origin)
    return results


def _get_result_directory(cfg: CfgNode, subset: DatasetSubset) -> Path:
    return Path(cfg.OUTPUT_DIR, "inference", subset.dataset.name)


def _make_absolute_if_file(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).is_file() else name
