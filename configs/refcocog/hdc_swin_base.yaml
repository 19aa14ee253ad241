# The paper's table 9, on the umd split. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_refcocog_train]
  TEST: [hdc_refcocog_val, hdc_refcocog_test]
OUTPUT_DIR: output/refcocog/hdc_swin_base
