"""The feature vector of a candidate mask (equation 6 of the Venice-H1 paper).

The columns are in the order of the published network. The host is the model that proposes the N
candidates, and the default is its own prediction. A mask's signature is its four statistics and its
three pooled grids.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hdc_venice.ops import grid_signature, grid_signature_reference
from hdc_venice.ops.signature.reference import GRID_SIZES, NUM_STATISTICS, SIGNATURE_SIZE
from hdc_venice.venice.candidates import Candidates, compute_ious_from_areas, gather_candidates

NUM_MASK_FEATURES = SIGNATURE_SIZE + 1  # All columns after the embedding: signature and score.

# Column indices are negative, because the host's embedding comes first and its size varies.
MEAN_COLUMN = -NUM_MASK_FEATURES
PEAK_COLUMN = MEAN_COLUMN + 1
AREA_COLUMN = MEAN_COLUMN + 2
STD_COLUMN = MEAN_COLUMN + 3
SCORE_COLUMN = MEAN_COLUMN + NUM_STATISTICS
SCALAR_COLUMNS = slice(MEAN_COLUMN, SCORE_COLUMN + 1)
NUM_SCALAR_FEATURES = NUM_STATISTICS + 1

FEATURE_GROUPS = ("embedding", *(f"grid{size}" for size in GRID_SIZES), "boundary", "relations")
# In `compute_relations`: 7 descriptors, their 7 differences from the default's, and 6 comparisons.
_NUM_FIXED_RELATIONS = 20
_LOG_EPSILON = 1e-4


class Features(NamedTuple):
    """The input of the re-ranker."""

    values: Tensor  # (B, N, D + 680): embedding, four statistics, score, three grids
    no_target: Tensor  # (B, N) True on a candidate that means "nothing matches the expression"
    valid: Tensor  # (B, N) False on padding
    default: Tensor  # (B) the index of the host's own prediction

    @property
    def is_default(self) -> Tensor:
        """(B, N) True on the host's own prediction."""
        return torch.arange(self.valid.shape[1], device=self.valid.device) == self.default[:, None]

    @property
    def is_alternative(self) -> Tensor:
        """(B, N) True on the other valid candidates."""
        return self.valid & ~self.is_default


def compute_features(candidates: Candidates) -> Features:
    compute_signature = (
        grid_signature_reference if torch.compiler.is_exporting() else grid_signature
    )
    signature = compute_signature(candidates.logits).float()
    statistics = signature[..., :NUM_STATISTICS]
    grids = signature[..., NUM_STATISTICS:]
    values = torch.cat([candidates.embeddings, statistics, candidates.scores[..., None], grids], 2)
    # Round to float16 as a cache does, so that values that were tied in fitting (such as peaks
    # near 1) are tied in inference too.
    values = torch.where(candidates.valid[..., None], values, 0).half().float()
    return Features(values, candidates.no_target, candidates.valid, candidates.default)


def _get_grid_column(grid_size: int) -> int:
    """Return a grid's first column. It has its cell means, its cell maxima, and then its energy."""
    return SCORE_COLUMN + 1 + sum(2 * size**2 + 1 for size in GRID_SIZES if size < grid_size)


def _get_energy_column(grid_size: int) -> int:
    return _get_grid_column(grid_size) + 2 * grid_size**2


def get_cell_means(values: Tensor, grid_size: int) -> Tensor:
    """Return the (..., grid_size²) cell means in (..., D + 680) feature `values`."""
    start = _get_grid_column(grid_size)
    return values[..., start : start + grid_size**2]


def get_cell_columns(embedding_size: int) -> list[int]:
    """Return the non-negative column indices of all grids' cell means and cell maxima."""
    return [
        column + embedding_size + NUM_MASK_FEATURES
        for size in GRID_SIZES
        for column in range(_get_grid_column(size), _get_energy_column(size))
    ]


def get_feature_columns(groups: Sequence[str], embedding_size: int) -> list[int]:
    """Return the non-negative column indices of the statistics, the score and `groups`."""
    first_column = MEAN_COLUMN - embedding_size if "embedding" in groups else MEAN_COLUMN
    columns = list(range(first_column, SCORE_COLUMN + 1))
    grid_sizes = [size for size in GRID_SIZES if f"grid{size}" in groups]
    for size in GRID_SIZES:
        if size in grid_sizes:
            columns.extend(range(_get_grid_column(size), _get_energy_column(size)))
        # If `groups` names no grid, "boundary" selects the energies of all grids.
        if "boundary" in groups and (size in grid_sizes or not grid_sizes):
            columns.append(_get_energy_column(size))
    return [column + embedding_size + NUM_MASK_FEATURES for column in columns]


def compute_relations(features: Features) -> Tensor:
    """Compare each candidate with the default and with the other candidates.

    These features are not in the Venice-H1 paper. They derive from `features`, so any cache
    has them.

    Returns:
        (B, N, `count_relation_features(N)`).
    """
    valid = features.valid.float()
    cell_means = get_cell_means(features.values, GRID_SIZES[-1])
    areas = cell_means.sum(2) + 1e-3
    # Exact if each cell is wholly inside or outside the mask. For equal masks, it equals the area.
    intersections = cell_means.sqrt() @ cell_means.sqrt().mT
    ious = compute_ious_from_areas(intersections, areas[:, :, None], areas[:, None])
    default_intersections = gather_candidates(intersections, features.default)
    comparisons = [
        features.no_target.float(),
        features.is_default.float(),
        gather_candidates(ious, features.default),
        default_intersections / areas,
        default_intersections / gather_candidates(areas, features.default)[:, None],
        (ious * valid[:, None]).sum(2) / valid.sum(1, keepdim=True),
    ]
    descriptors = _compute_descriptors(features.values)
    differences = descriptors - gather_candidates(descriptors, features.default)[:, None]
    one_hot_indices = torch.eye(valid.shape[1], device=valid.device).expand(valid.shape[0], -1, -1)
    return torch.cat([descriptors, differences, torch.stack(comparisons, 2), one_hot_indices], 2)


def _compute_descriptors(values: Tensor) -> Tensor:
    """Return (B, N, 7): log area, log mean, sharpness, score logit, and three boundary energies."""
    mean = values[..., MEAN_COLUMN]
    log_mean = (mean + _LOG_EPSILON).log()
    descriptors = [
        (values[..., AREA_COLUMN] + _LOG_EPSILON).log(),
        log_mean,
        (values[..., STD_COLUMN] ** 2 + mean**2) / (mean + 1e-6),  # 1 for a binary mask.
        values[..., SCORE_COLUMN].logit(1e-3),
    ]
    for size in GRID_SIZES:
        log_energy = (values[..., _get_energy_column(size)] + _LOG_EPSILON).log()
        descriptors.append(log_energy - log_mean / 2)
    return torch.stack(descriptors, 2)


def count_relation_features(num_candidates: int) -> int:
    return _NUM_FIXED_RELATIONS + num_candidates
