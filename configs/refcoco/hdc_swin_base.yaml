# The paper's table 9. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_refcoco_train]
  TEST: [hdc_refcoco_val, hdc_refcoco_testA, hdc_refcoco_testB]
OUTPUT_DIR: output/refcoco/hdc_swin_base
