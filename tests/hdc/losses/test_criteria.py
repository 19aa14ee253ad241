import pytest
import torch
from PIL import Image

from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.data import Record, Target
from hdc_venice.data.codecs.shapes import parse_box
from hdc_venice.hdc.heads.instance import InstanceLogits
from hdc_venice.hdc.losses.criteria import DenseCriterion, LossWeights, Targets
from hdc_venice.hdc.network import Output, to_two_class_logits


def make_output(mask_logits, no_target_log_odds, num_categories):
    batch_size = len(mask_logits)
    empty = torch.zeros(batch_size, 0)
    masks = [to_two_class_logits(mask_logits)]
    return Output(
        level_masks=masks,
        aggregated=masks,
        counts=torch.zeros(batch_size, num_categories),
        no_target_logits=to_two_class_logits(no_target_log_odds),
        embedding=empty,
        sentence=empty,
        instances=InstanceLogits(empty, empty),
    )


def test_criterion_is_finite_for_large_incorrect_logits(tiny_overrides):
    criterion = HDC(load_config("base.yaml", [*tiny_overrides, "DATASETS.TRAIN", ()])).criterion
    log_odds = torch.tensor([30.0, -30.0])
    output = make_output(log_odds[:, None, None].expand(2, 4, 4), -log_odds, num_categories=1)
    no_target = torch.tensor([True, False])
    gt_masks = (~no_target)[:, None, None].expand(2, 16, 16)
    losses = criterion(output, Targets(gt_masks, torch.zeros(2, 1), no_target))
    actual = {name: loss.item() for name, loss in losses.items()}
    assert actual == pytest.approx({"loss_mask": 60, "loss_count": 0, "loss_existence": 30})


def test_box_loss_accepts_only_a_shape_that_fits_the_box_tightly(tmp_path):
    image_path = tmp_path / "image.png"
    Image.new("RGB", (64, 64)).save(image_path)
    offsets = torch.arange(64) - 31.5
    squared_distances = offsets[:, None] ** 2 + offsets**2
    weights = LossWeights(
        mask=1, count=0, existence=0, mask_classes=(1, 1), existence_classes=(1, 1)
    )
    criterion = DenseCriterion(weights=weights, count_weights=[], deep_supervision=False)

    def compute_disk_loss(target_shape, radius):
        record = Record(0, str(image_path), "it", (Target(target_shape),))
        (sample,) = ReferringMapper(image_size=64).map_image_records([record])
        disk_logits = torch.where(squared_distances < radius**2, 20.0, -20.0)
        targets = Targets(
            masks=sample["mask"][None],
            counts=torch.zeros(1, 0),
            no_target=torch.tensor([False]),
            is_box=torch.tensor([sample["is_box"]]),
        )
        output = make_output(disk_logits[None], torch.zeros(1), num_categories=0)
        return criterion(output, targets)["loss_mask"]

    box = parse_box([16, 16, 32, 32])
    assert compute_disk_loss(box, radius=16) < 1e-4
    assert compute_disk_loss(box, radius=8) > 0.1
    assert compute_disk_loss(box, radius=20) > 0.1
    rectangle_polygons = list(box)  # The same area, but annotated as a mask.
    assert compute_disk_loss(rectangle_polygons, radius=16) > 0.1
