# Common to all runs of the HDC paper: expressions truncated to 20 tokens, and LAVT's encoder.
_BASE_: base.yaml
MODEL:
  HDC:
    LANGUAGE_GATES: True
    TEXT:
      MAX_TOKENS: 20
TEST:
  EVAL_PERIOD: 4362
