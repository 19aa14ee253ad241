"""`hdc-open` with one part disabled at a time, on its val records. No other part is retrained."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.starter.open_records import read_val_sets, sample_images
from benchmarks.starter.open_vocabulary import build_cache, iterate_images, score_result
from hdc_venice.hdc.layers import resize_bilinear
from hdc_venice.hdc.open_vocabulary.decoding import predict_expressions
from hdc_venice.hdc.open_vocabulary.evidence import SMOOTHED_CHANNEL
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyHeads
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries
from hdc_venice.hdc.open_vocabulary.selector import MaskSource, SelectorFeatures
from hdc_venice.metrics.bootstrap import bootstrap_mean

CONTROL = "The whole model"
IMAGE_STRIDE = 2
SAME_NAME_COSINE = 0.995
MAP_THRESHOLD = 0.6  # From the similarity map's minimum, 0, to its maximum, 1.
LOGIT_SCALE = 16


def _disable_referring_head(heads: OpenVocabularyHeads) -> None:
    """All proposals get the same logit, and the selector reads its training mean."""
    heads.referring.register_forward_hook(lambda _, __, logits: torch.zeros_like(logits))
    heads.selector.std[SelectorFeatures._fields.index("referring_score")] = torch.inf


def _hide_own_prototypes(heads: OpenVocabularyHeads) -> None:
    prototype_names = heads.evidence.prototype_names
    heads.evidence.register_forward_pre_hook(
        lambda _, inputs: (*inputs, inputs[1] @ prototype_names.T > SAME_NAME_COSINE)
    )


def _threshold_similarity_map(heads: OpenVocabularyHeads) -> None:
    def replace_logits(_: object, inputs: tuple[object, Tensor], masks: tuple) -> tuple:
        similarity = inputs[1][:, SMOOTHED_CHANNEL]
        minimum, maximum = similarity.aminmax(dim=1, keepdim=True)
        logits = LOGIT_SCALE * ((similarity - minimum) / (maximum - minimum) - MAP_THRESHOLD)
        grid = logits.unflatten(1, (round(logits.shape[1] ** 0.5), -1))
        return masks._replace(logits=resize_bilinear(grid[None], masks.logits.shape[1:])[0])

    heads.dense.register_forward_hook(replace_logits)


def _prefer_source(source: MaskSource) -> Callable[[OpenVocabularyHeads], None]:
    def modify_heads(heads: OpenVocabularyHeads) -> None:
        heads.selector.linear.bias.data[source] += 100

    return modify_heads


ABLATIONS: dict[str, Callable[[OpenVocabularyHeads], None]] = {
    "No referring head": _disable_referring_head,
    "No prototype of the name itself": _hide_own_prototypes,
    "The thresholded similarity map in place of the dense mask": _threshold_similarity_map,
    "Objects wherever they are allowed": _prefer_source(MaskSource.OBJECT),
    "The dense mask wherever it is allowed": _prefer_source(MaskSource.DENSE),
}


@torch.no_grad()
def generate_rows(data_directory: Path, output_directory: Path) -> Iterator[dict[str, object]]:
    """Yield the control's gIoU on each set, and each ablation's paired change."""
    cache = build_cache(output_directory)
    record_sets = {
        name: sample_images(records, IMAGE_STRIDE)
        for name, records in read_val_sets(cache, data_directory).items()
    }
    network = cache.base.open_network
    networks = {}
    for name, modify_heads in ABLATIONS.items():
        networks[name] = dataclasses.replace(network, heads=copy.deepcopy(network.heads))
        modify_heads(networks[name].heads)
    ious = defaultdict(list)
    images = defaultdict(list)
    for control, rows in iterate_images(cache, record_sets):
        all_queries = {CONTROL: control}
        for name, ablated_network in networks.items():
            all_queries[name] = ImageQueries(ablated_network, control.features)
            if ABLATIONS[name] is not _disable_referring_head:  # These are the slowest outputs.
                all_queries[name]._object_scores = control._object_scores
        for name, queries in all_queries.items():
            results = predict_expressions(queries, [record.expression for _, record in rows])
            for (set_name, record), result in zip(rows, results, strict=True):
                ious[name, set_name].append(score_result(record, result).iou)
        for set_name, record in rows:
            images[set_name].append(record.image)
    yield {"model": CONTROL} | {x: f"{100 * np.mean(ious[CONTROL, x]):.1f}" for x in record_sets}
    for name in ABLATIONS:
        changes = {x: np.subtract(ious[name, x], ious[CONTROL, x]) for x in record_sets}
        yield {"model": name} | {x: bootstrap_mean(changes[x], images[x]) for x in record_sets}
