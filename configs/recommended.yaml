# The recommended recipe, on Swin-T. docs/recommended.md has the reasons and the measurements.
_BASE_: base.yaml
MODEL:
  HDC:
    INSTANCES: 10
    TRAIN:
      NEGATIVES: 0.15
  VENICE:
    ENABLED: True
    NO_TARGET_REPEATS: 2
    EPOCHS: 16
