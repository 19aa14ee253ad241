"""The referring head, its inputs, its loss and its negatives."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools import mask as coco_mask

from hdc_venice.data import Record, Target
from hdc_venice.hdc.heads.object_selection import PAIR_FEATURE_DIM
from hdc_venice.hdc.open_vocabulary.referring.features import (
    GEOMETRY_DIM,
    WORD_EVIDENCE_DIM,
    ObjectFeatures,
    ObjectRegions,
    measure_words,
)
from hdc_venice.hdc.open_vocabulary.referring.head import ReferringHead, Words
from hdc_venice.hdc.open_vocabulary.training.negatives import add_negatives
from hdc_venice.hdc.open_vocabulary.training.referring import (
    compute_proposal_ious,
    compute_referring_loss,
)

NUM_OBJECTS = 5
FEATURE_DIM = 6


@pytest.fixture
def head():
    torch.manual_seed(0)
    return ReferringHead(
        appearance_dim=FEATURE_DIM, word_dim=FEATURE_DIM, vocabulary_shape=(2, 3)
    ).eval()


def generate_objects(image_count):
    return ObjectFeatures(
        torch.randn(image_count, NUM_OBJECTS, FEATURE_DIM),
        torch.randn(image_count, NUM_OBJECTS, GEOMETRY_DIM),
        torch.randn(image_count, NUM_OBJECTS, NUM_OBJECTS, PAIR_FEATURE_DIM),
    )


def generate_words(word_count):
    evidence = torch.randn(word_count, NUM_OBJECTS, WORD_EVIDENCE_DIM)
    return Words(torch.randn(word_count, FEATURE_DIM), evidence)


def test_batch_matches_single_expressions(head):
    objects = generate_objects(2)
    expressions = [generate_words(word_count) for word_count in (3, 0, 1, 7)]
    image_indices = torch.tensor([1, 0, 0, 1])
    expected = [
        head(ObjectFeatures(*(x[index, None] for x in objects)), [words], torch.tensor([0]))
        for words, index in zip(expressions, image_indices, strict=True)
    ]
    torch.testing.assert_close(head(objects, expressions, image_indices), torch.cat(expected))


def test_logits_do_not_depend_on_the_order_of_objects(head):
    objects = generate_objects(1)
    words = generate_words(4)
    order = torch.randperm(NUM_OBJECTS)
    appearance, geometry, pairs = (x[:, order] for x in objects)
    actual = head(
        ObjectFeatures(appearance, geometry, pairs[:, :, order]),
        [words._replace(evidence=words.evidence[:, order])],
        torch.tensor([0]),
    )
    torch.testing.assert_close(actual, head(objects, [words], torch.tensor([0]))[:, order])


def test_word_evidence_peaks_on_the_matching_object(head):
    head.token_ids.copy_(torch.tensor([17, 42]))
    head.token_embeddings.copy_(0.1 * torch.eye(3)[:2])
    cells = torch.eye(3)  # Each object is one cell.
    regions = ObjectRegions(cells[:, None].expand(-1, 4, -1), cells, cells, (1 - cells) / 2)
    known, unknown = measure_words(regions, head.embed_tokens(torch.tensor([42, 5])))
    assert known[:, :-1].argmax(0).unique().tolist() == [1]
    assert not unknown.any()


@pytest.mark.parametrize("seed", range(5))
def test_proposal_ious_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    masks = rng.random((4, 12, 9)) < np.array([0, 0.03, 0.1, 0.5])[:, None, None]
    target = np.zeros((12, 9), bool)
    target[2:9, 3:7] = True
    rles = [coco_mask.encode(np.asfortranarray(x, np.uint8)) for x in (target, *masks)]
    boxes = coco_mask.toBbox(rles)
    expected = [coco_mask.iou(x[:1], x[1:], [False] * len(masks))[0] for x in (rles, boxes)]
    targets = torch.from_numpy(target).float().expand(2, -1, -1)
    actual = compute_proposal_ious(torch.from_numpy(masks), targets, torch.tensor([False, True]))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_loss_selects_the_best_proposal_or_no_target():
    ious = torch.tensor([[0.6, 0.9, 0.0], [0.0, 0.0, 0.0]])
    logits = torch.zeros(2, 3, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.2)
    for _ in range(50):
        optimizer.zero_grad()
        compute_referring_loss(logits, ious).backward()
        optimizer.step()
    assert logits[0].argsort().tolist() == [2, 0, 1]
    assert F.sigmoid(logits.logsumexp(1)).tolist() == pytest.approx([1, 0], abs=0.05)


def test_negatives_contradict_the_annotations():
    things = [(color, name) for color in ("red", "blue", "green") for name in ("car", "kite")]
    records = [
        Record(
            id=f"{color} {name} {index}",
            image=f"{color} {name}.png",
            expression=f"{color} {name}",
            targets=(Target([[0, 0, 1, 0, 1, 1]], name),),
            image_categories=(name,),
        )
        for color, name in things
        for index in range(40)
    ]
    extended = add_negatives(records)
    assert extended[: len(records)] == records
    negatives = extended[len(records) :]
    assert not any(x.targets or x.image == f"{x.expression}.png" for x in negatives)
    assert {x.expression.split()[1] in x.image_categories for x in negatives} == {False, True}
