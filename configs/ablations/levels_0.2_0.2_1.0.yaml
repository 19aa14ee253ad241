# Table 11, row 4.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LEVEL_WEIGHTS: [0.2, 0.2, 1.0]
OUTPUT_DIR: output/ablations/levels_0.2_0.2_1.0
