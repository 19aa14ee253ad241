"""Training the `ReferringHead` on the base model's object proposals.

Shapes: Q object proposals, R records of one image, and H x W pixels at stride 4.
"""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.data import Record
from hdc_venice.data.transforms.flips import mirror_expression
from hdc_venice.devices import precision
from hdc_venice.hdc.heads.object_proposal import compute_box_features
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyNetwork
from hdc_venice.hdc.open_vocabulary.referring.features import (
    ObjectFeatures,
    compute_appearance_dim,
    measure_objects,
)
from hdc_venice.hdc.open_vocabulary.referring.head import ReferringHead, Words
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache, RecordsByImage
from hdc_venice.hdc.open_vocabulary.training.prototypes import FittedPrototypes
from hdc_venice.utils.progress import show_progress
from hdc_venice.utils.schedule import compute_lr_factor
from hdc_venice.venice.candidates import compute_ious_from_areas

MIN_IMAGES_PER_TOKEN = 8  # A token that occurs in fewer images gets no SigLIP 2 embedding.
MIN_BEST_IOU = 0.35  # A record is skipped if no proposal overlaps its target by more than this.
NUM_EPOCHS = 6
EXPRESSIONS_PER_GROUP = 6  # A group shares an image, and is mirrored as a whole.
GROUPS_PER_STEP = 16
# A proposal's credit is its IoU, relative to the best proposal's, to this power.
CREDIT_EXPONENT = 3
MIN_EXPECTED_CREDIT = 1e-3  # Bounds the loss of a record whose annotation is wrong.
LR = 3e-3
WEIGHT_DECAY = 0.1
WARMUP_STEPS = 30
MAX_GRADIENT_NORM = 2.0


class _Sample(NamedTuple):
    words: Words
    mirrored_words: Words | None  # None if the expression cannot be mirrored.
    ious: Tensor  # (Q), all 0 if there is no target


class _TrainingImage(NamedTuple):
    objects: ObjectFeatures
    mirrored_objects: ObjectFeatures
    samples: list[_Sample]


def build_referring_head(
    cache: EncoderOutputCache, prototypes: FittedPrototypes, records_by_image: RecordsByImage
) -> ReferringHead:
    """Return an untrained head, whose vocabulary is the frequent words of the records."""
    image_counts = Counter(
        word
        for records in records_by_image.values()
        for word in {word for record in records for word in record.expression.lower().split()}
    )
    words_by_token = {}
    for word in sorted(x for x, count in image_counts.items() if count >= MIN_IMAGES_PER_TOKEN):
        (token_ids,), (is_token,) = cache.base.tokenizer([word])
        _, *word_ids, _ = token_ids[is_token].tolist()
        if len(word_ids) == 1:
            words_by_token[word_ids[0]] = word
    embeddings = cache.encoder.embed_texts(list(words_by_token.values()))
    torch.manual_seed(0)
    head = ReferringHead(
        appearance_dim=compute_appearance_dim(
            prototypes.extractor.prototypes.shape[1], len(cache.base.metadata.categories)
        ),
        word_dim=cache.base.network.text.output_dim,
        vocabulary_shape=embeddings.shape,
    )
    head.token_ids.copy_(torch.tensor(list(words_by_token)))
    head.token_embeddings.copy_(embeddings - embeddings.mean(0))
    return head.eval()


def train_referring_head(
    network: OpenVocabularyNetwork, cache: EncoderOutputCache, records_by_image: RecordsByImage
) -> ReferringHead:
    """Train `network.heads.referring` in place, and return it."""
    images = [
        _prepare_image(network, cache, records)
        for records in show_progress(records_by_image.values(), "Measuring objects and words")
    ]
    rng = random.Random(0)
    groups = [group for _ in range(NUM_EPOCHS) for group in _draw_groups(images, rng)]
    batches = list(itertools.batched(groups, GROUPS_PER_STEP))
    torch.manual_seed(0)
    head = network.heads.referring.train()
    optimizer = torch.optim.AdamW(head.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: compute_lr_factor(step, len(batches), WARMUP_STEPS)
    )
    for batch in show_progress(batches, "Training the referring head"):
        objects = ObjectFeatures(*map(torch.cat, zip(*(x for x, _ in batch), strict=True)))
        samples = [sample for _, group in batch for sample in group]
        image_indices = torch.tensor([i for i, (_, group) in enumerate(batch) for _ in group])
        logits = head(objects, [sample.words for sample in samples], image_indices)
        optimizer.zero_grad()
        compute_referring_loss(logits, torch.stack([sample.ious for sample in samples])).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()
    return head.eval()


