"""Proposing the objects of an image, once for all of its expressions.

This is not in the HDC paper. Each cell of the feature map predicts the mask of the object that it
lies on. The Q cells whose masks are selected for refinement are the seeds.

Shapes: I images, Q objects, K classes, P = h w cells at stride 16, H x W pixels at stride 4.

A cell's mask parameters are, in order: an embedding of KEY_DIM, the offset (2) to the object's
center, the log falloffs (4) and a bias (1). One more channel after them predicts the mask's IoU. A
falloff is the factor by which a squared distance from the object's center lowers the mask logit.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.layers import (
    MLP,
    AttentionLayer,
    gather_rows,
    get_coordinate_grid,
    resize_bilinear,
)

KEY_DIM = 64
OFFSET_DIM = 2
FALLOFF_DIM = 4
GEOMETRY_DIM = OFFSET_DIM + FALLOFF_DIM + 1
BOX_FEATURE_DIM = 7  # The number of outputs of `compute_box_features`.
# The histogram bins of each color channel: dark, medium and bright, in a normalized image.
COLOR_BIN_CENTERS = (-1.5, 0.1, 1.7)
# An RGB histogram of an object's upper part, and one of its lower part.
COLOR_FEATURE_DIM = 2 * len(COLOR_BIN_CENTERS) ** 3
COLOR_FEATURE_SCALE = 4  # Multiplies the square roots of the histograms.
MASK_STRIDE = 4
SIMILARITY_SCALE = 8.0  # Initially, a mask is this multiple of the cosine between cells' keys.
# Added to quality and selection logits, so that they start negative: most cells contain no object,
# and most objects are not referred to.
PRIOR_LOGIT = -2.0
OFFSET_DIVISOR = 4  # An object's center is its cell's position plus offset / OFFSET_DIVISOR.
# falloff = FALLOFF_SCALE * exp(min(log_falloff, MAX_LOG_FALLOFF))
FALLOFF_SCALE = 6
MAX_LOG_FALLOFF = 4
# A mask's box spans the rows whose sum exceeds this fraction of the largest row sum, and likewise
# the columns.
MIN_BOX_PROFILE_RATIO = 0.1
# Selecting a seed multiplies each cell's priority by (SUPPRESSION_OFFSET - mask probability) ** 2.
# The offset is above 1, so that a mask that covers two objects still allows a second seed in it.
SUPPRESSION_OFFSET = 1.02


class DenseProposals(NamedTuple):
    """Each cell's proposal for the object that it lies on. Its mask is `kernels @ keys.mT`."""

    kernels: Tensor  # (I, P, E)
    keys: Tensor  # (I, P, E)
    centers: Tensor  # (I, P, 2) y and x of the object's center, from -1 to 1
    quality: Tensor  # (I, h, w) the logit of the mask's IoU with the object
    classes: Tensor  # (I, P, K) logits


class ObjectProposals(NamedTuple):
    """The refined proposals of the Q seed cells."""

    seeds: Tensor  # (I, Q) the index of each object's seed cell
    masks: Tensor  # (I, Q, H, W) logits
    quality: Tensor  # (I, Q) the logit of each mask's IoU with its object
    classes: Tensor  # (I, Q, K) logits
    boxes: Tensor  # (I, Q, BOX_FEATURE_DIM) center, edges and size, by `compute_box_features`
    weights: Tensor  # (I, Q, P) each cell's pooling weight in an object. They sum to 1.
    colors: Tensor  # (I, Q, COLOR_FEATURE_DIM) color histograms of the upper and the lower part
    tokens: Tensor  # (I, Q, C) each object's embedding, for the selection head


