"""Adding the prototypes of parts to trained heads, whose other weights do not change.

A prototype is a feature vector that represents one name, such as "wheel", in an image.
"""

import random
from collections.abc import Iterable

import torch
import torch.nn.functional as F

from hdc_venice.data import Record
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyHeads
from hdc_venice.hdc.open_vocabulary.training.dense import compute_dense_loss
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    get_name,
    group_records,
)
from hdc_venice.hdc.open_vocabulary.training.prototypes import collect_mask_features
from hdc_venice.utils.progress import show_progress

LR = 3e-3


def add_part_prototypes(
    cache: EncoderOutputCache, heads: OpenVocabularyHeads, records: Iterable[Record]
) -> None:
    """Append a prototype for each name of the "the NAME" `records` to `heads.evidence`.

    It starts as the mean feature of the name's masks, and descends the dense head's loss for one
    epoch.
    """
    extractor = heads.evidence
    records_by_image = group_records(records)
    means_by_name, _ = collect_mask_features(cache, records_by_image)
    sums = [
        extractor.whiten_features(torch.stack(list(means.values()))).sum(0)
        for means in means_by_name.values()
    ]
    frozen_prototypes = extractor.prototypes
    prototypes = F.normalize(torch.stack(sums), dim=1)
    extractor.append_parts(cache.encoder.embed_texts(list(means_by_name)), prototypes)
    optimizer = torch.optim.Adam([prototypes.requires_grad_()], LR)
    images = random.Random(0).sample(list(records_by_image), len(records_by_image))
    for image in show_progress(images, "Training the prototypes of parts"):
        outputs = cache.get_outputs(image)
        with torch.no_grad():
            cells = extractor.encode_image(outputs.patches, outputs.encoder_map)
            guidance = heads.dense.encode_image(outputs.encoder_map, outputs.pixels)
        extractor.prototypes = torch.cat([frozen_prototypes, prototypes])
        names = cache.encoder.embed_texts([get_name(x) for x in records_by_image[image]])
        masks = heads.dense(guidance, extractor(cells, names))
        optimizer.zero_grad()
        loss = compute_dense_loss(masks, cache.draw_targets(records_by_image[image]))
        loss.backward(inputs=[prototypes])
        optimizer.step()
    extractor.prototypes = torch.cat([frozen_prototypes, prototypes.detach()])
