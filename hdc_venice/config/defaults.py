"""Every config key that the plugin reads, declared once.

Each entry is `Key(name, default, role, constraint, active_when)`:

- `role` says when the value may differ from the one that a model was trained with. ARCHITECTURE:
  never, because it changes what the weights mean, though not always their shapes. FIXED: not on
  `--resume`. FREE: also on `--resume`.
- `constraint` limits the value, and the optional `rule` relates it to other keys.
- `active_when` names the setting without which the key has no effect.

Validation, the architecture check of a model file, the check on `--resume` and the checks for
unused keys are all derived from this table. `dependencies.py` defines the rules and conditions.

The defaults give the HDC paper's model, except that expressions are not truncated. The paper's
terms: HSD is the hierarchical semantic decoder, and STM (semantic-to-mask) and STQ
(semantic-to-query) are its two steps. MMA is multi-level mask aggregation. MAC is the head that
counts the targets. `MODEL.VENICE` configures the Venice-H1 re-ranker of a model's candidate masks.
"""

import copy

from fvcore.common.config import CfgNode

from hdc_venice.config import dependencies as rules
from hdc_venice.config.constraints import (
    ANY,
    FRACTION,
    UNIQUE_NAMES,
    Constraint,
    at_least,
    in_range,
    list_of_numbers,
    multiple_of,
    one_of,
    zero_or,
)
from hdc_venice.config.dependencies import (
    ALWAYS,
    NEVER,
    SWIN_BACKBONE,
    TRANSFORMERS_BACKBONE,
    WITH_AMP,
    WITH_CLIPPING,
    WITH_CROP,
    WITH_INSTANCES,
    WITH_MAC,
    WITH_SWIN,
    WITH_TRAINED_TEXT,
    WITH_VALIDATION,
    WITH_VENICE,
    WITH_VISION_ENCODER,
)
from hdc_venice.config.loading import add_config_value, flatten_config
from hdc_venice.config.parts import PARTS_PREFIX
from hdc_venice.config.schema import INHERITED, CrossKeyRule, Role
from hdc_venice.config.schema import ConfigKey as Key

BUILTIN_BACKBONES = (SWIN_BACKBONE, TRANSFORMERS_BACKBONE)
# The upper limits of MODEL.HDC.INSTANCES and MODEL.HDC.OBJECTS. Matching n instances to their
# targets takes time in proportion to 2**n.
MAX_INSTANCES = 16
MAX_OBJECTS = 256

ARCHITECTURE = Role.ARCHITECTURE
FIXED = Role.FIXED
FREE = Role.FREE

_IMAGE_SIZE = multiple_of(32, 64, 2048)
_LAYER_INDICES = list_of_numbers(None, -99, integers=True)
_ONE_PER_STAGE = list_of_numbers(4, 1, integers=True)
_POSITIVE_PAIR = list_of_numbers(2, 0.001)
_OPTIONAL_BOOL: Constraint = (
    "True, False or None",
    lambda value: value is None or isinstance(value, bool),
)
_EMPTY_IN_TRAINING: Constraint = (
    "empty, as training changes the model that it fits",
    lambda path: not path,
)


def _declare_part(slot: str, rule: CrossKeyRule | None = None) -> Key:
    """Declare the key that names a registered class to use as the model's component `slot`."""
    name = PARTS_PREFIX + slot
    return Key(name, "", ARCHITECTURE, ANY, ALWAYS, rule=rule, is_stored_at_default=False)


