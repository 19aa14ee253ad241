# The recipe of hdc-open's Venice: smaller and more regularized than the default, for 3,600 samples.
MODEL:
  VENICE:
    WIDTH: 32
    DROPOUT: 0.0
    GAIN_WEIGHT: 20.0
    RATE: 0.005
    WEIGHT_DECAY: 1.0