class ObjectProposalHead(nn.Module):
    """Propose a mask at every cell, so that all cells are trained at every step. Then refine the
    best proposals that do not overlap."""

    def __init__(
        self,
        *,
        hidden_dim: int,
        num_heads: int,
        detail_dim: int,
        num_classes: int,
        num_objects: int,
    ) -> None:
        super().__init__()
        self.num_objects = num_objects
        proposal_dim = KEY_DIM + GEOMETRY_DIM + 1
        self.keys = nn.Linear(hidden_dim, KEY_DIM)
        self.propose = MLP(hidden_dim, hidden_dim, proposal_dim, activation="gelu")
        # Computes a seed's initial token from its cell's features, pooled features and box.
        self.start = nn.Linear(2 * hidden_dim + BOX_FEATURE_DIM, hidden_dim)
        self.layer = AttentionLayer(hidden_dim, num_heads)
        self.norm = nn.LayerNorm(hidden_dim)
        self.refine = MLP(hidden_dim, hidden_dim, proposal_dim + detail_dim, activation="gelu")
        self.classify = nn.Linear(hidden_dim, num_classes)
        # Projects an object's features, box, quality and colors to its output token.
        self.describe = nn.Linear(
            2 * hidden_dim + BOX_FEATURE_DIM + 1 + COLOR_FEATURE_DIM, hidden_dim
        )
        self.class_embed = nn.Linear(num_classes, hidden_dim, bias=False)
        nn.init.normal_(self.class_embed.weight, std=0.5)

    def forward(
        self, images: Tensor, features: Tensor, detail: Tensor
    ) -> tuple[DenseProposals, ObjectProposals]:
        """
        Args:
            images: (I, 3, 4 H, 4 W), normalized.
            features: (I, h, w, C) at stride 16.
            detail: (I, H, W, D) at stride 4.
        """
        grid_size = features.shape[1:3]
        mask_size = detail.shape[1:3]
        cell_features = features.flatten(1, 2)
        pixel_features = detail.flatten(1, 2)
        coordinates = get_coordinate_grid(*grid_size, features.device).flatten(0, 1)[:, :2]
        coordinates = coordinates.expand(features.shape[0], -1, -1)

        # Propose a mask at every cell.
        proposals = self.propose(cell_features).float()
        unit_keys = F.normalize(self.keys(cell_features).float(), dim=2)
        proposals = proposals + F.pad(SIMILARITY_SCALE * unit_keys, (0, GEOMETRY_DIM + 1))
        centers = _compute_centers(proposals, coordinates)
        positions = torch.cat([coordinates, centers], 2)
        ones = coordinates[..., :1] * 0 + 1
        keys = torch.cat([unit_keys, positions, positions.square(), ones], 2)
        cell_quality = proposals[..., -1] + PRIOR_LOGIT
        dense_proposals = DenseProposals(
            kernels=_build_kernels(proposals[..., :-1], coordinates),
            keys=keys,
            centers=centers,
            quality=cell_quality.unflatten(1, grid_size),
            classes=self.classify(cell_features),
        )

        # Refine the proposals of the seed cells.
        seeds, seed_masks = _select_seeds(dense_proposals, self.num_objects)
        seed_features = [
            gather_rows(cell_features, seeds),
            _compute_pooling_weights(seed_masks) @ cell_features,
            compute_box_features(seed_masks.unflatten(2, grid_size)),
        ]
        tokens = self.norm(self.layer(self.start(torch.cat(seed_features, 2))))
        deltas, edge_kernels = self.refine(tokens).split([proposals.shape[2], detail.shape[3]], 2)
        refined = gather_rows(proposals, seeds) + deltas
        kernels = _build_kernels(refined[..., :-1], gather_rows(coordinates, seeds))
        coarse_masks = compute_proposal_masks(kernels, keys)
        edge_logits = (edge_kernels @ pixel_features.mT).unflatten(2, mask_size)
        masks = resize_bilinear(coarse_masks.unflatten(2, grid_size), mask_size) + edge_logits

        # Summarize each object as one token.
        binary_masks = (masks > 0).float()
        boxes = compute_box_features(binary_masks)
        class_logits = self.classify(tokens)
        quality = refined[..., -1:]
        weights = _compute_pooling_weights(coarse_masks.detach().sigmoid())
        colors = _compute_color_histograms(images, binary_masks, center_y=boxes[..., 0])
        object_features = [tokens, 2 * boxes, quality.detach(), weights @ cell_features, colors]
        tokens = self.describe(torch.cat(object_features, 2))
        tokens = tokens + self.class_embed(class_logits.detach().softmax(2))
        objects = ObjectProposals(
            seeds, masks, quality[..., 0], class_logits, boxes, weights, colors, tokens
        )
        return dense_proposals, objects


def compute_proposal_masks(kernels: Tensor, keys: Tensor) -> Tensor:
    """Return the (I, Q, P) mask logits of (I, Q, E) `kernels` and (I, P, E) `keys`.

    Autocast is disabled, because large terms cancel in the dot product.
    """
    with torch.autocast(keys.device.type, enabled=False):
        return kernels @ keys.mT


