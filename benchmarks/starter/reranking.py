"""What Venice and SAM add to the starter, with paired intervals over images."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks.starter.scores import TEST_DATASETS
from hdc_venice import Predictor
from hdc_venice.data import Record, load_dataset, masks
from hdc_venice.data.images import read_image
from hdc_venice.devices import precision
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.utils.progress import show_progress
from hdc_venice.venice import Candidates
from hdc_venice.venice.baselines import ScalarFeatures
from hdc_venice.venice.candidates import compute_mask_ious, gather_candidates
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.outlining import SAM_MASK_SIZE, Outliner, SamPrompt, find_peak_point
from tools.fit_starter_venice import choose_sam_dtype

# For each model, the selection methods that Venice is compared with.
CONTROL_METHODS = {"starter": ("alone", "rule"), "starter-sam": ("alone", "rule", "click")}


def _refine_with_one_click(
    outliner: Outliner, image: Image.Image, candidates: Candidates
) -> Candidates:
    """The simple baseline: prompt SAM at the default mask's peak, and take its closest mask."""
    logits, no_target = candidates.gather_selected(candidates.default)
    host_logits = F.interpolate(logits[:, None], SAM_MASK_SIZE, mode="bilinear")[:, 0]
    prompts = [SamPrompt(find_peak_point(sample_logits)) for sample_logits in host_logits]
    sam_logits = outliner.predict_masks(image, prompts).logits
    closest_indices = compute_mask_ious(host_logits[:, None], sam_logits).argmax(1)
    refined_logits = gather_candidates(sam_logits, closest_indices)
    return Candidates(
        refined_logits[:, None], candidates.scores[:, :1], no_target=no_target[:, None]
    )


@torch.no_grad()
def _evaluate_image(
    predictors: dict[str, Predictor], records: list[Record]
) -> dict[tuple[str, str], Tensor]:
    """Return the (B) IoUs of B records about one image, for each model and selection method."""
    image = read_image(records[0].image)
    expressions = [record.expression for record in records]
    image_size = (image.height, image.width)
    gt_masks = [masks.decode(masks.draw(record.targets, image_size)) for record in records]
    gt_no_target = torch.tensor([not record.targets for record in records])

    def compute_ious(candidates: Candidates) -> Tensor:
        device_masks = (torch.tensor(mask, device=candidates.logits.device) for mask in gt_masks)
        return candidates.compute_ious(device_masks, gt_no_target)

    results = {}
    candidates_by_model = {}
    for model_name, predictor in predictors.items():
        candidates = predictor.build_candidates([(image, expressions)])
        candidates_by_model[model_name] = candidates
        ious = compute_ious(candidates)
        venice = predictor.reranking.model.to(predictor.device)
        scalars = ScalarFeatures.from_features(compute_features(candidates))
        choices = {
            "alone": candidates.default,
            "rule": venice.rule.select_candidates(scalars),
            "Venice": venice(candidates).choice,
            "best": ious.argmax(1),
        }
        for method, choice in choices.items():
            results[model_name, method] = gather_candidates(ious, choice)
    sam_predictor = predictors["starter-sam"]
    with precision(sam_predictor.device, sam_predictor.dtype):
        refined = _refine_with_one_click(
            sam_predictor.outliner, image, candidates_by_model["starter"]
        )
    results["starter-sam", "click"] = compute_ious(refined)[:, 0]
    return results


def generate_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    predictors = {
        "starter": Predictor("starter", venice="starter"),
        "starter-sam": Predictor("starter-sam", venice="starter-sam", dtype=choose_sam_dtype()),
    }
    # Group the records of all datasets by image, so that SAM encodes each image once.
    entries_by_image = defaultdict(list)
    for dataset_name in TEST_DATASETS:
        for record in load_dataset(data_directory / f"{dataset_name}.jsonl"):
            entries_by_image[record.image].append((dataset_name, record))
    image_results = []
    ordered_entries = []
    for entries in show_progress(entries_by_image.values(), "Testing"):
        image_results.append(_evaluate_image(predictors, [record for _, record in entries]))
        ordered_entries += entries
    dataset_names = np.array([dataset_name for dataset_name, _ in ordered_entries])
    image_paths = np.array([record.image for _, record in ordered_entries])
    all_ious = {
        key: torch.cat([result[key] for result in image_results]).cpu().numpy()
        for key in image_results[0]
    }

    for model_name, controls in CONTROL_METHODS.items():
        methods = (*controls, "Venice", "best")
        for dataset_name in TEST_DATASETS:
            subset = dataset_names == dataset_name
            ious = {method: all_ious[model_name, method][subset] for method in methods}
            row: dict[str, object] = {"model": model_name, "file": dataset_name}
            for method in methods:
                row[method] = f"{100 * ious[method].mean():.1f}"
            for method in controls:
                differences = ious["Venice"] - ious[method]
                row[f"Venice over {method}"] = bootstrap_mean(differences, image_paths[subset])
            yield row
