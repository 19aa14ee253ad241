# Swin-B. List this after another file in _BASE_.
MODEL:
  HDC:
    SWIN:
      WEIGHTS: microsoft/swin-base-patch4-window12-384-in22k
      WIDTH: 128
      DEPTHS: [2, 2, 18, 2]
      HEADS: [4, 8, 16, 32]
      WINDOW: 12
