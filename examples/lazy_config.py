"""HDC over a ResNet-18: the `model` and `dataloader` of a LazyConfig.

Add your own `optimizer`, `lr_multiplier` and `train`.
"""

import hdc_venice.d2  # noqa: F401  # With torch 2.16 and later, this must precede detectron2.

# isort: split
from detectron2.config import LazyCall as L
from detectron2.data import (
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from omegaconf import OmegaConf

from hdc_venice.d2 import HDC, ReferringEvaluator, ReferringMapper, load_config

# Config keys describe the backbone, so that the file that `save_model` writes can rebuild it.
RESNET_18 = [
    "MODEL.BACKBONE.NAME", "build_resnet_backbone",
    "MODEL.BACKBONE.FREEZE_AT", 0,
    "MODEL.RESNETS.DEPTH", 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS", 64,
    "MODEL.RESNETS.NORM", "BN",
    "MODEL.RESNETS.OUT_FEATURES", "['res2', 'res3', 'res4', 'res5']",
]  # fmt: skip

model = L(HDC)(
    cfg=L(load_config)(
        file="base.yaml",
        overrides=["DATASETS.TRAIN", "${dataloader.train.dataset.names}", *RESNET_18],
    ),
)

dataloader = OmegaConf.create()
# With `filter_empty`, detectron2 would drop every sample that has no target.
dataloader.train = L(build_detection_train_loader)(
    dataset=L(get_detection_dataset_dicts)(names="hdc_grefcoco_train", filter_empty=False),
    mapper=L(ReferringMapper)(image_size=480),
    total_batch_size=48,
)
dataloader.test = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="hdc_grefcoco_val", filter_empty=False),
    mapper=L(ReferringMapper)(image_size="${...train.mapper.image_size}", is_train=False),
)
dataloader.evaluator = L(ReferringEvaluator)(dataset="${..test.dataset.names}")
