# The Venice paper's recipe. On DeRIS it has 936 features and 11.3 M parameters.
MODEL:
  VENICE:
    FEATURES: [embedding, grid4, grid8, grid16, boundary]
    STANDARDIZE: False
    WIDTH: 512
    LAYERS: 3
    HEADS: 8
    DROPOUT: 0.1
    OBJECTIVE: regression
    GAIN_WEIGHT: 5.0
    GAIN_BETA: 1.0
    FAILURE_MARGIN: 0.0
    RATE: 5.0e-4
    WEIGHT_DECAY: 1.0e-4
    BATCH: 512
    EPOCHS: 20
    WARMUP_EPOCHS: 3
    MIXED_PRECISION: True
    MEMBERS: 1
