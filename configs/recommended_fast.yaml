# Twice as fast as recommended.yaml, as it processes four ninths of the pixels.
_BASE_: recommended.yaml
MODEL:
  HDC:
    IMAGE_SIZE: 320
SOLVER:
  MAX_ITER: 240000 # Twice as many steps, for about the same cost.
