# The paper's table 1, Swin-T.
_BASE_: ../paper.yaml
DATASETS:
  TRAIN: [hdc_grefcoco_train]
  TEST: [hdc_grefcoco_val, hdc_grefcoco_testA, hdc_grefcoco_testB]
OUTPUT_DIR: output/grefcoco/hdc_swin_tiny
