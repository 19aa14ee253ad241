name: hdc_venice
channels: [conda-forge]
dependencies:
  # These are minimums. Each build of detectron2 fixes the versions of Python and torch, so the
  # solver takes the newest build that it has. CI gets Python 3.12 with torch 2.10.
  - python>=3.12
  - detectron2>=0.6
  - pytorch>=2.10
  - numba>=0.68
  - transformers>=5.17
  - py-opencv >=4.13 headless*
  - pycocotools>=2.0.8
  - pytest
  - pytest-xdist
  - markdown-it-py
  - ruff
  - mypy
  - pip
  - pip:
      - av>=19  # conda-forge's build of this version does not solve with the packages above.
      - pillow-heif>=1.8
      - sentencepiece
