# Teach hdc-open your own names. It needs DATASETS.TRAIN, DATASETS.TEST and OUTPUT_DIR.
# A copy of its object network is trained, and all other names use the unchanged model.
_BASE_: finetune.yaml
MODEL:
  WEIGHTS: hdc-open
  HDC:
    IMAGE_SIZE: 512
    TRAIN:
      EPOCHS: 0.0
      SENTENCES_PER_IMAGE: 5
SOLVER:
  IMS_PER_BATCH: 20
  MAX_ITER: 400 # Of 4 images each. Raise it for more than a few hundred images.
TEST:
  EVAL_PERIOD: 400 # A few held-out images are too noisy to choose among earlier steps.
OUTPUT_DIR: output/finetune_open
