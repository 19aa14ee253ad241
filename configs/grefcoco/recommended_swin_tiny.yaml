_BASE_: ../recommended.yaml
DATASETS:
  TRAIN: [hdc_grefcoco_train]
  TEST: [hdc_grefcoco_val, hdc_grefcoco_testA, hdc_grefcoco_testB]
OUTPUT_DIR: output/grefcoco/recommended_swin_tiny
TEST:
  EVAL_PERIOD: 4362