CONFIG_KEYS = (
    # ---- The model ----
    # Images are resized to a square of this size.
    Key("MODEL.HDC.IMAGE_SIZE", 480, FIXED, _IMAGE_SIZE, ALWAYS),
    # If above 0, the input's width. IMAGE_SIZE is then its height.
    Key("MODEL.HDC.IMAGE_WIDTH", 0, FIXED, zero_or(_IMAGE_SIZE), ALWAYS),
    # The backbone's outputs at strides 4, 8, 16 and 32, such as an FPN's "p2" to "p5".
    Key(
        "MODEL.HDC.IN_FEATURES",
        rules.BUILTIN_FEATURES,
        ARCHITECTURE,
        UNIQUE_NAMES,
        ALWAYS,
        rule=rules.FEATURES_MATCH_BACKBONE,
        is_stored_at_default=False,
    ),
    # Channels of the pixel decoder and the queries.
    Key("MODEL.HDC.WIDTH", 256, ARCHITECTURE, multiple_of(8, 8), ALWAYS),
    # Attention heads in the pixel decoder, STQ and language reactivation.
    Key("MODEL.HDC.HEADS", 8, ARCHITECTURE, at_least(1), ALWAYS, rule=rules.HEADS_DIVIDE_WIDTH),
    # Deformable attention layers in the pixel decoder.
    Key("MODEL.HDC.PIXEL_LAYERS", 6, ARCHITECTURE, at_least(1), ALWAYS),
    # STM and STQ modules at each of the three levels.
    Key("MODEL.HDC.LAYERS", 1, ARCHITECTURE, at_least(1), ALWAYS),
    # Attention heads in STM.
    Key(
        "MODEL.HDC.MAP_HEADS",
        1,
        ARCHITECTURE,
        at_least(1),
        ALWAYS,
        rule=rules.MAP_HEADS_DIVIDE_WIDTH,
    ),
    # The mask kernels of MMA. "kernels": each level's query gives its own, as in the paper.
    # "gated": the last query's kernel is gated for each level, as in the released model.
    Key(
        "MODEL.HDC.AGGREGATION",
        "kernels",
        ARCHITECTURE,
        one_of("kernels", "gated"),
        ALWAYS,
        rule=rules.GATED_NEEDS_MAX_TOKENS,
    ),
    # Which query language reactivation reads: the "original" language query, the level's "input"
    # query, or "none" to turn it off.
    Key(
        "MODEL.HDC.REACTIVATION",
        "original",
        ARCHITECTURE,
        one_of("original", "input", "none"),
        ALWAYS,
    ),
    # The weight of each level's mask in MMA, coarsest first.
    Key("MODEL.HDC.LEVEL_WEIGHTS", (1.0, 1.0, 1.0), ARCHITECTURE, list_of_numbers(3), ALWAYS),
    # If False, the semantic map is the plain query-pixel attention (HDC paper, equation 1).
    Key("MODEL.HDC.STM", True, ARCHITECTURE, ANY, ALWAYS),
    # If False, the next query is the plain attention output (HDC paper, equation 2).
    Key("MODEL.HDC.STQ", True, ARCHITECTURE, ANY, ALWAYS),
    # If False, the model has no count head.
    Key("MODEL.HDC.MAC", True, ARCHITECTURE, ANY, ALWAYS),
    # Predict "no target" from the "counts", or from the pooled "query".
    Key(
        "MODEL.HDC.EXISTENCE",
        "counts",
        ARCHITECTURE,
        one_of("counts", "query"),
        ALWAYS,
        rule=rules.COUNTS_NEED_MAC,
    ),
    # Feed each Swin stage's fused features to the next through a gate, as the released model does.
    Key("MODEL.HDC.LANGUAGE_GATES", False, FIXED, ANY, ALWAYS, rule=rules.GATES_NEED_FUSED_SWIN),
    # Predict a separate mask for up to this many targets. 0: one mask for all.
    Key("MODEL.HDC.INSTANCES", 0, ARCHITECTURE, in_range(0, MAX_INSTANCES), ALWAYS),
    # Fuse language into the backbone's features. If False, the backbone and the pixel decoder run
    # once for each image, however many expressions it has.
    Key("MODEL.HDC.FUSION", True, ARCHITECTURE, ANY, ALWAYS),
    # If above 0, use the cheaper pixel decoder: HSD works at strides 64, 32 and 16, and the mask is
    # predicted at stride 4 from a feature map with this many channels.
    Key("MODEL.HDC.DETAIL_WIDTH", 0, ARCHITECTURE, multiple_of(8, 0), ALWAYS),
    # If above 0, propose this many objects in each image, and build the mask from those that the
    # expression refers to. Needs DETAIL_WIDTH above 0, FUSION False and INSTANCES 0.
    Key(
        "MODEL.HDC.OBJECTS",
        0,
        FIXED,
        in_range(0, MAX_OBJECTS),
        ALWAYS,
        rule=rules.OBJECTS_NEED_DETAIL,
    ),
    # Use CUDA graphs on one GPU, with Swin or the architecture of the pretrained `starter` model.
    # They are faster, and take more memory.
    Key("MODEL.HDC.CUDA_GRAPHS", True, FREE, ANY, ALWAYS),
    # The categories that MAC counts. Empty: those of the training data. ("object",): one total.
    Key("MODEL.HDC.CATEGORIES", (), FIXED, UNIQUE_NAMES, ALWAYS),
    #
    # ---- Registered classes (docs/extending.md) that replace a part. Empty: the built-in one ----
    _declare_part("FUSION", rules.part_needs("FUSION", "FUSION")),
    _declare_part("PIXEL_DECODER"),
    _declare_part("SEMANTIC_DECODER"),
    _declare_part("MASK_HEAD"),
    _declare_part("COUNT_HEAD"),
    _declare_part("INSTANCE_HEAD", rules.part_needs("INSTANCE_HEAD", "INSTANCES")),
    _declare_part("DETAIL_HEAD", rules.part_needs("DETAIL_HEAD", "DETAIL_WIDTH", unless="OBJECTS")),
    _declare_part("PROPOSAL_HEAD", rules.part_needs("PROPOSAL_HEAD", "OBJECTS")),
    _declare_part("SELECTION_HEAD", rules.part_needs("SELECTION_HEAD", "OBJECTS")),
    _declare_part("CRITERION"),
    # Registered classes whose losses are added to the criterion's.
    Key(
        "MODEL.HDC.PARTS.LOSSES", (), ARCHITECTURE, UNIQUE_NAMES, ALWAYS, is_stored_at_default=False
    ),
    #
    # ---- The text encoder ----
    # A Hugging Face hub name or a directory. It is FREE because a checkpoint holds its weights.
    Key("MODEL.HDC.TEXT.ENCODER", "google-bert/bert-base-uncased", FREE, ANY, ALWAYS),
    # Truncate expressions to this many tokens. 0: no truncation.
    Key("MODEL.HDC.TEXT.MAX_TOKENS", 0, ARCHITECTURE, at_least(0), ALWAYS),
    # The hidden states to concatenate, where 0 is the embeddings. Empty: the last one.
    Key("MODEL.HDC.TEXT.HIDDEN_STATES", (), ARCHITECTURE, _LAYER_INDICES, ALWAYS),
    # Freeze the encoder. Training then computes its features once.
    Key("MODEL.HDC.TEXT.FROZEN", False, FIXED, ANY, ALWAYS),
    #
    # ---- The vision encoder of build_hdc_transformers_backbone ----
    # A Hugging Face hub name or a directory.
    Key("MODEL.HDC.VISION.ENCODER", "", FREE, ANY, ALWAYS, rule=rules.ENCODER_MATCHES_BACKBONE),
    # For a plain ViT, the hidden states to concatenate.
    Key(
        "MODEL.HDC.VISION.HIDDEN_STATES",
        (-1,),
        ARCHITECTURE,
        _LAYER_INDICES,
        WITH_VISION_ENCODER,
        rule=rules.HAS_VISION_STATES,
    ),
    # Freeze the encoder. Training then computes its features once.
    Key("MODEL.HDC.VISION.FROZEN", False, FIXED, ANY, ALWAYS, rule=rules.FREEZING_NEEDS_ENCODER),
    #
    # ---- build_hdc_swin_backbone. The defaults are Swin-T ----
    # A hub name, a directory or an original Swin file. Empty: random weights.
    Key("MODEL.HDC.SWIN.WEIGHTS", "", FREE, ANY, WITH_SWIN),
    # Channels of the first stage. Each later stage doubles them.
    Key("MODEL.HDC.SWIN.WIDTH", 96, FIXED, at_least(1), WITH_SWIN),
    # Blocks in each stage.
    Key("MODEL.HDC.SWIN.DEPTHS", (2, 2, 6, 2), FIXED, _ONE_PER_STAGE, WITH_SWIN),
    # Attention heads in each stage.
    Key(
        "MODEL.HDC.SWIN.HEADS",
        (3, 6, 12, 24),
        FIXED,
        _ONE_PER_STAGE,
        WITH_SWIN,
        rule=rules.SWIN_HEADS_DIVIDE_WIDTHS,
    ),
    # The size of an attention window, in patches.
    Key("MODEL.HDC.SWIN.WINDOW", 7, FIXED, at_least(1), WITH_SWIN),
    # Add each patch's coordinates to its embedding, so that words like "left" are learned sooner.
    Key("MODEL.HDC.SWIN.COORDINATES", False, FIXED, ANY, WITH_SWIN),
    #
    # ---- Losses ----
    # The weight of the mask loss.
    Key("MODEL.HDC.LOSS.MASK", 2.0, FIXED, at_least(0), ALWAYS),
    # The weight of the count loss.
    Key("MODEL.HDC.LOSS.COUNT", 0.1, FIXED, at_least(0), WITH_MAC),
    # The weight of the "no target" loss.
    Key("MODEL.HDC.LOSS.EXISTENCE", 1.0, FIXED, at_least(0), ALWAYS),
    # The weight of the instance loss. Higher values make the union mask less accurate.
    Key("MODEL.HDC.LOSS.INSTANCES", 0.1, FIXED, at_least(0), WITH_INSTANCES),
    # The weight of a Dice loss beside the mask's cross-entropy.
    Key("MODEL.HDC.LOSS.DICE", 0.0, FIXED, at_least(0), ALWAYS),
    # The weights of background and target pixels.
    Key("MODEL.HDC.LOSS.MASK_CLASSES", (1.0, 1.0), FIXED, _POSITIVE_PAIR, ALWAYS),
    # The weights of samples with and without a target.
    Key("MODEL.HDC.LOSS.EXISTENCE_CLASSES", (1.0, 1.0), FIXED, _POSITIVE_PAIR, ALWAYS),
    # The weight of each category in the count loss. Empty: all 1.
    Key("MODEL.HDC.LOSS.COUNT_CLASSES", (), FIXED, list_of_numbers(None), WITH_MAC),
    # Also apply the mask loss to each level's own mask.
    Key("MODEL.HDC.LOSS.DEEP_SUPERVISION", False, FIXED, ANY, ALWAYS),
    #
    # ---- Training ----
    # If above 0, sets SOLVER.MAX_ITER to this many passes over the data.
    Key("MODEL.HDC.TRAIN.EPOCHS", 0.0, FREE, at_least(0), ALWAYS),
    # The fraction of training images held out to select the best model.
    Key("MODEL.HDC.TRAIN.VALIDATION", 0.0, FIXED, FRACTION, ALWAYS),
    # Stop after this many validations without improvement. 0: never.
    Key("MODEL.HDC.TRAIN.PATIENCE", 0, FIXED, at_least(0), WITH_VALIDATION),
    # "muon" uses Muon for linear layers, except those of TEXT.ENCODER and VISION.ENCODER.
    Key("MODEL.HDC.TRAIN.OPTIMIZER", "adamw", FIXED, one_of("adamw", "muon"), ALWAYS),
    # Dropout on STM's maps, in STQ, and in language reactivation.
    Key("MODEL.HDC.TRAIN.DROPOUT", (0.1, 0.2, 0.15), FIXED, list_of_numbers(3, below=1), ALWAYS),
    # Stochastic depth in Swin's last block. It is 0 in the first.
    Key("MODEL.HDC.TRAIN.DROP_PATH", 0.3, FIXED, FRACTION, WITH_SWIN),
    # Train this many of the text encoder's first layers.
    Key("MODEL.HDC.TRAIN.TEXT_LAYERS", 10, FIXED, at_least(0), WITH_TRAINED_TEXT),
    # Dropout in the text encoder.
    Key("MODEL.HDC.TRAIN.TEXT_DROPOUT", 0.1, FIXED, FRACTION, WITH_TRAINED_TEXT),
    # The backbone's learning rate, as a multiple of SOLVER.BASE_LR.
    Key("MODEL.HDC.TRAIN.BACKBONE_RATE", 1.0, FIXED, at_least(0), ALWAYS),
    # The learning rate of the text encoder's layers, as a multiple of SOLVER.BASE_LR.
    Key("MODEL.HDC.TRAIN.TEXT_RATE", 1.0, FIXED, at_least(0), WITH_TRAINED_TEXT),
    # The learning rate of the word embeddings, as a multiple of SOLVER.BASE_LR. 0 freezes them.
    Key("MODEL.HDC.TRAIN.WORD_RATE", 0.0, FIXED, at_least(0), WITH_TRAINED_TEXT),
    # Sample this many consecutive expressions at a time. They mostly share an image, which is then
    # encoded once.
    Key("MODEL.HDC.TRAIN.RUN_LENGTH", 1, FIXED, at_least(1), ALWAYS, rule=rules.ONE_SAMPLING_MODE),
    # If above 0, sample exactly this many expressions of each image. RUN_LENGTH must then be 1.
    Key("MODEL.HDC.TRAIN.SENTENCES_PER_IMAGE", 0, FIXED, at_least(0), ALWAYS),
    # The fraction of samples that become no-target samples, with an expression of another image.
    Key("MODEL.HDC.TRAIN.NEGATIVES", 0.0, FIXED, FRACTION, ALWAYS),
    # The fraction of samples whose expression is joined by "and" to another of the same image. It
    # applies only to datasets in which no expression has several targets.
    Key("MODEL.HDC.TRAIN.PAIRS", 0.0, FIXED, FRACTION, ALWAYS),
    # The final learning rate, as a fraction of SOLVER.BASE_LR.
    Key("MODEL.HDC.TRAIN.FINAL_RATE", 0.01, FIXED, at_least(0), ALWAYS),
    # The dtype of mixed precision. "auto" is half precision on a GPU and float32 on a CPU.
    Key(
        "MODEL.HDC.TRAIN.AMP_DTYPE",
        "auto",
        FIXED,
        one_of("float32", "bfloat16", "float16", "auto"),
        WITH_AMP,
    ),
    # Gradient accumulation: split each process's batch into this many micro-batches.
    Key("MODEL.HDC.TRAIN.ACCUMULATION", 1, FIXED, at_least(1), ALWAYS),
    # Activation checkpointing: less memory, more time.
    Key("MODEL.HDC.TRAIN.RECOMPUTE", False, FREE, ANY, ALWAYS),
    # Compile the network's blocks with `torch.compile`. Each new input shape then takes minutes.
    Key("MODEL.HDC.TRAIN.COMPILE", False, FREE, ANY, ALWAYS),
    # Keep this many of the newest checkpoints. The best and the final model are always kept.
    Key("MODEL.HDC.TRAIN.KEEP_CHECKPOINTS", 3, FREE, at_least(1), ALWAYS),
    # Do not train on images that DATASETS.TEST also has. None is like True, except between the
    # official splits of one benchmark.
    Key(
        "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES",
        None,
        FREE,
        _OPTIONAL_BOOL,
        ALWAYS,
        is_checked_only_in_training=True,
    ),
    #
    # ---- Testing ----
    # Expressions per batch, in each process.
    Key("MODEL.HDC.TEST.BATCH", 16, FREE, at_least(1), ALWAYS),
    # Compare masks as the benchmark's "official" evaluator does, or at the image's "original" size.
    # Empty: official for benchmarks, and original for other data.
    Key("MODEL.HDC.TEST.PROTOCOL", "", FREE, one_of("", "official", "original"), ALWAYS),
    # The dtype of inference.
    Key(
        "MODEL.HDC.TEST.DTYPE",
        "float32",
        FREE,
        one_of("float32", "bfloat16", "float16", "int8", "auto"),
        ALWAYS,
    ),
    #
    # ---- Venice. Its host is the model whose candidate masks it re-ranks ----
    # The other keys of MODEL.VENICE are the fields of `Recipe`, in hdc_venice/venice/recipe.py.
    # Fit Venice after training.
    Key("MODEL.VENICE.ENABLED", False, FREE, ANY, ALWAYS),
    # The file of a fitted Venice, to test or to attach to a model.
    Key("MODEL.VENICE.WEIGHTS", "", FREE, _EMPTY_IN_TRAINING, WITH_VENICE),
    # The fraction of training images held out from the host to fit Venice.
    Key("MODEL.VENICE.HOLDOUT", 0.1, FREE, FRACTION, WITH_VENICE),
    # Fit Venice on these datasets instead, and hold out no training images.
    Key("MODEL.VENICE.DATASETS", (), FREE, UNIQUE_NAMES, WITH_VENICE),
    # A name in POSTPROCESSOR_REGISTRY.
    Key("MODEL.VENICE.POSTPROCESSOR", "Venice", FREE, ANY, WITH_VENICE),
    # How to read the host's outputs: "hdc", "instances", "mask2former" or "deris".
    Key("MODEL.VENICE.ADAPTER", "hdc", FREE, ANY, WITH_VENICE, rule=rules.ADAPTER_MATCHES_HDC),
    # The submodule whose outputs are read. None: the adapter's default.
    Key("MODEL.VENICE.TAP", None, FREE, ANY, WITH_VENICE, rule=rules.TAP_MATCHES_HDC),
    # The host's own prediction is the union of its masks with a score above this threshold.
    # None: 0.9 for "deris", the top mask alone for "mask2former", and all masks for "instances".
    Key("MODEL.VENICE.UNION_ABOVE", None, FREE, ANY, WITH_VENICE),
    # For "instances": Venice keeps or removes this many top detections individually.
    Key("MODEL.VENICE.DETECTIONS", 8, FREE, at_least(1), WITH_VENICE),
    #
    # ---- The keys of detectron2 that the plugin reads, with detectron2's defaults ----
    # A negative value selects a random seed or, on --resume, the seed of the resumed run.
    Key("SEED", -1, FIXED, ANY, ALWAYS),
    Key("OUTPUT_DIR", "./output", FREE, ANY, ALWAYS),
    Key("MODEL.DEVICE", INHERITED, FREE, ANY, ALWAYS),
    # A model file or a model name, to test or to initialize training.
    Key("MODEL.WEIGHTS", INHERITED, FREE, ANY, ALWAYS),
    # HDC, or a registered subclass of it.
    Key("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", FIXED, ANY, ALWAYS),
    Key("MODEL.BACKBONE.NAME", "build_resnet_backbone", ARCHITECTURE, ANY, ALWAYS),
    Key("MODEL.PIXEL_MEAN", [103.53, 116.28, 123.675], ARCHITECTURE, ANY, ALWAYS),
    Key("MODEL.PIXEL_STD", [1.0, 1.0, 1.0], ARCHITECTURE, ANY, ALWAYS),
    Key("INPUT.FORMAT", "BGR", ARCHITECTURE, one_of("RGB", "BGR"), ALWAYS),
    # A flip also swaps "left" and "right" in the expression.
    Key("INPUT.RANDOM_FLIP", "horizontal", FIXED, one_of("none", "horizontal"), ALWAYS),
    Key("INPUT.CROP.ENABLED", INHERITED, FIXED, ANY, ALWAYS, rule=rules.CROP_NEEDS_TRAINED_VISION),
    Key(
        "INPUT.CROP.TYPE",
        INHERITED,
        FIXED,
        one_of("relative_range", "relative", "absolute", "absolute_range"),
        WITH_CROP,
    ),
    Key("INPUT.CROP.SIZE", INHERITED, FIXED, _POSITIVE_PAIR, WITH_CROP),
    # Registered names or paths of .jsonl files. --resume compares their samples, not their names.
    Key("DATASETS.TRAIN", (), FREE, UNIQUE_NAMES, ALWAYS, rule=rules.HAS_TRAINING_DATA),
    Key("DATASETS.TEST", (), FREE, UNIQUE_NAMES, ALWAYS),
    # Loader workers per process. `load_config` replaces the default by `choose_num_workers()`.
    Key("DATALOADER.NUM_WORKERS", 4, FREE, at_least(0), ALWAYS),
    # Samples per step, over all processes.
    Key("SOLVER.IMS_PER_BATCH", 16, FIXED, at_least(1), ALWAYS),
    Key("SOLVER.BASE_LR", 0.001, FIXED, at_least(0), ALWAYS),
    Key("SOLVER.WEIGHT_DECAY", 0.0001, FIXED, at_least(0), ALWAYS),
    Key("SOLVER.WEIGHT_DECAY_NORM", INHERITED, FIXED, at_least(0), ALWAYS),
    # --resume may raise it, but not lower it.
    Key("SOLVER.MAX_ITER", 40000, FREE, at_least(0), ALWAYS),
    Key("SOLVER.WARMUP_ITERS", 1000, FIXED, at_least(0), ALWAYS),
    Key("SOLVER.CHECKPOINT_PERIOD", 5000, FREE, at_least(0), ALWAYS),
    Key("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", FIXED, one_of("WarmupCosineLR"), ALWAYS),
    Key("SOLVER.AMP.ENABLED", False, FIXED, ANY, ALWAYS),
    Key("SOLVER.CLIP_GRADIENTS.ENABLED", False, FIXED, ANY, ALWAYS),
    # The maximum norm of all gradients together. 0: no clipping.
    Key("SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 1.0, FIXED, at_least(0), WITH_CLIPPING),
    Key("TEST.EVAL_PERIOD", 0, FREE, at_least(0), ALWAYS),
    #
    # ---- The keys of detectron2 that the packaged configs set only for detectron2's own code ----
    Key("VERSION", 2, FREE, ANY, NEVER),
    Key("DATALOADER.FILTER_EMPTY_ANNOTATIONS", True, FREE, ANY, NEVER),
    Key("DATALOADER.ASPECT_RATIO_GROUPING", True, FREE, ANY, NEVER),
    Key("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "value", FIXED, ANY, NEVER),
)

_KEYS_BY_NAME = {key.name: key for key in CONFIG_KEYS}
CUSTOM_KEYS: dict[str, Key] = {}  # By name. `register_config_key` adds a user's keys here.


def find_config_key(name: str) -> Key | None:
    """Return the declaration of the dotted key `name`, or None if there is none."""
    if name not in _KEYS_BY_NAME and name.startswith("MODEL.VENICE."):
        # It is a field of Venice's `Recipe`, which defines its default and validates it.
        return Key(name, INHERITED, FREE, ANY, WITH_VENICE)
    return _KEYS_BY_NAME.get(name) or CUSTOM_KEYS.get(name)


def is_custom_hdc_key(name: str) -> bool:
    """Return whether the dotted key `name` is one that a user added to `MODEL.HDC`."""
    return name.startswith("MODEL.HDC.") and name not in _KEYS_BY_NAME


def add_custom_keys(cfg: CfgNode) -> None:
    """Add the defaults of the `CUSTOM_KEYS` that `cfg` lacks."""
    values = dict(flatten_config(cfg))
    for name, key in CUSTOM_KEYS.items():
        if name not in values:
            add_config_value(cfg, name, copy.deepcopy(key.default))


def build_defaults(prefix: str) -> CfgNode:
    """Return the defaults of the keys under `prefix`, such as "MODEL.HDC.", as a config node."""
    node = CfgNode()
    for key in CONFIG_KEYS:
        if key.name.startswith(prefix) and key.default is not INHERITED:
            add_config_value(node, key.name.removeprefix(prefix), copy.copy(key.default))
    return node


def build_default_config() -> CfgNode:
    """Return the default config for prediction, without importing detectron2.

    It has `MODEL.HDC`, the user's keys, and the detectron2 keys that the packaged configs set.
    """
    cfg = build_defaults("")
    del cfg.MODEL["VENICE"]  # A Venice file has its own settings.
    add_custom_keys(cfg)
    return cfg


def get_input_size(cfg: CfgNode) -> tuple[int, int]:
    """Return the height and the width of the model's input."""
    return cfg.MODEL.HDC.IMAGE_SIZE, cfg.MODEL.HDC.IMAGE_WIDTH or cfg.MODEL.HDC.IMAGE_SIZE
