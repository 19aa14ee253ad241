# The Venice paper's medical test: a model not trained on such images. Test only.
_BASE_: ../grefcoco/cohd_swin_base.yaml
DATASETS:
  TEST: [hdc_m3d_val]
OUTPUT_DIR: output/m3d/zero_shot
