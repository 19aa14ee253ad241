"""The dependencies between config keys that the table in `defaults.py` refers to by name.

A `Condition` says when a key has an effect. A `CrossKeyRule` restricts a key's value by the values
of other keys. In this file, MAC is HDC's count head, and Venice is the re-ranker of a model's
candidate masks.
"""

from fvcore.common.config import CfgNode

from hdc_venice.config.schema import Condition, CrossKeyRule

SWIN_BACKBONE = "build_hdc_swin_backbone"
TRANSFORMERS_BACKBONE = "build_hdc_transformers_backbone"
BUILTIN_FEATURES = ("res2", "res3", "res4", "res5")  # The output names of those two backbones.

ALWAYS = Condition("", lambda cfg: True)
# For the detectron2 keys that this package never reads.
NEVER = Condition("", lambda cfg: False, is_enforced_in_files=True)
WITH_SWIN = Condition(SWIN_BACKBONE, lambda cfg: cfg.MODEL.BACKBONE.NAME == SWIN_BACKBONE)
WITH_VISION_ENCODER = Condition(
    "MODEL.HDC.VISION.ENCODER", lambda cfg: cfg.MODEL.HDC.VISION.ENCODER
)
WITH_TRAINED_TEXT = Condition(
    "MODEL.HDC.TEXT.FROZEN False", lambda cfg: not cfg.MODEL.HDC.TEXT.FROZEN
)
WITH_INSTANCES = Condition("MODEL.HDC.INSTANCES", lambda cfg: cfg.MODEL.HDC.INSTANCES)
WITH_MAC = Condition("MODEL.HDC.MAC", lambda cfg: cfg.MODEL.HDC.MAC)
WITH_AMP = Condition("SOLVER.AMP.ENABLED", lambda cfg: cfg.SOLVER.AMP.ENABLED)
WITH_CLIPPING = Condition(
    "SOLVER.CLIP_GRADIENTS.ENABLED", lambda cfg: cfg.SOLVER.CLIP_GRADIENTS.ENABLED
)
WITH_VALIDATION = Condition(
    "a validation", lambda cfg: cfg.MODEL.HDC.TRAIN.VALIDATION or cfg.TEST.EVAL_PERIOD
)
WITH_VENICE = Condition(
    "MODEL.VENICE.ENABLED", lambda cfg: cfg.MODEL.VENICE.ENABLED or cfg.MODEL.VENICE.WEIGHTS
)
WITH_CROP = Condition(
    "INPUT.CROP.ENABLED", lambda cfg: cfg.INPUT.CROP.ENABLED, is_enforced_in_files=True
)


def _are_swin_heads_valid(cfg: CfgNode) -> bool:
    """Return whether each Swin stage's number of heads divides its number of channels."""
    swin = cfg.MODEL.HDC.SWIN
    return all(swin.WIDTH * 2**stage % num_heads == 0 for stage, num_heads in enumerate(swin.HEADS))


def _are_objects_valid(cfg: CfgNode) -> bool:
    hdc = cfg.MODEL.HDC
    return hdc.OBJECTS == 0 or (hdc.DETAIL_WIDTH > 0 and not hdc.FUSION and hdc.INSTANCES == 0)


def _are_language_gates_valid(cfg: CfgNode) -> bool:
    hdc = cfg.MODEL.HDC
    return not hdc.LANGUAGE_GATES or (hdc.FUSION and cfg.MODEL.BACKBONE.NAME == SWIN_BACKBONE)


def _is_vision_encoder_valid(cfg: CfgNode) -> bool:
    is_needed = cfg.MODEL.BACKBONE.NAME == TRANSFORMERS_BACKBONE
    return bool(cfg.MODEL.HDC.VISION.ENCODER) == is_needed


def part_needs(slot: str, hdc_key: str, *, unless: str | None = None) -> CrossKeyRule:
    """Return a rule that `MODEL.HDC.PARTS.<slot>` is empty if the model has no such module.

    The model has the module if `MODEL.HDC.<hdc_key>` is truthy and `MODEL.HDC.<unless>` is not.
    """

    def is_met(cfg: CfgNode) -> bool:
        hdc = cfg.MODEL.HDC
        is_built = hdc[hdc_key] and not (unless and hdc[unless])
        return is_built or not hdc.PARTS[slot]

    suffix = f", or with MODEL.HDC.{unless}" if unless else ""
    return CrossKeyRule(f"empty without MODEL.HDC.{hdc_key}{suffix}", is_met)


