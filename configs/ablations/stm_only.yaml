# Table 5, row 2.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    STQ: False
    REACTIVATION: none
    LEVEL_WEIGHTS: [0.0, 0.0, 1.0]
OUTPUT_DIR: output/ablations/stm_only