def compute_box_features(masks: Tensor) -> Tensor:
    """Measure the position and the extent of (I, Q, H, W) `masks`, whose values are in [0, 1].

    Returns:
        (I, Q, BOX_FEATURE_DIM): center y, top, bottom, center x, left and right, all in [-1, 1],
        and the square root of the area in the same units.
    """
    grid = get_coordinate_grid(*masks.shape[2:], masks.device)
    features = []
    for profile, coordinates in ((masks.sum(3), grid[:, 0, 0]), (masks.sum(2), grid[0, :, 1])):
        moment = (profile * coordinates).sum(2, keepdim=True)
        center = moment / (profile.sum(2, keepdim=True) + 1e-3)
        is_covered = profile > MIN_BOX_PROFILE_RATIO * profile.amax(2, keepdim=True)
        covered_coordinates = torch.where(is_covered, coordinates, center)
        features += [center[..., 0], covered_coordinates.amin(2), covered_coordinates.amax(2)]
    features.append(2 * masks.mean((2, 3)).sqrt())
    return torch.stack(features, 2)


def _compute_color_histograms(images: Tensor, masks: Tensor, center_y: Tensor) -> Tensor:
    """Return soft color histograms of each (I, Q, H, W) mask, above and below (I, Q) `center_y`.

    Encoders are trained to be invariant to color, but expressions often name one.
    """
    darkest, medium, brightest = COLOR_BIN_CENTERS
    values = F.avg_pool2d(images, MASK_STRIDE).flatten(2).clamp(darkest, brightest)
    bin_weights = [1 - (values - center).abs() / (medium - darkest) for center in COLOR_BIN_CENTERS]
    red, green, blue = torch.stack(bin_weights, 2).relu().unbind(1)
    bins = (red[:, :, None, None] * green[:, None, :, None] * blue[:, None, None]).flatten(1, 3)
    pixel_y = get_coordinate_grid(*masks.shape[2:], masks.device)[:, :1, 0]
    upper_masks = masks * (pixel_y < center_y[..., None, None])
    upper_counts = upper_masks.flatten(2) @ bins.mT
    lower_counts = masks.flatten(2) @ bins.mT - upper_counts
    histograms = [
        F.normalize(counts.float().relu(), p=1, dim=2, eps=1)
        for counts in (upper_counts, lower_counts)
    ]
    return COLOR_FEATURE_SCALE * torch.cat(histograms, 2).sqrt()


def _compute_centers(parameters: Tensor, coordinates: Tensor) -> Tensor:
    return coordinates + parameters[..., KEY_DIM : KEY_DIM + OFFSET_DIM] / OFFSET_DIVISOR


def _build_kernels(parameters: Tensor, coordinates: Tensor) -> Tensor:
    """Convert the mask `parameters` of the cells at `coordinates` to kernels for the keys.

    A mask is a similarity of features. To separate similar objects, it decays where a cell, or the
    center that the cell predicts, is far from the object's center. When expanded, those squared
    distances are dot products with the keys.
    """
    embedding, _, log_falloff, bias = parameters.split([KEY_DIM, OFFSET_DIM, FALLOFF_DIM, 1], 2)
    center = _compute_centers(parameters, coordinates).repeat(1, 1, 2)
    falloff = FALLOFF_SCALE * log_falloff.clamp(max=MAX_LOG_FALLOFF).exp()
    constant = bias - SIMILARITY_SCALE / 2 - (falloff * center.square()).sum(2, keepdim=True)
    return torch.cat([embedding, 2 * falloff * center, -falloff, constant], 2)


def _compute_pooling_weights(mask_probabilities: Tensor) -> Tensor:
    return F.normalize(mask_probabilities.square(), p=1, dim=2)


@torch.no_grad()
def _select_seeds(proposals: DenseProposals, num_seeds: int) -> tuple[Tensor, Tensor]:
    """Select `num_seeds` cells per image by greedy soft non-maximum suppression.

    Returns:
        The (I, num_seeds) cell indices, and their (I, num_seeds, P) mask probabilities.
    """
    priority = proposals.quality.flatten(1).sigmoid()
    seeds = []
    masks = []
    for _ in range(num_seeds):
        seed = priority.argmax(1, keepdim=True)
        kernel = gather_rows(proposals.kernels, seed)
        mask = compute_proposal_masks(kernel, proposals.keys).sigmoid()
        seeds.append(seed)
        masks.append(mask)
        priority = (priority * (SUPPRESSION_OFFSET - mask[:, 0]).square()).scatter(1, seed, 0.0)
    return torch.cat(seeds, 1), torch.cat(masks, 1)
