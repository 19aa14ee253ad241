# Table 11, row 3.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LEVEL_WEIGHTS: [1.0, 1.0, 0.2]
OUTPUT_DIR: output/ablations/levels_1.0_1.0_0.2
