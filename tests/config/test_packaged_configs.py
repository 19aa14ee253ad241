"""The packaged configs under detectron2's own loader."""

import pytest
from detectron2.config import get_cfg

from hdc_venice import add_hdc_venice_config
from hdc_venice.d2 import config_path, load_config
from hdc_venice.devices import choose_num_workers
from tests.support import ROOT

CONFIG_DIRECTORY = ROOT / "configs"
CONFIG_NAMES = sorted(
    str(path.relative_to(CONFIG_DIRECTORY)) for path in CONFIG_DIRECTORY.rglob("*.yaml")
)


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_merge_from_file_equals_load_config(name):
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.DATALOADER.NUM_WORKERS = choose_num_workers()
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    cfg.merge_from_file(config_path(name))
    assert cfg == load_config(name)
