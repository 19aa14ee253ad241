"""The effect of a record's `ignore` regions on training."""

import pytest
import torch

from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.data import Record, Target


@pytest.mark.parametrize("config", ["base.yaml", "recommended.yaml", "starter.yaml"])
def test_criterion_gives_ignored_pixels_no_gradient(
    config, tiny_overrides, tiny_starter_overrides, synthetic_directory
):
    overrides = tiny_starter_overrides if "starter" in config else tiny_overrides
    cfg = load_config(config, [*overrides, "INPUT.RANDOM_FLIP", "none"])
    target = Target([[0, 0, 60, 0, 60, 128, 0, 128]], "circle")
    ignored = Target([[64, 0, 128, 0, 128, 128, 64, 128]], "circle")
    record = Record(0, str(synthetic_directory / "test/0.png"), "red", (target,), ignore=(ignored,))
    torch.manual_seed(0)
    model = HDC(cfg).train()
    batch = model.collate_inputs(ReferringMapper(cfg).map_image_records([record]))
    output = model.run_network(batch)
    # Select the mask logits that the config's architecture trains: those of its objects, of its
    # instance head, or of its last aggregated mask.
    logits = output.instances.logits if cfg.MODEL.HDC.INSTANCES else output.aggregated[-1]
    logits = output.objects[1].masks if output.objects else logits
    (gradient,) = torch.autograd.grad(sum(model.criterion(output, batch.truth).values()), logits)
    assert gradient[..., :8].any()
    assert not gradient[..., 9:].any()
