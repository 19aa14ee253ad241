# The demo's small model with the parts of boundary_decoder.py. Give that file to --import.
_BASE_: demo.yaml
MODEL:
  HDC:
    PARTS:
      SEMANTIC_DECODER: BoundaryDecoder
      LOSSES: [BoundaryLoss]
  BOUNDARY:
    CHANNELS: 16
OUTPUT_DIR: output/boundary
