# The paper's table 2. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_rrefcoco_train]
  TEST: [hdc_rrefcoco_val]
OUTPUT_DIR: output/rrefcoco/hdc_swin_base
