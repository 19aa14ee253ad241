"""Train a tiny Mask R-CNN to segment the leftmost shape, and fit Venice behind it.

    python examples/mask_rcnn.py output/mask_rcnn

Mask R-CNN scores each region on its own, so it also detects shapes that are not the leftmost.
Venice, a re-ranker, compares the detections of its host model and selects the ones to keep. The
detector, Venice and the test each use their own generated scenes.
"""

import argparse
import contextlib
import io
import json
import logging
from pathlib import Path

import hdc_venice.d2  # noqa: F401  # With torch 2.16 and later, this must precede detectron2.

# isort: split
import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode, PolygonMasks, polygons_to_bitmask
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from hdc_venice import add_hdc_venice_config, attach_postprocessor
from hdc_venice.d2 import Tap
from hdc_venice.data.conversion.synthetic import generate_scene
from hdc_venice.devices import choose_device
from hdc_venice.venice import Cache, Recipe, fit, label
from hdc_venice.weights import fingerprint

# Confidence intervals come from recomputing AP without each of this many groups of test images.
JACKKNIFE_GROUPS = 10
T_QUANTILE = 2.262  # Of Student's t at 97.5%, with JACKKNIFE_GROUPS - 1 degrees of freedom.
TINY_MASK_RCNN = [
    "MODEL.MASK_ON", True,
    "MODEL.PIXEL_STD", [57.375, 57.12, 58.395],
    "MODEL.BACKBONE.FREEZE_AT", 0,
    "MODEL.RESNETS.NORM", "BN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS", 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP", 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS", 16,
    "MODEL.RESNETS.STRIDE_IN_1X1", False,
    "MODEL.RESNETS.OUT_FEATURES", ["res3"],
    "MODEL.ANCHOR_GENERATOR.SIZES", [[24, 44]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [[1.0]],
    "MODEL.RPN.IN_FEATURES", ["res3"],
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE", 32,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN", 100,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN", 30,
    "MODEL.RPN.PRE_NMS_TOPK_TEST", 100,
    "MODEL.RPN.POST_NMS_TOPK_TEST", 30,
    "MODEL.ROI_HEADS.NAME", "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES", ["res3"],
    "MODEL.ROI_HEADS.NUM_CLASSES", 1,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 16,
    "MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.3,
    "MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC", 1,
    "MODEL.ROI_BOX_HEAD.FC_DIM", 64,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 5,
    "MODEL.ROI_MASK_HEAD.NUM_CONV", 1,
    "MODEL.ROI_MASK_HEAD.CONV_DIM", 16,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION", 7,
    "INPUT.MIN_SIZE_TRAIN", (0,),  # No resizing.
    "INPUT.MIN_SIZE_TEST", 0,
    "INPUT.RANDOM_FLIP", "none",  # A flip would change which shape is the leftmost.
    "DATALOADER.NUM_WORKERS", 0,
    "SOLVER.IMS_PER_BATCH", 4,
    "SOLVER.BASE_LR", 0.02,
    "SOLVER.WARMUP_ITERS", 20,
    "SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR",
]  # fmt: skip

# Which detections of a result each method keeps. `host_instances` are Mask R-CNN's own, and the
# tuned rule is the best simple selection rule, as a baseline. To use Venice, read only `instances`.
METHODS = {
    "Mask R-CNN": lambda result: result["host_instances"],
    "Top detection": lambda result: result["host_instances"][:1],
    "Tuned rule": lambda result: result["host_instances"][
        result["venice"]["objects"][result["venice"]["rule"]]
    ],
    "Venice": lambda result: result["instances"],
}


def register_scenes(name, directory, num_scenes, seed):
    """Write scenes, and register them with only their leftmost shape annotated."""
    directory.mkdir(parents=True, exist_ok=True)
    entries = []
    for index in range(num_scenes):
        scene = generate_scene(f"{name} {seed} {index}")
        image_path = directory / f"{index}.png"
        scene.image.save(image_path)
        polygon = min(scene.polygons, key=lambda coordinates: min(coordinates[::2]))
        annotation = {
            "segmentation": [polygon],
            "bbox": PolygonMasks([[polygon]]).get_bounding_boxes().tensor[0].tolist(),
            "bbox_mode": BoxMode.XYXY_ABS,
            "category_id": 0,
        }
        entries.append(
            {
                "file_name": str(image_path),
                "image_id": index,
                "height": scene.image.height,
                "width": scene.image.width,
                "annotations": [annotation],
            }
        )
    DatasetCatalog.register(name, lambda: entries)
    MetadataCatalog.get(name).thing_classes = ["leftmost shape"]


def train_detector(cfg):
    trainer = DefaultTrainer(cfg)
    trainer.train()
    return trainer.model.eval()


def fit_venice(cfg, model, dataset_name):
    """Record the model's candidates on a dataset, label them with their IoUs, and fit Venice."""
    entries = DatasetCatalog.get(dataset_name)
    samples = []
    with Tap(model, cfg) as tap, torch.no_grad():
        for inputs in build_detection_test_loader(cfg, dataset_name):
            model(inputs)
            image_ids = [sample["image_id"] for sample in inputs]
            gt_masks = [draw_gt_mask(entries[image_id]) for image_id in image_ids]
            samples.append(label(tap.take(), gt_masks, image_ids))
    return fit(Cache(samples, fingerprint(model)), Recipe.from_node(cfg.MODEL.VENICE))


def draw_gt_mask(entry):
    (annotation,) = entry["annotations"]
    return polygons_to_bitmask(annotation["segmentation"], entry["height"], entry["width"])


def evaluate_methods(cfg, model, dataset_name):
    """Return each method's mask AP on all images, and then without each jackknife group."""
    json_path = f"{cfg.OUTPUT_DIR}/{dataset_name}.json"
    convert_to_coco_json(dataset_name, json_path, allow_cached=False)
    MetadataCatalog.get(dataset_name).json_file = json_path
    evaluators = {name: COCOEvaluator(dataset_name, tasks=["segm"]) for name in METHODS}
    for evaluator in evaluators.values():
        evaluator.reset()
    loader = build_detection_test_loader(cfg, dataset_name)
    with torch.no_grad():
        for inputs in loader:
            results = model(inputs)
            for name, select in METHODS.items():
                evaluators[name].process(inputs, [{"instances": select(x)} for x in results])
    image_ids = np.arange(len(loader))
    subsets = [image_ids[image_ids % JACKKNIFE_GROUPS != x] for x in range(JACKKNIFE_GROUPS)]
    return {
        name: np.array([evaluator.evaluate(ids)["segm"]["AP"] for ids in [image_ids, *subsets]])
        for name, evaluator in evaluators.items()
    }


def summarize_scores(scores, venice_scores):
    """Return a method's AP, and Venice's gain over it with a paired 95% interval."""
    gain, *jackknife_gains = venice_scores - scores
    margin = T_QUANTILE * np.sqrt((JACKKNIFE_GROUPS - 1) * np.var(jackknife_gains))
    return {"AP": scores[0], "gain": gain, "low": gain - margin, "high": gain + margin}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the directory to write to")
    parser.add_argument("--steps", type=int, default=1500, help="the detector's training steps")
    parser.add_argument("--scenes", type=int, default=1000, help="scenes for each of the two fits")
    parser.add_argument("--test-scenes", type=int, default=500, help="scenes for the test")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the scenes and weights")
    args = parser.parse_args()
    setup_logger()
    logging.getLogger("detectron2.evaluation").setLevel(logging.WARNING)
    seed_all_rng(args.seed)
    scene_counts = {"train": args.scenes, "held_out": args.scenes, "test": args.test_scenes}
    for split, num_scenes in scene_counts.items():
        register_scenes(f"scenes_{split}", args.output / split, num_scenes, args.seed)

    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.merge_from_list(TINY_MASK_RCNN)
    cfg.MODEL.DEVICE = str(choose_device())
    cfg.DATASETS.TRAIN = ("scenes_train",)
    cfg.SOLVER.MAX_ITER = args.steps
    cfg.OUTPUT_DIR = str(args.output)
    model = train_detector(cfg)

    cfg.MODEL.VENICE.ADAPTER = "instances"
    cfg.MODEL.VENICE.DETECTIONS = 4
    cfg.MODEL.VENICE.WEIGHTS = str(args.output / "venice_final.pth")
    venice = fit_venice(cfg, model, "scenes_held_out")
    venice.save(cfg.MODEL.VENICE.WEIGHTS)
    attach_postprocessor(model, cfg)

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints every evaluation.
        scores = evaluate_methods(cfg, model, "scenes_test")
    metrics = {name: summarize_scores(scores[name], scores["Venice"]) for name in METHODS}
    (args.output / "results.json").write_text(json.dumps(metrics, indent=2))
    print(f"{venice.summary}\n{'':14}Mask AP   Venice's gain (95% interval)")
    for name, row in metrics.items():
        gain = "{gain:+.1f} ({low:+.1f} to {high:+.1f})".format(**row)
        print(f"{name:14}{row['AP']:7.1f}   {'' if name == 'Venice' else gain}")


if __name__ == "__main__":
    main()
