"""A streaming evaluator: it keeps a few counts per sample, and writes each mask to a file.

A row is one sample's record of those counts, as `Scorer` returns it. An output has the key `venice`
if the Venice re-ranker selected its mask from several candidates.
"""

import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch import Tensor

from hdc_venice.d2.catalog import SampleIndexLookup
from hdc_venice.data import Dataset, load_dataset, masks
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.metrics.predictions import format_prediction_line, open_merged_predictions
from hdc_venice.metrics.scorer import join_rows
from hdc_venice.metrics.summary import compute_ious
from hdc_venice.prediction import logits_to_mask, require_no_nan
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, write_json

# Rows are kept for the final prediction and, with Venice, for the candidate that each baseline
# selects: the model itself ("default"), a tuned heuristic ("rule"), or the highest IoU ("oracle").
_FINAL = "final"
_VENICE_BASELINES = ("default", "rule", "oracle")


class ReferringEvaluator(DatasetEvaluator):
    """Scores outputs that have `logits` and `no_target`, and optionally `counts` and `venice`.

    `evaluate` returns the scalars that detectron2 logs. Afterwards, `metrics` holds all metrics.

    Args:
        dataset: a dataset or its name.
        folder: the directory to write `metrics.json` and `predictions.jsonl` to, if any.
        protocol: compare masks as the benchmark's "official" evaluator does, or at the image's
            "original" size. By default, official for benchmarks and original for other data.
        seen_images: how many of the dataset's images the model was trained on.
        selection_images: how many of them were used to select its checkpoint. The metrics include
            both counts, unless they are 0.
    """

    def __init__(
        self,
        dataset: Dataset | str,
        folder: StrPath | None = None,
        protocol: str | None = None,
        seen_images: int = 0,
        selection_images: int = 0,
    ) -> None:
        self.dataset = load_dataset(dataset) if isinstance(dataset, str) else dataset
        self.scorer = Scorer(self.dataset, protocol)
        self.output_directory = None if folder is None else Path(folder)
        self.seen_images = seen_images
        self.selection_images = selection_images
        self.metrics: dict[str, Any] = {}
        self._packed_rows: dict[str, bytearray] = defaultdict(bytearray)
        self._index_lookup: SampleIndexLookup | None = None

    def reset(self) -> None:
        self._packed_rows.clear()
        self._index_lookup = None
        if self.output_directory:
            self.output_directory.mkdir(parents=True, exist_ok=True)
            _get_rank_path(self.output_directory, comm.get_rank()).write_bytes(b"")

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        lines = [
            self._process_sample(self._get_sample_index(sample), output)
            for sample, output in zip(inputs, outputs, strict=True)
        ]
        if self.output_directory:
            with _get_rank_path(self.output_directory, comm.get_rank()).open("ab") as file:
                file.writelines(lines)

    def evaluate(self) -> dict[str, dict[str, float]]:
        comm.synchronize()  # The barrier has a longer timeout for a slow rank than the gather.
        shards = comm.gather(dict(self._packed_rows))
        if not comm.is_main_process():
            return {}
        names = {name for shard in shards for name in shard} | {_FINAL}
        rows = {name: join_rows(shard.get(name, b"") for shard in shards) for name in names}
        if not np.array_equal(rows[_FINAL]["index"], np.arange(len(self.dataset))):
            raise InputError(
                f"{self.dataset.name}: not every sample was predicted exactly once. The test "
                "loader must yield each sample once"
            )
        self.metrics = self.scorer.compute_metrics(rows[_FINAL])
        if "default" in rows:
            self.metrics["venice"] = self._compute_venice_metrics(rows)
        if self.seen_images:
            self.metrics["seen_images"] = self.seen_images
        if self.selection_images:
            self.metrics["selection_images"] = self.selection_images
        if self.output_directory:
            _concatenate_rank_files(self.output_directory, world_size=len(shards))
            write_json(self.output_directory / "metrics.json", self.metrics)
        return {"referring": select_scalar_metrics(self.metrics)}

    def _get_sample_index(self, sample: dict[str, Any]) -> int:
        if "index" in sample:
            return sample["index"]
        if self._index_lookup is None:
            self._index_lookup = SampleIndexLookup(self.dataset)
        return self._index_lookup.pop_index(sample)

    def _process_sample(self, index: int, output: dict[str, Any]) -> bytes:
        """Store the rows of the sample at `index`, and return its line of the predictions file."""
        record = self.dataset[index]
        selection = output.get("venice")
        with prefix_errors(record.source_location):
            require_no_nan(output)
            size = self.scorer.get_comparison_size(record)
            counts = self._get_comparable_counts(output)

            def encode_prediction(logits: Tensor, no_target: bool) -> RlePrediction:
                mask = masks.encode(logits_to_mask(logits, size))
                return RlePrediction(mask, bool(no_target), counts)

            prediction = encode_prediction(output["logits"], output["no_target"])
            candidates = []
            if selection:
                pairs = zip(selection["logits"].cpu(), selection["no_target"], strict=True)
                candidates = [encode_prediction(logits, no_target) for logits, no_target in pairs]
            rows = self.scorer.compare_predictions(index, record, prediction, *candidates)
        self._packed_rows[_FINAL] += rows[0].tobytes()
        if not selection:
            return format_prediction_line(record, prediction)

        candidate_rows = rows[1:]
        baseline_choices = {
            "default": selection["default"],
            "rule": selection["rule"],
            "oracle": np.where(selection["valid"], compute_ious(candidate_rows), -1).argmax(),
        }
        for name, choice in baseline_choices.items():
            self._packed_rows[name] += candidate_rows[choice].tobytes()
        without_venice = None
        if selection["choice"] != selection["default"]:
            without_venice = candidates[selection["default"]]
        return format_prediction_line(record, prediction, without_venice)

    def _get_comparable_counts(self, output: dict[str, Any]) -> dict[str, float] | None:
        """Return the predicted counts, or None unless they cover the dataset's categories."""
        counts = output.get("counts")
        return counts if counts and counts.keys() >= set(self.dataset.categories) else None

    def _compute_venice_metrics(self, rows: dict[str, np.ndarray]) -> dict[str, Any]:
        metrics: dict[str, Any] = {
            name: self.scorer.compute_metrics(rows[name]) for name in _VENICE_BASELINES
        }
        for key, baseline in (("gain", "default"), ("gain_over_rule", "rule")):
            iou_gains = compute_ious(rows[_FINAL]) - compute_ious(rows[baseline])
            gain = bootstrap_mean(iou_gains, self.dataset.image_indices)
            metrics[key] = gain.mean
            metrics[f"{key}_interval"] = [gain.low, gain.high]
        return metrics


def select_scalar_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, float)}


def _get_rank_path(directory: Path, rank: int) -> Path:
    return directory / f".predictions.{rank}.part"


def _concatenate_rank_files(directory: Path, world_size: int) -> None:
    rank_paths = [_get_rank_path(directory, rank) for rank in range(world_size)]
    with open_merged_predictions(directory, rank_paths) as merged_file:
        for path in rank_paths:
            with path.open("rb") as rank_file:
                shutil.copyfileobj(rank_file, merged_file)
