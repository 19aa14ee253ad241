# A small HDC that trains from scratch in minutes on a CPU. Give it any .jsonl in DATASETS.TRAIN.
_BASE_: base.yaml
MODEL:
  HDC:
    IMAGE_SIZE: 64
    WIDTH: 48
    HEADS: 3
    MAP_HEADS: 3
    PIXEL_LAYERS: 1
    TEXT:
      ENCODER: google/bert_uncased_L-2_H-128_A-2
    SWIN:
      WEIGHTS: ""
      WIDTH: 24
      DEPTHS: [1, 1, 1, 1]
      HEADS: [1, 2, 4, 8]
      WINDOW: 4
      COORDINATES: True
    LOSS:
      COUNT: 1.0
    TRAIN:
      DROPOUT: [0.0, 0.0, 0.0]
      DROP_PATH: 0.0
      TEXT_DROPOUT: 0.0
      TEXT_RATE: 0.15
      # BERT embeds words such as "red" and "blue" almost identically, so they need a high rate.
      WORD_RATE: 7.0
      RUN_LENGTH: 4
    TEST:
      BATCH: 64
  VENICE:
    HOLDOUT: 0.2
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.0015
  MAX_ITER: 2200
  WARMUP_ITERS: 100
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS:
    CLIP_VALUE: 1.0
  AMP:
    ENABLED: False
SEED: 0
OUTPUT_DIR: output/demo
