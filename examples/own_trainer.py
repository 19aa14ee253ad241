"""HDC over detectron2's ResNet, in a stock `DefaultTrainer`.

python examples/own_trainer.py train.jsonl test.jsonl [KEY VALUE ...]
"""

import sys

import hdc_venice.d2  # noqa: F401  # With torch 2.16 and later, this must precede detectron2.

# isort: split
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.engine import DefaultTrainer

from hdc_venice import add_hdc_venice_config
from hdc_venice.d2 import (
    ReferringEvaluator,
    ReferringMapper,
    build_optimizer,
    register_dataset,
    save_model,
)
from hdc_venice.devices import choose_device


class Trainer(DefaultTrainer):
    build_optimizer = staticmethod(build_optimizer)

    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg, mapper=ReferringMapper(cfg))

    @classmethod
    def build_test_loader(cls, cfg, name):
        return build_detection_test_loader(cfg, name, mapper=ReferringMapper(cfg, is_train=False))

    @classmethod
    def build_evaluator(cls, cfg, name):
        return ReferringEvaluator(name, f"{cfg.OUTPUT_DIR}/inference/{name}")


def main(train_path, test_path, *overrides):
    register_dataset("my_train", train_path)
    register_dataset("my_test", test_path)
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.MODEL.META_ARCHITECTURE = "HDC"
    cfg.MODEL.DEVICE = str(choose_device())
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res2", "res3", "res4", "res5"]
    cfg.MODEL.WEIGHTS = "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
    cfg.DATASETS.TRAIN = ("my_train",)
    cfg.DATASETS.TEST = ("my_test",)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # It would drop every no-target sample.
    cfg.SOLVER.BASE_LR = 5e-5
    cfg.merge_from_list(list(overrides))
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    save_model(trainer.model, f"{cfg.OUTPUT_DIR}/hdc.pth")  # The file that `Predictor` reads.


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
