# The model that the authors released as CoHD, with its training. Their checkpoints fit this.
_BASE_: hdc_swin_tiny.yaml
MODEL:
  HDC:
    LAYERS: 3
    MAP_HEADS: 8
    AGGREGATION: gated
    REACTIVATION: input
    LOSS:
      MASK: 10.0
      COUNT: 0.5
      EXISTENCE: 2.5
      MASK_CLASSES: [0.8, 1.2]
      EXISTENCE_CLASSES: [0.9, 1.1]
      # The authors' weights. That they follow COCO's order of supercategories is a guess.
      COUNT_CLASSES: [0.01, 0.5, 15, 0.65, 2.25, 13, 4.8, 0.55, 0.64, 1.73, 3.236, 100]
    TRAIN:
      BACKBONE_RATE: 0.4
      TEXT_RATE: 0.4
SOLVER:
  BASE_LR: 5.0e-5
OUTPUT_DIR: output/grefcoco/cohd_swin_tiny
