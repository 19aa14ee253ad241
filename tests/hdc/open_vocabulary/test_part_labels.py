"""Choosing the annotated objects (owners) whose parts are labelled, and labelling those parts."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice.data import Record, Target, masks
from hdc_venice.data.images import read_size
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression
from hdc_venice.hdc.open_vocabulary.queries import build_prompt
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache
from hdc_venice.hdc.open_vocabulary.training.part_labels import (
    denoise_regions,
    draw_parts,
    label_parts,
)
from hdc_venice.hdc.open_vocabulary.training.part_owners import (
    SCHEME_BY_CATEGORY,
    PartOwner,
    find_part_owners,
)
from hdc_venice.hdc.open_vocabulary.training.part_prototypes import add_part_prototypes

IMAGE_SIZE = 100
DOG_BOX = [20, 30, 50, 40]


def create_owners(directory, boxes_by_image):
    """Write random images and a COCO file with a dog in each box, and return their owners."""
    rng = np.random.default_rng(0)
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "dog"}]}
    for index, boxes in enumerate(boxes_by_image):
        pixels = rng.integers(256, size=(IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        size = {"width": IMAGE_SIZE, "height": IMAGE_SIZE}
        content["images"].append({"id": index, "file_name": f"{index}.png", **size})
        for box in boxes:
            annotation = {"image_id": index, "category_id": 1, "bbox": box}
            content["annotations"].append({"id": len(content["annotations"]), **annotation})
    (directory / "instances.json").write_text(json.dumps(content))
    return find_part_owners(directory / "instances.json", directory)


def test_crop_is_the_box_with_a_margin(tmp_path):
    (owner,) = create_owners(tmp_path, [[DOG_BOX]])
    assert owner.box == (16, 26, 74, 74)


@pytest.mark.parametrize("boxes", [[], [[0, 0, 10, 10]], [DOG_BOX, [0, 0, 50, 20]]])
def test_image_without_one_large_dominant_object_has_no_owner(tmp_path, boxes):
    assert create_owners(tmp_path, [boxes]) == []


def test_denoising_recovers_regions_from_noisy_similarities():
    torch.manual_seed(0)
    area_fractions = torch.tensor([0.6, 0.3, 0.1])
    expected = area_fractions.multinomial(2000, replacement=True)
    features = torch.randn(3, 16)[expected] + 0.5 * torch.randn(2000, 16)
    similarities = torch.eye(3)[expected] + torch.randn(2000, 3)
    actual = denoise_regions(features, similarities, area_fractions).argmax(1)
    assert (similarities.argmax(1) == expected).float().mean() < 0.7
    assert (actual == expected).float().mean() > 0.95


@pytest.fixture
def bird_masks():
    """The masks of a bird whose rows 2 to 9 are beak, head, head, wing and four of torso."""
    regions = list(SCHEME_BY_CATEGORY["bird"].area_fractions)
    indices = [regions.index(name) for name in ["beak", "head", "head", "wing"] + ["torso"] * 4]
    probabilities = torch.eye(len(regions))[indices].T[:, :, None].expand(-1, -1, 8)
    mask = np.zeros((12, 12), bool)
    mask[2:10, 1:9] = True
    owner = PartOwner("bird.png", "bird", mask, (1, 2, 9, 10))
    return draw_parts(owner, probabilities, random.Random(0))


def test_part_is_the_union_of_its_regions_in_image_coordinates(bird_masks):
    assert masks.to_image(bird_masks["head"]).getbbox() == (1, 2, 9, 5)


def test_invisible_part_is_a_negative(bird_masks):
    assert not bird_masks["tail"].any()


@pytest.mark.parametrize(("on_crops", "expected_size"), [(True, (48, 58)), (False, (100, 100))])
def test_labels_have_the_size_of_their_image(tmp_path, predictor, on_crops, expected_size):
    model = predictor.model
    cache = EncoderOutputCache(tmp_path, model, model.encoder, torch.float32)
    owners = create_owners(tmp_path, [[DOG_BOX]] * 3)
    records = label_parts(cache, owners, tmp_path / "crops", on_crops=on_crops)
    assert {(x.size, read_size(x.image)) for x in records} == {(expected_size, expected_size)}


@pytest.fixture
def compute_evidence_pair(tmp_path, predictor):
    """A function from a name to its evidence before and after a part "nose" is added."""
    model = predictor.model
    initial_heads = copy.deepcopy(model.heads)
    cache = EncoderOutputCache(tmp_path, model, model.encoder, torch.float32)
    records = [
        Record(index, owner.image, "the nose", (Target(masks.encode(owner.mask)),))
        for index, owner in enumerate(create_owners(tmp_path, [[DOG_BOX]] * 3))
    ]
    add_part_prototypes(cache, model.heads, records)
    outputs = cache.get_outputs(records[0].image)
    cells = model.heads.evidence.encode_image(outputs.patches, outputs.encoder_map)

    def compute_evidence(name):
        embeddings = model.encoder.embed_texts([name])
        return [heads.evidence(cells, embeddings) for heads in (initial_heads, model.heads)]

    return compute_evidence


def test_part_prototype_does_not_affect_other_names(compute_evidence_pair):
    torch.testing.assert_close(*compute_evidence_pair("sky"))


def test_part_prototype_affects_its_own_name(compute_evidence_pair):
    assert not torch.allclose(*compute_evidence_pair("nose"), atol=0.1)


@pytest.mark.parametrize("expression", ["the wheels", "the car's wheel", "the wheels of the bus"])
def test_known_part_is_prompted_by_its_singular_noun(expression):
    assert build_prompt(*parse_expression(expression)) == (("wheel", 1.0),)
