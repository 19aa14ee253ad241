# Table 5, row 3.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LEVEL_WEIGHTS: [0.0, 0.0, 1.0]
OUTPUT_DIR: output/ablations/no_mma
