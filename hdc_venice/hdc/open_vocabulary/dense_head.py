"""The dense head: from a name's evidence maps to its mask, its presence and an IoU estimate.

It never reads text. Image features enter only as affinities and upsampling weights, never as
values, so it can learn neither the training names nor that unlabeled objects are background.

The evidence maps hold the similarity of the name to each cell of the image.

Shapes: T names, P = G x G cells at stride 16, and H x W pixels at stride 4.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.open_vocabulary.evidence import EPSILON, NUM_EVIDENCE_CHANNELS

UPSCALE = 4  # The ratio of the cell stride to the mask stride.
NUM_NEIGHBORS = 9  # A pixel's logit is interpolated from the 3 x 3 cells around it.
NUM_BLOCKS = 3
HIDDEN_DIM = 32
KEY_DIM = 48
LAYOUT_DIM = 16
COLOR_DIM = 8
OUTPUT_GAIN = 3.0  # Lets the logits and the color features grow quickly in a short training run.
PIXEL_MEAN = 128.0
PIXEL_STD = 64.0
# For the local and the global affinity: the scale of the cosine, and the penalty on distance.
INITIAL_SCALES = (10.0, 12.0)
INITIAL_FALLOFFS = (8.0, 0.5)


class Guidance(NamedTuple):
    """The part of the head that does not depend on the name."""

    affinities: Tensor  # (2, P, P) local and global. Each row sums to 1.
    upsampling: Tensor  # (P, 9, UPSCALE ** 2) convex weights over each cell's 3 x 3 neighborhood


class DenseMasks(NamedTuple):
    logits: Tensor  # (T, H, W) the mask, given that the name is present
    presence: Tensor  # (T) the log odds that the name is present
    quality: Tensor  # (T) the logit of the mask's IoU, given that the name is present


class PropagationBlock(nn.Module):
    """Mixes each cell with its neighbors, with similar cells, and with the whole image."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.pointwise = nn.Linear(channels, channels)
        self.similar = nn.Linear(channels, channels, bias=False)
        self.context = nn.Linear(2 * channels, channels)
        self.output = nn.Linear(channels, channels)

    def forward(self, hidden: Tensor, affinity: Tensor) -> Tensor:
        """(T, P, C) and (P, P) -> (T, P, C)."""
        x = self.norm(hidden)
        grid = _unflatten_cells(x).permute(0, 3, 1, 2)
        local = self.depthwise(grid).permute(0, 2, 3, 1).flatten(1, 2)
        similar = (affinity @ x.transpose(0, 1).flatten(1)).unflatten(1, (len(x), -1))
        context = self.context(torch.cat([x.mean(1), x.max(1).values], 1))[:, None]
        mixed = self.pointwise(x) + local + self.similar(similar).transpose(0, 1) + context
        return hidden + self.output(mixed.relu())


