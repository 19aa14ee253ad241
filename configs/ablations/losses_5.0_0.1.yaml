# Table 10, row 4.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LOSS:
      MASK: 5.0
      COUNT: 0.1
OUTPUT_DIR: output/ablations/losses_5.0_0.1
