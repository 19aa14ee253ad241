# Table 10, row 1.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LOSS:
      MASK: 2.0
      COUNT: 0.5
OUTPUT_DIR: output/ablations/losses_2.0_0.5
