_BASE_: [recommended_swin_tiny.yaml, ../swin_base.yaml]
OUTPUT_DIR: output/grefcoco/recommended_swin_base
