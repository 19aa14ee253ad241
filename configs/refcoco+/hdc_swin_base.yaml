# The paper's table 9. The paper gives no schedule for it, so this has gRefCOCO's.
_BASE_: [../paper.yaml, ../swin_base.yaml]
DATASETS:
  TRAIN: [hdc_refcoco+_train]
  TEST: [hdc_refcoco+_val, hdc_refcoco+_testA, hdc_refcoco+_testB]
OUTPUT_DIR: output/refcoco+/hdc_swin_base
