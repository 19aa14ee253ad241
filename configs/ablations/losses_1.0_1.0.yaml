# Table 10, row 3.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LOSS:
      MASK: 1.0
      COUNT: 1.0
OUTPUT_DIR: output/ablations/losses_1.0_1.0
