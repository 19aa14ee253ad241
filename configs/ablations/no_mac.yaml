# Table 4, row 3, and table 7, row 1.
_BASE_: ../grefcoco/hdc_swin_tiny.yaml
MODEL:
  HDC:
    MAC: False
    EXISTENCE: query
OUTPUT_DIR: output/ablations/no_mac
