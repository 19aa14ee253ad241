# Table 6, "Both".
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    LOSS:
      DEEP_SUPERVISION: True
OUTPUT_DIR: output/ablations/deep_supervision_and_mma
