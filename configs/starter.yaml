# The starter: small heads on frozen encoders, which train on a CPU. docs/starter.md describes it.
_BASE_: base.yaml
MODEL:
  BACKBONE:
    NAME: build_hdc_transformers_backbone
  HDC:
    IMAGE_SIZE: 384
    WIDTH: 128
    HEADS: 4
    MAP_HEADS: 2
    PIXEL_LAYERS: 1
    FUSION: False
    DETAIL_WIDTH: 24
    OBJECTS: 20
    EXISTENCE: query
    CUDA_GRAPHS: False  # This network's training step has never been recorded on a GPU.
    TEXT:
      ENCODER: sentence-transformers/all-MiniLM-L6-v2
      HIDDEN_STATES: [0, 6]
      FROZEN: True
    VISION:
      ENCODER: facebook/dinov2-small
      HIDDEN_STATES: [8, 12]
      FROZEN: True
    LOSS:
      DICE: 1.0
      COUNT: 10.0
    TRAIN:
      EPOCHS: 7.5
      OPTIMIZER: muon
      SENTENCES_PER_IMAGE: 10
      NEGATIVES: 0.15
      PAIRS: 0.25
      DROPOUT: [0.0, 0.1, 0.0]
INPUT:
  RANDOM_FLIP: horizontal
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 80
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.1
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS:
    CLIP_VALUE: 5.0
  AMP:
    ENABLED: False
SEED: 0
OUTPUT_DIR: output/starter
