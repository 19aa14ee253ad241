# Table 11, row 1.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LEVEL_WEIGHTS: [0.1, 1.0, 1.0]
OUTPUT_DIR: output/ablations/levels_0.1_1.0_1.0