def compute_referring_loss(logits: Tensor, ious: Tensor) -> Tensor:
    """Return the mean loss of (B, Q) `logits`. A row of `ious` without a target is all 0."""
    has_target = ious.amax(1) > 0
    presence_loss = F.binary_cross_entropy_with_logits(logits.logsumexp(1), has_target.float())
    logits = logits[has_target]
    credits = F.normalize(ious[has_target], p=torch.inf, dim=1) ** CREDIT_EXPONENT
    # The first term accepts any good proposal, and the second prefers the best one.
    losses = -((logits.softmax(1) * credits).sum(1) + MIN_EXPECTED_CREDIT).log()
    losses += F.cross_entropy(logits, F.normalize(credits.square(), p=1), reduction="none")
    return presence_loss + losses.sum() / (2 * max(1, len(losses)))


def compute_proposal_ious(masks: Tensor, targets: Tensor, is_box: Tensor) -> Tensor:
    """Return the (R, Q) IoUs of (Q, H, W) bool `masks` with (R, H, W) `targets`.

    Args:
        is_box: (R) bool. Such a target is compared with the bounding boxes of `masks`.
    """
    rows, columns = (
        (x.cumsum(1) > 0) & (x.flip(1).cumsum(1).flip(1) > 0) for x in (masks.any(2), masks.any(1))
    )
    shapes = torch.stack([masks, rows[:, :, None] & columns[:, None]]).flatten(2).float()
    targets = targets.flatten(1)
    mask_ious, box_ious = compute_ious_from_areas(
        targets @ shapes.mT, targets.sum(1, keepdim=True), shapes.sum(2)[:, None]
    )
    return torch.where(is_box[:, None], box_ious, mask_ious)


@torch.no_grad()
def _prepare_image(
    network: OpenVocabularyNetwork, cache: EncoderOutputCache, records: list[Record]
) -> _TrainingImage:
    with precision(network.base.device, cache.dtype):
        features = network.encode_image(cache.get_outputs(records[0].image))
    proposals = features.objects.proposals
    masks = proposals.masks > 0
    is_box = torch.tensor([any(target.is_box for target in x.targets) for x in records])
    all_ious = compute_proposal_ious(masks.squeeze(0), cache.draw_targets(records), is_box)
    rows = [
        (record.expression, mirror_expression(record.expression), ious * bool(record.targets))
        for record, ious in zip(records, all_ious, strict=True)
        if not record.targets or ious.max() > MIN_BEST_IOU
    ]
    texts = sorted({text for row in rows for text in row[:2] if text})
    words = dict(zip(texts, network.measure_texts(features, texts), strict=True)) if texts else {}
    mirrored = proposals._replace(boxes=compute_box_features(masks.flip(3).float()))
    return _TrainingImage(
        objects=features.referring_objects,
        mirrored_objects=measure_objects(mirrored, features.cells),
        samples=[
            _Sample(words[text], words.get(mirror or ""), ious) for text, mirror, ious in rows
        ],
    )


def _draw_groups(
    images: Sequence[_TrainingImage], rng: random.Random
) -> list[tuple[ObjectFeatures, list[_Sample]]]:
    """Return all samples in random groups, of which about half are mirrored."""
    groups = []
    for image in images:
        samples = rng.sample(image.samples, len(image.samples))
        for group in itertools.batched(samples, EXPRESSIONS_PER_GROUP):
            mirrored = [x._replace(words=x.mirrored_words) for x in group if x.mirrored_words]
            if len(mirrored) == len(group) and rng.random() < 0.5:
                groups.append((image.mirrored_objects, mirrored))
            else:
                groups.append((image.objects, list(group)))
    rng.shuffle(groups)
    return groups
