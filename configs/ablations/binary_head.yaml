# Table 7, row 2.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    EXISTENCE: query
OUTPUT_DIR: output/ablations/binary_head
