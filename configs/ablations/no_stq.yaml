# Table 8, row 1.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    STQ: False
    REACTIVATION: none
OUTPUT_DIR: output/ablations/no_stq
