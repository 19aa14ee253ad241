# Fine-tune the starter on your own images. It needs DATASETS.TRAIN, DATASETS.TEST and OUTPUT_DIR.
_BASE_: starter.yaml
MODEL:
  WEIGHTS: starter
  HDC:
    OBJECTS: 32
    TRAIN:
      EPOCHS: 20.0
      VALIDATION: 0.1
      PATIENCE: 8
      NEGATIVES: 0.0 # `from-coco` already writes no-target expressions.
SOLVER:
  IMS_PER_BATCH: 40
  BASE_LR: 0.002
  WARMUP_ITERS: 20
  CHECKPOINT_PERIOD: 200
OUTPUT_DIR: output/finetune
