# The paper's table 3. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_refzom_train]
  TEST: [hdc_refzom_test]
OUTPUT_DIR: output/refzom/hdc_swin_base
TEST:
  EVAL_PERIOD: 0 # Ref-ZOM has no validation split to choose a best model on.
