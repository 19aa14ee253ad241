"""Similarity maps between names and the cells of an image. Nothing here has a gradient.

These maps are the *evidence* from which the dense head predicts a name's mask.

Shapes: T names, P = G x G cells at stride 16, M prototypes, C channels of SigLIP 2, and D channels
of the backbone's encoder.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NUM_EVIDENCE_CHANNELS = 14
SMOOTHED_CHANNEL = 1  # The index of the smoothed similarity among them.
SMOOTHING_SCALES = (15.0, 40.0)  # Inverse temperatures of the affinity between cells.
# `SIMILARITY_SCALE` and `PROTOTYPE_SCALE` multiply cosines, to bring them to about unit range.
SIMILARITY_SCALE = 30.0
PROTOTYPE_SCALE = 5.0
RETRIEVAL_SCALE = 20.0  # The inverse temperature of the softmax over prototype names.
# The inverse temperature of the soft maximum over the competing prototypes.
COMPETITOR_SCALE = 30.0
# The best-matching prototype counts as a competitor too if its name's cosine is below this.
SYNONYM_COSINE = 0.6
MIN_PART_COSINE = 0.6  # A name uses the prototypes of parts if it is this near to one of them.
GATE_START = 0.4  # Prototype channels fade in from this name cosine, over `GATE_RANGE`.
GATE_RANGE = 0.5
EPSILON = 1e-3
MIN_EXPONENT = -40.0  # Avoids denormal numbers.


class CellFeatures(NamedTuple):
    """The part of the evidence that does not depend on the name."""

    raw: Tensor  # (P, C) unit vectors
    smoothed: Tensor  # (2, P, C) unit vectors for each of `SMOOTHING_SCALES`
    log_norms: Tensor  # (P) of `raw` before normalization, centered
    whitened: Tensor  # (P, prototype_dim) unit vectors


class EvidenceExtractor(nn.Module):
    """Compares names with cells, directly and through prototypes.

    A prototype is the mean whitened feature of one training name's masks. A name retrieves the
    prototypes whose names are nearest in SigLIP 2's text space, so no trained weight reads a name.
    The prototypes of parts take effect only for a name that is a synonym of one of them.
    """

    def __init__(
        self, *, embedding_dim: int, encoder_channels: int, prototype_dim: int, num_prototypes: int
    ) -> None:
        super().__init__()
        self.encoder_channels = encoder_channels
        self.feature_mean = nn.Buffer(torch.zeros(embedding_dim + encoder_channels))
        self.whitening = nn.Buffer(torch.zeros(embedding_dim + encoder_channels, prototype_dim))
        self.prototype_names: Tensor = nn.Buffer(torch.zeros(num_prototypes, embedding_dim))
        self.prototypes: Tensor = nn.Buffer(torch.zeros(num_prototypes, prototype_dim))
        self.is_part: Tensor = nn.Buffer(torch.zeros(num_prototypes, dtype=torch.bool))

    def append_parts(self, names: Tensor, prototypes: Tensor) -> None:
        """Add the (N, prototype_dim) `prototypes` of parts, with their (N, C) embedded `names`."""
        self.prototype_names = torch.cat([self.prototype_names, names])
        self.prototypes = torch.cat([self.prototypes, prototypes])
        self.is_part = F.pad(self.is_part, (0, len(names)), value=True)

    def whiten_features(self, features: Tensor) -> Tensor:
        """(N, C + D) from `concatenate_features` -> (N, prototype_dim) unit vectors."""
        return F.normalize((features - self.feature_mean) @ self.whitening, dim=1).float()

    def encode_image(self, patches: Tensor, encoder_map: Tensor) -> CellFeatures:
        """Combine SigLIP 2's (n * n, C) `patches` with the (G, G, D) `encoder_map`.

        The second half of D, which is the encoder's last layer, gives the smoothing weights.
        """
        raw = resize_patches(patches, len(encoder_map))
        _, last_layer = encoder_map.flatten(0, 1).chunk(2, dim=1)
        last_layer = F.normalize(last_layer, dim=1)
        affinity = (last_layer @ last_layer.T).float()
        # Average before normalizing: the norm of a vector is its confidence.
        smoothed = [((scale * affinity).softmax(1) @ raw).float() for scale in SMOOTHING_SCALES]
        log_norms = raw.norm(dim=1).log()
        return CellFeatures(
            raw=F.normalize(raw, dim=1),
            smoothed=F.normalize(torch.stack(smoothed), dim=2),
            log_norms=log_norms - log_norms.mean(),
            whitened=self.whiten_features(concatenate_features(patches, encoder_map)),
        )

    def forward(
        self, cells: CellFeatures, names: Tensor, is_hidden: Tensor | None = None
    ) -> Tensor:
        """Return (T, NUM_EVIDENCE_CHANNELS, P) maps for the (T, C) unit vectors `names`.

        Args:
            is_hidden: (T, M) bool, the prototypes to exclude. This simulates unseen names.
        """
        raw = SIMILARITY_SCALE * (names @ cells.raw.T)
        smooth, sharp = SIMILARITY_SCALE * (names @ cells.smoothed.mT)
        minimum, maximum = smooth.aminmax(dim=1, keepdim=True)
        channels = [
            raw,
            smooth,
            sharp,
            (smooth - smooth.mean(1, keepdim=True)) / (smooth.std(1, keepdim=True) + EPSILON),
            4 * (smooth - minimum) / (maximum - minimum + EPSILON) - 2,  # From -2 to 2.
            smooth - maximum,
            sharp - sharp.amax(1, keepdim=True),
            cells.log_norms.expand_as(raw),
        ]
        return torch.stack(channels + self._compare_prototypes(cells, names, is_hidden), 1)

    def _compare_prototypes(
        self, cells: CellFeatures, names: Tensor, is_hidden: Tensor | None
    ) -> list[Tensor]:
        mean_name = F.normalize((~self.is_part).float(), p=1, dim=0) @ self.prototype_names
        prototype_names = F.normalize(self.prototype_names - mean_name, dim=1)
        name_cosines = F.normalize(names - mean_name, dim=1) @ prototype_names.T
        if is_hidden is not None:
            name_cosines = name_cosines.masked_fill(is_hidden, -1.0)
        best_cosine, best_index = name_cosines.max(1, keepdim=True)
        names_part = self.is_part[best_index] & (best_cosine > MIN_PART_COSINE)
        name_cosines = name_cosines.masked_fill(self.is_part & ~names_part, -1.0)
        best_cosine = name_cosines.amax(1, keepdim=True)
        cell_cosines = cells.whitened @ F.normalize(self.prototypes, dim=1).T
        retrieved = PROTOTYPE_SCALE * (RETRIEVAL_SCALE * name_cosines).softmax(1) @ cell_cosines.T
        is_competitor = (name_cosines > -1) & (name_cosines < best_cosine.clamp(min=SYNONYM_COSINE))
        competitor = PROTOTYPE_SCALE * _compute_soft_maximum(cell_cosines, is_competitor)
        gate = ((best_cosine - GATE_START) / GATE_RANGE).clamp(0, 1)
        return [
            retrieved,
            competitor,
            gate.expand_as(retrieved),
            gate * retrieved,
            gate * (retrieved - competitor),
            gate * (retrieved - retrieved.amax(1, keepdim=True)),
        ]


def concatenate_features(patches: Tensor, encoder_map: Tensor) -> Tensor:
    """(n * n, C) and (G, G, D) -> (P, C + D), with both at unit variance."""
    vectors = F.normalize(resize_patches(patches, len(encoder_map)), dim=1)
    return torch.cat([vectors * math.sqrt(patches.shape[1]), encoder_map.flatten(0, 1)], 1)


def resize_patches(patches: Tensor, grid_size: int) -> Tensor:
    """(n * n, C) -> (P, C)."""
    grid = patches.unflatten(0, (1, math.isqrt(len(patches)), -1)).permute(0, 3, 1, 2)
    return F.interpolate(grid, grid_size, mode="bilinear").permute(0, 2, 3, 1).flatten(0, 2)


def _compute_soft_maximum(cosines: Tensor, is_included: Tensor) -> Tensor:
    """(P, M) and (T, M) -> (T, P): log-sum-exp over the included entries, as one product."""
    maximum = cosines.amax(1)
    powers = (COMPETITOR_SCALE * (cosines - maximum[:, None])).clamp(min=MIN_EXPONENT).exp()
    sums = is_included.float() @ powers.T + math.exp(MIN_EXPONENT)
    return sums.log() / COMPETITOR_SCALE + maximum
