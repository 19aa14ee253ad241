# The HDC paper's model and training on Swin-T, without truncation. It names no dataset.
# hdc_venice/config/defaults.py explains the keys under MODEL.HDC and MODEL.VENICE.
VERSION: 2
MODEL:
  META_ARCHITECTURE: HDC
  BACKBONE:
    NAME: build_hdc_swin_backbone
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  HDC:
    SWIN:
      # ImageNet-1k. The authors start from swin_tiny_patch4_window7_224_22k.pth, which loads too.
      WEIGHTS: microsoft/swin-tiny-patch4-window7-224
INPUT:
  FORMAT: RGB
  RANDOM_FLIP: none
DATALOADER:
  # detectron2's own loader would drop no-target samples, and ask for each image's size.
  FILTER_EMPTY_ANNOTATIONS: False
  ASPECT_RATIO_GROUPING: False
SOLVER:
  IMS_PER_BATCH: 48
  BASE_LR: 2.0e-5
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  # The paper omits the other settings, which follow the released model.
  MAX_ITER: 120000
  WARMUP_ITERS: 0
  CHECKPOINT_PERIOD: 4362 # One epoch of gRefCOCO: 209,344 expressions / 48.
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: norm
    CLIP_VALUE: 0.01 # The maximum norm of all gradients together.
  AMP:
    ENABLED: True
SEED: 24373644
OUTPUT_DIR: output/hdc