HEADS_DIVIDE_WIDTH = CrossKeyRule(
    "a divisor of WIDTH", lambda cfg: cfg.MODEL.HDC.WIDTH % cfg.MODEL.HDC.HEADS == 0
)
MAP_HEADS_DIVIDE_WIDTH = CrossKeyRule(
    "a divisor of WIDTH", lambda cfg: cfg.MODEL.HDC.WIDTH % cfg.MODEL.HDC.MAP_HEADS == 0
)
SWIN_HEADS_DIVIDE_WIDTHS = CrossKeyRule("divisors of the stages' widths", _are_swin_heads_valid)
GATED_NEEDS_MAX_TOKENS = CrossKeyRule(
    "'kernels' without TEXT.MAX_TOKENS",
    lambda cfg: cfg.MODEL.HDC.AGGREGATION == "kernels" or cfg.MODEL.HDC.TEXT.MAX_TOKENS,
)
COUNTS_NEED_MAC = CrossKeyRule(
    "'query' without MAC", lambda cfg: cfg.MODEL.HDC.EXISTENCE == "query" or cfg.MODEL.HDC.MAC
)
OBJECTS_NEED_DETAIL = CrossKeyRule(
    "0 with FUSION or INSTANCES, or without DETAIL_WIDTH", _are_objects_valid
)
GATES_NEED_FUSED_SWIN = CrossKeyRule(
    f"False without FUSION and {SWIN_BACKBONE}", _are_language_gates_valid
)
ENCODER_MATCHES_BACKBONE = CrossKeyRule(
    f"set if, and only if, MODEL.BACKBONE.NAME is {TRANSFORMERS_BACKBONE}", _is_vision_encoder_valid
)
FEATURES_MATCH_BACKBONE = CrossKeyRule(
    f"{BUILTIN_FEATURES} with {SWIN_BACKBONE} and {TRANSFORMERS_BACKBONE}",
    lambda cfg: (
        cfg.MODEL.BACKBONE.NAME not in (SWIN_BACKBONE, TRANSFORMERS_BACKBONE)
        or tuple(cfg.MODEL.HDC.IN_FEATURES) == BUILTIN_FEATURES
    ),
)
FREEZING_NEEDS_ENCODER = CrossKeyRule(
    "False without VISION.ENCODER",
    lambda cfg: not cfg.MODEL.HDC.VISION.FROZEN or cfg.MODEL.HDC.VISION.ENCODER,
)
HAS_VISION_STATES = CrossKeyRule(
    "at least one number", lambda cfg: cfg.MODEL.HDC.VISION.HIDDEN_STATES
)
ONE_SAMPLING_MODE = CrossKeyRule(
    "1 with TRAIN.SENTENCES_PER_IMAGE",
    lambda cfg: cfg.MODEL.HDC.TRAIN.RUN_LENGTH == 1 or not cfg.MODEL.HDC.TRAIN.SENTENCES_PER_IMAGE,
)
ADAPTER_MATCHES_HDC = CrossKeyRule(
    "'hdc', as the model in training is HDC",
    lambda cfg: not cfg.MODEL.VENICE.ENABLED or cfg.MODEL.VENICE.ADAPTER == "hdc",
)
TAP_MATCHES_HDC = CrossKeyRule(
    "one of None, 'network'",
    lambda cfg: not cfg.MODEL.VENICE.ENABLED or cfg.MODEL.VENICE.TAP in (None, "network"),
)
CROP_NEEDS_TRAINED_VISION = CrossKeyRule(
    "False with a frozen vision encoder",
    lambda cfg: not (cfg.INPUT.CROP.ENABLED and cfg.MODEL.HDC.VISION.FROZEN),
)
HAS_TRAINING_DATA = CrossKeyRule(
    "a benchmark's split or a .jsonl file", lambda cfg: cfg.DATASETS.TRAIN
)
