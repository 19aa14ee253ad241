# The paper's table 2. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_rrefcocog_train]
  TEST: [hdc_rrefcocog_val]
OUTPUT_DIR: output/rrefcocog/hdc_swin_base
