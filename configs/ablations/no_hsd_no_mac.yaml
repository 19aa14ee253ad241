# Table 4, row 1.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    STM: False
    STQ: False
    REACTIVATION: none
    LEVEL_WEIGHTS: [0.0, 0.0, 1.0]
    MAC: False
    EXISTENCE: query
OUTPUT_DIR: output/ablations/no_hsd_no_mac
