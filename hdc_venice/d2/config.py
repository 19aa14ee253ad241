"""Adding the plugin's keys to a detectron2 config, and loading a config."""

import logging
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, get_cfg

from hdc_venice.config.defaults import add_custom_keys, build_defaults
from hdc_venice.config.loading import CONFIG_DIRECTORY, merge_config
from hdc_venice.devices import choose_num_workers
from hdc_venice.utils.errors import InputError, suggest_name
from hdc_venice.utils.files import StrPath
from hdc_venice.venice import Recipe

logger = logging.getLogger(__name__)

_MAX_ITER_KEY = "SOLVER.MAX_ITER"
_EPOCHS_KEY = "MODEL.HDC.TRAIN.EPOCHS"


def add_hdc_venice_config(cfg: CfgNode) -> None:
    """Add `MODEL.HDC` and `MODEL.VENICE` to a detectron2 config. A second call changes nothing."""
    if "HDC" not in cfg.MODEL:
        cfg.MODEL.HDC = CfgNode(build_defaults("MODEL.HDC."))
        cfg.MODEL.VENICE = CfgNode({**build_defaults("MODEL.VENICE."), **Recipe().to_node()})
    add_custom_keys(cfg)


def warn_if_filtering(cfg: CfgNode) -> None:
    """Log a warning if detectron2's training loader would drop the no-target samples."""
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and cfg.DATASETS.TRAIN:
        logger.warning(
            "DATALOADER.FILTER_EMPTY_ANNOTATIONS is True, so detectron2's training loader drops "
            "every no-target sample. Set it to False to train HDC"
        )


def config_path(name: str) -> str:
    """Return the path of a packaged config, such as "base.yaml", for `merge_from_file`."""
    path = CONFIG_DIRECTORY / name
    if not path.is_file():
        packaged_names = (
            str(file.relative_to(CONFIG_DIRECTORY)) for file in CONFIG_DIRECTORY.rglob("*.yaml")
        )
        raise InputError(f"the package has no config {name}.{suggest_name(name, packaged_names)}")
    return str(path)


def load_config(file: StrPath | None = None, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a YAML file or a packaged config, and then apply the KEY VALUE pairs in `overrides`."""
    cfg, _ = load_config_and_keys(file, overrides)
    return cfg


def load_config_and_keys(
    file: StrPath | None, overrides: Sequence[Any]
) -> tuple[CfgNode, set[str]]:
    """Like `load_config`, but also return the keys that the files and `overrides` set."""
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.DATALOADER.NUM_WORKERS = choose_num_workers()
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # It would drop every no-target sample.
    # Avoid `merge_from_file`, because it can run code and fetches a `_BASE_` URL.
    keys_by_source = merge_config(cfg, file, overrides)
    # A run's length is in steps or in epochs, whichever was set last.
    for keys in reversed(keys_by_source):
        if _EPOCHS_KEY in keys:
            break
        if _MAX_ITER_KEY in keys:
            cfg.MODEL.HDC.TRAIN.EPOCHS = 0.0
            break
    return cfg, set().union(*keys_by_source)
