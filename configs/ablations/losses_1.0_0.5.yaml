# Table 10, row 2.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LOSS:
      MASK: 1.0
      COUNT: 0.5
OUTPUT_DIR: output/ablations/losses_1.0_0.5
