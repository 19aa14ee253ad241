# Table 8, row 2.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    REACTIVATION: none
OUTPUT_DIR: output/ablations/no_reactivation
