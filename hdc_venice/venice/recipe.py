"""The settings of a re-ranker and its fitting, each declared with its default and constraint.

The Venice re-ranker chooses among the candidate masks of a host model. It predicts each one's IoU
gain, and its gate decides whether to replace the host's prediction.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hdc_venice.config.constraints import Constraint, at_least, check_constraints, one_of
from hdc_venice.config.loading import merge_config
from hdc_venice.utils.errors import format_list
from hdc_venice.utils.files import StrPath
from hdc_venice.venice.features import FEATURE_GROUPS

OBJECTIVES = ("regression", "cross_entropy", "listnet")

_OPEN_UNIT_INTERVAL: Constraint = ("between 0 and 1", lambda value: 0 < value < 1)


def _declare_key[T](default: T, constraint: Constraint | Callable[[Any], Constraint]) -> T:
    """Declare a field. A `constraint` that depends on other fields is a function of the recipe."""
    return field(default=default, metadata={"constraint": constraint})


@dataclass(frozen=True)
class Recipe:
    """The settings of a Venice. In a config, each field is a key of `MODEL.VENICE`, in upper case.

    Attributes:
        features: the feature groups that the re-ranker reads: any of "embedding", "grid4",
            "grid8", "grid16", "boundary" and "relations".
        standardize: whether to scale each input to mean 0 and variance 1 on the fitting samples.
        width: the hidden dimension of the re-ranker's transformer.
        layers: the number of its layers.
        heads: the number of its attention heads.
        dropout: the dropout probability.
        objective: the loss on the predicted gains: "regression", "cross_entropy" or "listnet".
        gain_weight: the weight of the gain loss. The gate loss has weight 1.
        gain_beta: the `beta` of the smooth L1 loss, for "regression".
        failure_margin: the host fails if an alternative's IoU is higher by more than this.
        no_target_repeats: how many times each no-target sample counts in fitting and tuning.
        rate: the peak learning rate.
        weight_decay: AdamW's weight decay.
        batch: the batch size.
        epochs: the number of epochs for each member.
        warmup_epochs: the number of epochs of learning rate warmup.
        mixed_precision: whether to fit in float16. It has an effect only on a GPU.
        audit_share: the fraction of images that is held out only to measure the final gain.
        tune_share: the fraction of the other images that each member holds out to tune the gate.
        members: the number of re-rankers in the ensemble. Each holds out different images.
        seed: the seed of the initialization, the sample order and dropout.

    Raises:
        InputError: if a value violates its constraint.
    """

    # Venice files store the fields by name.
    features: tuple[str, ...] = _declare_key(
        ("embedding", "boundary", "relations"),
        (
            f"among {format_list(FEATURE_GROUPS, len(FEATURE_GROUPS))}",
            set(FEATURE_GROUPS).issuperset,
        ),
    )
    standardize: bool = True
    width: int = _declare_key(
        64,
        lambda recipe: (
            "4 or more, and a multiple of HEADS",
            lambda channels: channels >= 4 and channels % recipe.heads == 0,
        ),
    )
    layers: int = _declare_key(1, at_least(1))
    heads: int = _declare_key(4, at_least(1))
    dropout: float = _declare_key(0.1, ("from 0 to under 0.5", lambda value: 0 <= value < 0.5))
    objective: str = _declare_key("regression", one_of(*OBJECTIVES))
    gain_weight: float = _declare_key(5.0, at_least(0))
    gain_beta: float = _declare_key(1.0, at_least(0))
    failure_margin: float = _declare_key(0.05, at_least(0))
    no_target_repeats: int = _declare_key(1, ("from 1 to 100", lambda count: 1 <= count <= 100))
    rate: float = _declare_key(2e-3, at_least(0))
    weight_decay: float = _declare_key(0.05, at_least(0))
    batch: int = _declare_key(128, at_least(1))
    epochs: int = _declare_key(8, at_least(1))
    warmup_epochs: int = _declare_key(1, at_least(0))
    mixed_precision: bool = False
    audit_share: float = _declare_key(0.25, _OPEN_UNIT_INTERVAL)
    tune_share: float = _declare_key(0.25, _OPEN_UNIT_INTERVAL)
    members: int = _declare_key(
        4,
        lambda recipe: (
            "from 1 to 1 / TUNE_SHARE",
            lambda count: 0 < count * recipe.tune_share <= 1,
        ),
    )
    seed: int = _declare_key(0, at_least(0))

    def __post_init__(self) -> None:
        independent_constraints = {}
        dependent_constraints = {}
        for recipe_field in fields(self):
            constraint = recipe_field.metadata.get("constraint")
            if callable(constraint):
                dependent_constraints[recipe_field.name.upper()] = constraint(self)
            elif constraint is not None:
                independent_constraints[recipe_field.name.upper()] = constraint
        # Dependent constraints come last, because they assume that the other fields are valid.
        constraints = independent_constraints | dependent_constraints
        check_constraints(self.to_node(), constraints, "MODEL.VENICE.")

    def to_node(self) -> dict[str, Any]:
        """Return the fields as keys of `MODEL.VENICE`."""
        return {name.upper(): value for name, value in asdict(self).items()}

    @classmethod
    def from_node(cls, node: Mapping[str, Any]) -> "Recipe":
        """Read the recipe from `cfg.MODEL.VENICE`. Other keys are ignored."""
        names = [recipe_field.name for recipe_field in fields(cls)]
        return cls(**{name: node[name.upper()] for name in names})

    @classmethod
    def from_file(cls, path: StrPath | None, overrides: Sequence[Any] = ()) -> "Recipe":
        """Read a config file that sets only recipe keys.

        Args:
            path: a YAML file such as "venice/paper.yaml", or None for the defaults.
            overrides: alternating keys and values, such as `["MODEL.VENICE.EPOCHS", 5]`.
        """
        node = cls().to_node()
        merge_config({"MODEL": {"VENICE": node}}, path, overrides)
        return cls.from_node(node)
