# The Venice paper's medical test: a model not trained on such images. Test only.
_BASE_: ../grefcoco/cohd_swin_base.yaml
DATASETS:
  TEST: [hdc_mscxr_all]
OUTPUT_DIR: output/mscxr/zero_shot
