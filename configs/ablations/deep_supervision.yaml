# Table 6, "Deep Sup.".
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LEVEL_WEIGHTS: [0.0, 0.0, 1.0]
    LOSS:
      DEEP_SUPERVISION: True
OUTPUT_DIR: output/ablations/deep_supervision
