_BASE_: [hdc_swin_tiny.yaml, ../swin_base.yaml]
OUTPUT_DIR: output/grefcoco/hdc_swin_base
