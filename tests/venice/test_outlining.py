"""Refining masks with SAM. The host is the model that predicted them."""

import types

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from hdc_venice.predictor import load_outliner
from hdc_venice.venice.outlining import (
    INTERIOR_MARGIN,
    Outliner,
    SamMasks,
    SamPrompt,
    blend_masks,
    build_prompt,
)
from tests.venice.objects import make_objects, make_stripe_logits


class FakeSam(torch.nn.Module):
    """Counts its calls. Each of its masks covers the columns of the prompt's box."""

    device = torch.device("cpu")
    num_encoder_calls = 0
    num_decoder_calls = 0

    def get_image_embeddings(self, pixel_values):
        self.num_encoder_calls += 1
        return [pixel_values]

    def forward(self, input_boxes, **_):
        self.num_decoder_calls += 1
        left, _, right, _ = input_boxes[0, 0] / 4
        logits = make_stripe_logits((left, right), size=128).repeat(1, 1, 3, 1, 1)
        return types.SimpleNamespace(pred_masks=logits, iou_scores=torch.ones(1, 1, 3))


def test_build_prompt_ignores_outliers_and_points_at_the_smoothed_peak():
    logits = torch.full((256, 256), -5.0)
    logits[40:140, 20:60] = 1
    logits[100:113, 30:43] = 3
    logits[250, 250] = 9
    assert build_prompt(logits) == SamPrompt(point=(146, 426), box=(80, 160, 240, 560))


def test_blend_masks_keeps_the_edge_of_the_mask_closest_to_the_hosts():
    sam_logits = 3 * make_stripe_logits((0, 2), (0, 8), (0, 16))[None]
    sam_masks = SamMasks(sam_logits, predicted_ious=torch.tensor([[0.9, 0.7, 0.9]]))
    blended_logits, host_ious = blend_masks(make_stripe_logits((0, 7)), sam_masks)
    assert torch.equal(blended_logits > 0, sam_logits[:, 1] > 0)
    assert_close(host_ious, torch.tensor([[2 / 7, 7 / 8, 7 / 16]]))


def test_outliner_encodes_each_image_and_decodes_each_object_once():
    sam = FakeSam()
    outliner = Outliner(sam, input_size=512)
    image = Image.new("RGB", (40, 30))
    first = outliner(image, make_objects([3.0, 2, 0, 1]))
    second = outliner(image.copy(), make_objects([0.0, -1, 3, 1]))
    assert (sam.num_encoder_calls, sam.num_decoder_calls) == (1, 3)
    assert torch.equal(first.logits[:, 0] > 0, make_stripe_logits((0, 96), size=256) > 0)
    assert torch.equal(second.logits[:, 0] > 0, make_stripe_logits((128, 160), size=256) > 0)
    image.putpixel((0, 0), (255, 0, 0))
    outliner(image, make_objects([3.0, 2, 0, 1]))
    assert (sam.num_encoder_calls, sam.num_decoder_calls) == (2, 6)


def test_outline_instances_moves_the_edge_of_each_instance_to_sams():
    instance_logits = make_stripe_logits((16, 32), (128, 144), size=256)
    sam_logits = make_stripe_logits((16, 36), (132, 144), size=256)
    outliner = Outliner(FakeSam(), 512)
    outliner.predict_masks = lambda *_: SamMasks(sam_logits[:, None], torch.ones(2, 1))
    refined = outliner.outline_instances(None, instance_logits.amax(0), instance_logits > 0)
    assert torch.equal(refined.logits > 0, sam_logits.amax(0) > 0)
    assert torch.equal(refined.instances, sam_logits > 0)


def test_outline_instances_keeps_the_interior_and_the_fragments_that_sam_omits():
    instance, fragment = make_stripe_logits((0, 128), (200, 204), size=256)
    outliner = Outliner(FakeSam(), 512)
    outliner.predict_masks = lambda *_: SamMasks(
        torch.full((1, 3, 256, 256), -9.0), torch.ones(1, 3)
    )
    refined = outliner.outline_instances(None, instance.maximum(fragment), instance[None] > 0)
    expected = make_stripe_logits((0, 128 - INTERIOR_MARGIN), (200, 204), size=256).amax(0)
    assert torch.equal(refined.logits > 0, expected > 0)


@pytest.mark.slow
@torch.no_grad()
def test_outliner_matches_the_processor_of_transformers():
    model_name = "facebook/sam2.1-hiera-tiny"
    pixels = np.random.default_rng(0).integers(0, 255, (4, 8, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((512, 256))
    inputs = transformers.Sam2Processor.from_pretrained(model_name)(
        image, input_boxes=[[[0, 0, 192, 256]]], input_points=[[[[64, 64]]]], return_tensors="pt"
    )
    expected = transformers.Sam2Model.from_pretrained(model_name)(**inputs)
    outliner = load_outliner(torch.device("cpu"), torch.float32, input_size=1024)
    prompt = SamPrompt(point=(128.0, 256.0), box=(0.0, 0.0, 384.0, 1024.0))
    actual = outliner.predict_masks(image, [prompt])
    assert ((actual.logits > 0) == (expected.pred_masks[0] > 0)).float().mean() > 0.99
    assert_close(actual.predicted_ious, expected.iou_scores[0], atol=0.02, rtol=0)