class DenseMaskHead(nn.Module):
    def __init__(self, *, encoder_channels: int) -> None:
        super().__init__()
        self.keys = nn.Linear(encoder_channels, 2 * KEY_DIM + LAYOUT_DIM)
        self.log_scales = nn.Parameter(torch.tensor(INITIAL_SCALES).log())
        self.log_falloffs = nn.Parameter(torch.tensor(INITIAL_FALLOFFS).log())
        self.colors = nn.Sequential(
            nn.Conv2d(3, 2 * COLOR_DIM, 4, 2, 1), nn.ReLU(), nn.Conv2d(2 * COLOR_DIM, COLOR_DIM, 1)
        )
        self.layout = nn.Conv2d(LAYOUT_DIM, NUM_NEIGHBORS * UPSCALE**2, 3, padding=1)
        self.stem = nn.Linear(NUM_EVIDENCE_CHANNELS, HIDDEN_DIM)
        self.blocks = nn.ModuleList(PropagationBlock(HIDDEN_DIM) for _ in range(NUM_BLOCKS))
        self.mask = nn.Linear(HIDDEN_DIM, 1)
        self.summary = nn.Sequential(
            nn.Linear(2 * (HIDDEN_DIM + NUM_EVIDENCE_CHANNELS + 1), 2 * HIDDEN_DIM),
            nn.GELU(),
            nn.Linear(2 * HIDDEN_DIM, 2),
        )
        self._init_gaussian_upsampling()

    @torch.no_grad()
    def _init_gaussian_upsampling(self) -> None:
        pixels = (torch.arange(UPSCALE) + 0.5) / UPSCALE - 0.5
        cells = torch.arange(-1.0, 2.0)
        distances = torch.cdist(
            torch.cartesian_prod(cells, cells), torch.cartesian_prod(pixels, pixels)
        )
        assert self.layout.bias is not None
        self.layout.weight.mul_(0.1)
        self.layout.bias.copy_(-2 * distances.square().flatten())

    def encode_image(self, encoder_map: Tensor, pixels: Tensor) -> Guidance:
        """Compute the affinities between cells, and the upsampling weights.

        Args:
            encoder_map: (G, G, D) the backbone encoder's features of `pixels`.
            pixels: (3, 16 G, 16 G) RGB from 0 to 255.
        """
        keys, layout = self.keys(encoder_map).split([2 * KEY_DIM, LAYOUT_DIM], 2)
        keys = F.normalize(keys.float().reshape(-1, 2, KEY_DIM).transpose(0, 1), dim=2)
        axis = torch.linspace(-1, 1, len(encoder_map), device=encoder_map.device)
        squares = (axis[:, None] - axis).square()  # ONNX has no `cdist`.
        distances = (squares[:, None, :, None] + squares[:, None]).sqrt().flatten(2).flatten(0, 1)
        affinity_logits = (keys * self.log_scales.exp()[:, None, None]) @ keys.mT
        affinity_logits = affinity_logits - self.log_falloffs.exp()[:, None, None] * distances

        layout_logits = self.layout(layout.permute(2, 0, 1)).flatten(1).T
        layout_logits = layout_logits.unflatten(1, (NUM_NEIGHBORS, -1))
        image = (F.avg_pool2d(pixels.float(), 2) - PIXEL_MEAN) / PIXEL_STD
        colors = OUTPUT_GAIN * self.colors(image).float()
        cell_colors = _gather_neighbors(F.avg_pool2d(colors, UPSCALE))
        pixel_colors = F.pixel_unshuffle(colors, UPSCALE).flatten(1).T.unflatten(1, (COLOR_DIM, -1))
        # The negative squared color distance, without the term that the softmax cancels.
        color_logits = 2 * cell_colors.mT @ pixel_colors.contiguous()
        color_logits = color_logits - cell_colors.square().sum(1)[..., None]
        return Guidance(affinity_logits.softmax(2), (layout_logits + color_logits).softmax(1))

    def forward(self, guidance: Guidance, evidence: Tensor) -> DenseMasks:
        """Predict from the (T, NUM_EVIDENCE_CHANNELS, P) `evidence`."""
        evidence = evidence.mT.contiguous()
        hidden = self.stem(evidence)
        affinities = guidance.affinities.unbind()
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, affinities[index % len(affinities)])
        cell_logits = OUTPUT_GAIN * self.mask(hidden).squeeze(2).float()
        probabilities = cell_logits.detach().sigmoid()
        mask_weights = F.normalize(probabilities.square(), p=1, dim=1)[:, None]
        statistics = [
            (mask_weights @ hidden).squeeze(1),
            hidden.mean(1),
            (mask_weights @ evidence).squeeze(1),
            evidence.amax(1),
            (probabilities.mean(1, keepdim=True) + EPSILON).log(),
            probabilities.amax(1, keepdim=True),
        ]
        presence, quality = self.summary(torch.cat(statistics, 1)).float().unbind(1)
        return DenseMasks(upsample_logits(cell_logits, guidance), presence, quality)


def upsample_logits(cell_logits: Tensor, guidance: Guidance) -> Tensor:
    """(T, P) -> (T, H, W), along the image's edges."""
    subpixels = _gather_neighbors(_unflatten_cells(cell_logits)) @ guidance.upsampling
    grid = _unflatten_cells(subpixels.transpose(0, 1)).permute(0, 3, 1, 2)
    return F.pixel_shuffle(grid, UPSCALE).squeeze(1)


def pool_to_cells(masks: Tensor) -> Tensor:
    """(N, H, W) -> (N, P) the mean of each cell."""
    return F.avg_pool2d(masks[:, None].float(), UPSCALE).flatten(1)


def _unflatten_cells(values: Tensor) -> Tensor:
    """(N, P, ...) -> (N, G, G, ...)."""
    return values.unflatten(1, (math.isqrt(values.shape[1]), -1))


def _gather_neighbors(values: Tensor) -> Tensor:
    """(N, G, G) -> (P, N, 9), with replicated borders."""
    neighbors = F.unfold(F.pad(values[None], (1, 1, 1, 1), mode="replicate"), 3).squeeze(0)
    return neighbors.unflatten(0, (-1, NUM_NEIGHBORS)).permute(2, 0, 1).contiguous()
