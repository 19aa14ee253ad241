"""The inputs of the `ReferringHead`: measurements of each object proposal, and of each word on it.

Shapes: Q object proposals, N words, P cells at stride 16, and C channels of SigLIP 2.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.heads.object_proposal import BOX_FEATURE_DIM, COLOR_FEATURE_DIM, ObjectProposals
from hdc_venice.hdc.heads.object_selection import (
    NUM_RANK_FEATURES,
    compute_pair_features,
    compute_peer_weights,
    compute_soft_ranks,
)
from hdc_venice.hdc.layers import get_coordinate_grid
from hdc_venice.hdc.open_vocabulary.dense_head import pool_to_cells
from hdc_venice.hdc.open_vocabulary.evidence import SIMILARITY_SCALE, CellFeatures

GEOMETRY_DIM = BOX_FEATURE_DIM + NUM_RANK_FEATURES + 2
# Five similarities of the object, the same relative to its peers, and the peak of the image.
WORD_EVIDENCE_DIM = 11
PEAK_SHARPNESS = 2.0  # The inverse temperature of the soft maximum over cells.
CLASS_SCALE = 4.0  # Multiplies the class probabilities, to match the other features' range.
MIN_PEER_WEIGHT = 0.5  # Peer weights that sum to less are not scaled up to 1.


class ObjectFeatures(NamedTuple):
    """The fields have a leading dimension of I images."""

    appearance: Tensor  # (I, Q, A), with A from `compute_appearance_dim`
    geometry: Tensor  # (I, Q, GEOMETRY_DIM)
    pairs: Tensor  # (I, Q, Q, PAIR_FEATURE_DIM)


class ObjectRegions(NamedTuple):
    """What `measure_words` compares the words with, for one image."""

    embeddings: Tensor  # (Q, 4, C) of each object, its upper and lower half, and its surroundings
    cells: Tensor  # (P, C)
    cell_weights: Tensor  # (Q, P)
    peer_weights: Tensor  # (Q, Q) the other instances of each object's class


def compute_appearance_dim(prototype_dim: int, num_classes: int) -> int:
    return prototype_dim + COLOR_FEATURE_DIM + num_classes


def measure_objects(proposals: ObjectProposals, cells: CellFeatures) -> ObjectFeatures:
    """Measure the `proposals` of one image."""
    classes = proposals.classes.softmax(2)
    pooled = F.normalize(proposals.weights @ cells.whitened, dim=2)
    pooled = pooled * math.sqrt(pooled.shape[2] / 4)
    geometry = [
        2 * proposals.boxes,
        2 * compute_soft_ranks(proposals.boxes, compute_peer_weights(proposals, classes)),
        proposals.quality[..., None],
        classes.amax(2, keepdim=True),
    ]
    return ObjectFeatures(
        appearance=torch.cat([pooled, proposals.colors, CLASS_SCALE * classes], 2),
        geometry=torch.cat(geometry, 2),
        pairs=compute_pair_features(proposals, classes),
    )


def pool_regions(proposals: ObjectProposals, cells: CellFeatures) -> ObjectRegions:
    """Pool SigLIP 2's features over the `proposals` of one image."""
    coverage = pool_to_cells(proposals.masks.squeeze(0) > 0)
    grid_size = math.isqrt(coverage.shape[1])
    cell_y = get_coordinate_grid(grid_size, grid_size, coverage.device)[..., 0].flatten()
    is_upper = cell_y < proposals.boxes[0, :, :1]
    dilated = F.max_pool2d(coverage.unflatten(1, (1, grid_size, -1)), 3, 1, 1).flatten(1)
    regions = [coverage.square(), coverage * is_upper, coverage * ~is_upper, dilated - coverage]
    # Average before normalizing: the norm of a vector is its confidence.
    weights = torch.stack(regions, 1) * cells.log_norms.exp()
    (peer_weights,) = compute_peer_weights(proposals, proposals.classes.softmax(2))
    return ObjectRegions(
        embeddings=F.normalize(weights @ cells.raw, dim=2),
        cells=cells.raw,
        cell_weights=proposals.weights.squeeze(0),
        peer_weights=F.normalize(peer_weights, p=1, dim=1, eps=MIN_PEER_WEIGHT),
    )


def measure_words(regions: ObjectRegions, words: Tensor) -> Tensor:
    """(N, C) -> (N, Q, WORD_EVIDENCE_DIM). A word whose embedding is 0 has no evidence."""
    words = SIMILARITY_SCALE * words
    powers = (PEAK_SHARPNESS * words @ regions.cells.T).exp()
    object_peaks = (powers @ regions.cell_weights.T).log()[..., None] / PEAK_SHARPNESS
    image_peaks = powers.mean(1).log()[:, None, None] / PEAK_SHARPNESS
    similarities = torch.cat([(regions.embeddings @ words.T).permute(2, 0, 1), object_peaks], 2)
    relative = similarities - regions.peer_weights @ similarities
    return torch.cat([similarities, relative, image_peaks.expand_as(object_peaks)], 2)
