_BASE_: [recommended_swin_tiny.yaml, ../recommended_fast.yaml]
OUTPUT_DIR: output/grefcoco/recommended_fast_swin_tiny
