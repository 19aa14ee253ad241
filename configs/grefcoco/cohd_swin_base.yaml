_BASE_: [cohd_swin_tiny.yaml, ../swin_base.yaml]
OUTPUT_DIR: output/grefcoco/cohd_swin_base
